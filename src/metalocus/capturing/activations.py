"""A model's input, and its activations at any tokens, for a researcher's own analysis."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.cache.cache import Cache
from metalocus.capturing.prompts import Prompts, TokenPrompts
from metalocus.capturing.session import Session
from metalocus.errors import InputError
from metalocus.features.features import Features
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import Site

MAX_BYTES = 4 * 10**9
_FRAME_BYTES = 40  # for each row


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
        prompts = TokenPrompts(session, ids) if (ids := _rows_of_ids(questions)) else Prompts(session, questions)
        positions = {site.position for site in chosen}
        tokens = {position: prompts.at(position, may_be_empty=True) for position in positions}
        starts = {position: np.cumsum([0, *map(len, each)]) for position, each in tokens.items()}
        shapes = {site: (starts[site.position][-1], backend.width_of(site)) for site in chosen}
        _check_size(shapes)
        prompts.warn_if_poorly_reconstructed(chosen)
        found = {site: torch.empty(shape, dtype=torch.float32, device="cpu") for site, shape in shapes.items()}
        for numbers, by_site in prompts.read(chosen):
            for site, values in by_site.items():
                first = starts[site.position]
                found[site][np.concatenate([np.arange(first[n], first[n + 1]) for n in numbers])] = values.cpu()
        words = [session.text.show(own, running=True) for own in prompts.tokens]
    rows = [
        (site, prompts.wordings[row], position, words[row][position], row)
        for site in chosen
        for row, own in enumerate(tokens[site.position])
        for position in own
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


def _check_size(shapes: Mapping[Site, tuple[int, int]]) -> None:
    if (size := sum(int(n_tokens) * (4 * width + _FRAME_BYTES) for n_tokens, width in shapes.values())) > MAX_BYTES:
        raise InputError(
            f"These activations would take {size / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB. Ask for "
            "fewer questions, sites or positions at a time."
        )
