"""A model's input, and its activations at any tokens, for a researcher's own analysis."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.devices import to_device
from metalocus.cache.cache import Cache
from metalocus.capturing.session import Session
from metalocus.engine.edits import Keep, Text
from metalocus.errors import InputError
from metalocus.features.features import Features, features_of
from metalocus.progress import ProgressBar
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import Site, component_of, hook_name
from metalocus.text.align import Subject, subjects
from metalocus.text.ids import as_ids
from metalocus.text.render import Tokens

MAX_BYTES = 4 * 10**9
_FRAME_BYTES = 40  # for each row
_PROMPTS_RECONSTRUCTED, _TOKENS_RECONSTRUCTED = 16, 256


@dataclass(frozen=True, repr=False, eq=False)
class Activations(Mapping[Site, Tensor]):
    """For each `Site`, a float32 tensor of `[token, width]` on the CPU, in order of question and then position."""

    _by_site: dict[Site, Float[Tensor, "token width"]]
    frame: pd.DataFrame
    """A row for each token of each site, in the tensors' order: `site`, the `question`'s text, the token's `position`
    and its text as `token`, and the question's number as `row`."""

    def __getitem__(self, site: Site) -> Float[Tensor, "token width"]:
        if site not in self._by_site:
            raise KeyError(f"{site!r} was not asked for. These activations hold {list(self)}.")
        return self._by_site[site]

    def __iter__(self) -> Iterator[Site]:
        return iter(self._by_site)

    def __len__(self) -> int:
        return len(self._by_site)

    def __repr__(self) -> str:
        return "Activations: " + ", ".join(f"{site!r} {list(tensor.shape)}" for site, tensor in self.items())


def activations(
    model: Any, questions: Any, sites: Any, *, prompt: Prompt | None = None, token_budget: int | None = None
) -> Activations:
    """The model's activations at these sites, on each question's prompt. Nothing is generated.

    The result may take 4 GB, which is a million tokens of a width of 1,000. For more, ask in parts.

    Args:
        questions: As in `capture`; a cache, which brings its prompt; or rows of token ids, which are taken as given.
        sites: A `Site`, or several. The position `"all"` is every token of the prompt. A feature's site gives its
            activation, and `Site(features, layer)` gives all of a dictionary's.
        prompt: As in `capture`.
        token_budget: As in `capture`.

    Example:
        >>> site = ml.Site("resid_post", 20, position="subject")
        >>> found = ml.activations(model, ["Where is Paris?", "Where is Lima?"], [site])
        >>> found[site].shape, found.frame.token.tolist()
        (torch.Size([2, 576]), [' Paris', ' Lima'])
    """
    stored_prompt = questions.prompt if isinstance(questions, Cache) else None
    with Session(model, prompt or stored_prompt, token_budget) as session:
        backend = session.backend
        sites = Site(sites, sites.layer) if isinstance(sites, Features) else sites
        listed = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
        chosen = list(dict.fromkeys(backend.checked_site(site, "sites") for site in listed))
        if not chosen:
            raise InputError("sites is empty. Give a Site, such as Site('resid_post', 20, position='all').")
        texts, prompts, own = _prompts(session, questions)
        tokens = {position: _tokens_at(position, own) for position in {site.position for site in chosen}}
        starts = {position: np.cumsum([0, *map(len, each)]) for position, each in tokens.items()}
        shapes = {site: (starts[site.position][-1], backend.width_of(site)) for site in chosen}
        _check_size(shapes)
        warn_if_poorly_reconstructed(session, prompts, own, [(features_of(s), tokens[s.position]) for s in chosen])
        found = {site: torch.empty(shape, dtype=torch.float32, device="cpu") for site, shape in shapes.items()}
        for numbers, by_site in read_sites(session, prompts, own, chosen):
            for site, values in by_site.items():
                first = starts[site.position]
                found[site][np.concatenate([np.arange(first[n], first[n + 1]) for n in numbers])] = values.cpu()
        words = [session.text.show(ids, running=True) for ids in prompts]
    rows = [
        (site, texts[row], position, words[row][position], row)
        for site in chosen
        for row, positions in enumerate(tokens[site.position])
        for position in positions
    ]
    return Activations(found, pd.DataFrame(rows, columns=["site", "question", "position", "token", "row"]))


def to_tokens(model: Any, question: str | Question, prompt: Prompt | None = None) -> Int[Tensor, "1 pos"]:
    """The exact input that metalocus gives `model` for `question`.

    Example:
        >>> model.tokenizer.decode(ml.to_tokens(model, "Why?", ml.Prompt("Q: {question}", chat=False))[0])
        'Q: Why?'
    """
    with Session(model, prompt) as session:
        (tokens,) = session.text.encode(as_questions([question]))
    return torch.from_numpy(tokens).long()[None].to(session.backend.device)


def read_sites(
    session: Session, prompts: Sequence[Tokens], own: Sequence[Subject], sites: Sequence[Site]
) -> Iterator[tuple[list[int], dict[Site, Float[Tensor, "token width"]]]]:
    """Batch by batch: some prompts' numbers, and each site's activations at their tokens, on the model's device."""
    backend, keep = session.backend, Keep(sorted({hook_name(site.component, site.layer) for site in sites}))
    tokens = {position: _tokens_at(position, own) for position in {site.position for site in sites}}
    together: dict[tuple[Site, bool], list[Site]] = defaultdict(list)
    for site in sites:
        together[replace(site, unit=None), site.unit is None].append(site)
    texts, n_from_prefix = [], []
    for number, (ids, subject) in enumerate(zip(prompts, own, strict=True)):
        text = Text(ids, subject=range(subject.start, subject.stop))
        n_from_prefix.append(session.from_prefix(text, keep))
        wanted = {len(ids) - 1}.union(*(each[number] for each in tokens.values()))
        texts.append(replace(text, kept=sorted(token for token in wanted if token >= n_from_prefix[-1])))
    prefix = session.prefix_activations(keep.hooks) if any(n_from_prefix) else {}

    def rows_at(position: int | str, numbers: list[int]) -> Int[np.ndarray, " token"]:
        """Among the prefix's tokens, followed by these prompts' kept ones."""
        rows, first = [], len(session.text.prefix) if prefix else 0
        for number in numbers:
            at, kept = np.array(tokens[position][number], dtype=int), texts[number].kept
            rows.append(np.where(at < n_from_prefix[number], at, first + np.searchsorted(kept, at)))
            first += len(kept)
        return np.concatenate(rows)

    def read(numbers: list[int]) -> tuple[list[int], dict[Site, Tensor]]:
        batch, by_site = session.run([texts[number] for number in numbers], keep), dict[Site, Tensor]()
        rows = {position: to_device(rows_at(position, numbers), backend.device) for position in tokens}
        for hook in keep.hooks:
            held = torch.cat([*([prefix[hook]] if prefix else []), *(batch.kept(hook, n) for n in range(len(numbers)))])
            for (whole, _), members in together.items():
                if hook_name(whole.component, whole.layer) == hook:
                    by_site |= _read_together(backend, members, held[rows[whole.position]])
        backend.check_finite(*by_site.values())
        return numbers, by_site

    costs = [session.cost(text, keep) + len(text.kept) for text in texts]
    order = sorted(range(len(texts)), key=lambda number: -costs[number])
    with ProgressBar(total=len(texts), desc="Reading activations", unit=" prompts", delay=1) as progress:
        for numbers in session.batches(order, [costs[number] for number in order]):
            yield from session.attempt(numbers, read)
            progress.update(len(numbers))


def _read_together(backend: Backend, sites: list[Site], activation: Float[Tensor, "token width"]) -> dict[Site, Tensor]:
    """A whole component, or some of its units. A dictionary then encodes the tokens only once."""
    component, layer = sites[0].component, sites[0].layer
    units = None if sites[0].unit is None else [site.unit or 0 for site in sites]
    values = component_of(component).read(activation, units, backend.n_units(component, layer))
    return dict(zip(sites, values.float().chunk(len(sites), dim=1), strict=True))


def warn_if_poorly_reconstructed(
    session: Session,
    prompts: Sequence[Tokens],
    own: Sequence[Subject],
    uses: Iterable[tuple[Features | None, Sequence[Sequence[int]]]],
) -> None:
    """Try each autoencoder on some of the prompts. `uses` gives it with the tokens of each at which it is used.

    A prompt's first token is left out. Its activations are often huge, and few autoencoders are trained on them.
    """
    sample = range(0, len(prompts), -(-len(prompts) // _PROMPTS_RECONSTRUCTED))
    used: dict[Features, list[set[int]]] = defaultdict(lambda: [set() for _ in sample])
    for features, tokens in uses:
        if features is not None and not features.are_directions:
            for so_far, number in zip(used[features], sample, strict=True):
                so_far.update(token for token in tokens[number] if token > 0)
    for features, positions in used.items():
        whole, at_use, everywhere = Site(features.component, features.layer, position="all"), [], []
        for places, by_site in read_sites(session, [prompts[n] for n in sample], [own[n] for n in sample], [whole]):
            lengths = [len(prompts[sample[place]]) for place in places]
            for place, activation in zip(places, by_site[whole].cpu().split(lengths), strict=True):
                at_use.append(activation[sorted(positions[place])])
                everywhere.append(activation[1:])
        tried = torch.cat(at_use)
        features.warn_if_poor(tried[:: 1 + len(tried) // _TOKENS_RECONSTRUCTED], torch.cat(everywhere))


def _prompts(session: Session, questions: Any) -> tuple[list[str], list[Tokens], list[Subject]]:
    """Each question's text, its tokens, and where its subject is."""
    if rows := _rows_of_ids(questions):
        prompts = [session.checked_ids(as_ids(row)) for row in rows]
        texts = [session.backend.tokenizer.decode(ids.tolist()) for ids in prompts]
        return texts, prompts, subjects(prompts, [None] * len(prompts), (0, 0))
    asked = as_questions(questions.questions if isinstance(questions, Cache) else questions)
    prompts = session.text.encode(asked)
    found = subjects(prompts, [question.category for question in asked], session.text.frame)
    if isinstance(questions, Cache):
        found = stored_subjects(questions, prompts) or found
    return [question.text for question in asked], prompts, found


def stored_subjects(cache: Cache, prompts: Sequence[Tokens]) -> list[Subject] | None:
    """A cache knows its questions' subjects from all that it was captured with, unless it is too old, or was made
    with another prompt or tokenizer."""
    starts, stops = cache.column("subject_start"), cache.column("subject_stop")
    if np.isnan(starts).any() or not all(map(np.array_equal, cache.column("prompt_ids"), prompts)):
        return None
    return [Subject(len(ids), tuple(range(int(a), int(b)))) for ids, a, b in zip(prompts, starts, stops, strict=True)]


def _rows_of_ids(questions: Any) -> list[Any]:
    """Nothing, if these are questions in words."""

    def holds_numbers(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and holds_numbers(value[0])
        is_array = isinstance(value, np.ndarray | np.generic) and np.issubdtype(value.dtype, np.number)
        return is_array or isinstance(value, Tensor | int)

    if not holds_numbers(questions):
        return []
    if not isinstance(questions, list | tuple):
        return list(questions) if np.ndim(questions) > 1 else [questions]
    return list(questions) if np.ndim(questions[0]) else [questions]


def _tokens_at(position: int | str, own: Sequence[Subject]) -> list[Sequence[int]]:
    tokens = [subject.tokens(position) for subject in own]
    if isinstance(position, int) and not all(tokens):
        row = tokens.index([])
        raise InputError(
            f"Question {row} has {own[row].length} tokens, so it has no position {position}. Give one from "
            f"{-own[row].length} to {own[row].length - 1}."
        )
    return tokens


def _check_size(shapes: Mapping[Site, tuple[int, int]]) -> None:
    if (size := sum(int(n_tokens) * (4 * width + _FRAME_BYTES) for n_tokens, width in shapes.values())) > MAX_BYTES:
        raise InputError(
            f"These activations would take {size / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB. Ask for "
            "fewer questions, sites or positions at a time."
        )
