"""Looking at attention heads on one question, or on two side by side."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.capturing.observe import WINDOW
from metalocus.capturing.session import Session
from metalocus.console import Sentence, in_a_list
from metalocus.engine.attention import attention_mass
from metalocus.engine.edits import Text
from metalocus.errors import InputError, NotTestableError
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import Site, checked_index, component_of
from metalocus.text.ids import as_ids
from metalocus.text.render import Tokens
from metalocus.views.attention import Folded, HeadPicker, last_token_figure, pattern_figure, shown_name
from metalocus.views.parts import Chart, View
from metalocus.views.result import Shown

Head = tuple[int, int]
CHOSEN = 4
MAX_TOKENS = 2048
MAX_DRAWN = 4_000_000  # weights, at about five bytes each in the page
MAX_HELD = 64_000_000  # weights, with the shared prefix that the views fold
RANKINGS = ("most_local", "most_global", "most_different")


@dataclass(frozen=True, repr=False, eq=False)
class Attention(Shown):
    """Whole patterns of a few heads. Only the views fold the shared prefix."""

    question: str
    heads: list[Head]
    tokens: list[str]
    patterns: Float[Tensor, "head query key"]
    shared: int
    """How many leading tokens belong to the prompt, not to the question."""
    versus: "Attention | None" = None
    """The second question, if there is one."""
    group: str | None = None
    """Which of a pair's two groups the question is of."""
    caveats = ()

    @property
    def frame(self) -> pd.DataFrame:
        """The last token's attention: a row for each question, head and token."""
        rows = [
            (self.question, *head, position, token, weight)
            for head, weights in zip(self.heads, self.patterns[:, -1].tolist(), strict=True)
            for position, (token, weight) in enumerate(zip(self.tokens, weights, strict=True))
        ]
        frame = pd.DataFrame(rows, columns=["question", "layer", "head", "position", "token", "attention"])
        return frame if self.versus is None else pd.concat([frame, self.versus.frame], ignore_index=True)

    def plot(self, head: Site | Head | str | None = None) -> Figure:
        """Where each head looks from the last token or, given one such as `"L22H3"`, that head's whole pattern."""
        sides = self.folded()
        if head is None:
            return last_token_figure(sides)
        name = "L{}H{}".format(*head) if isinstance(head, tuple | list) and len(head) == 2 else str(head)
        shown = {shown_name(own): own for own in sides[0].heads}
        if name not in shown:
            raise InputError(f"The head {head!r} is not among those shown. Choose from {', '.join(shown)}.")
        return pattern_figure(sides, shown[name])

    @property
    def finding(self) -> str:  # type: ignore[override]
        side = self.folded()[0]
        targets = [
            f"to “{side.tokens[row[-1].argmax()]}” in {shown_name(head)}"
            for head, row in zip(side.heads, side.patterns, strict=True)
        ]
        return Sentence(f"On “{self.question}”, the last token attends most {in_a_list(targets)}.")

    def view(self) -> View:
        return View(self.finding, [Chart.of(self.name, self.plot(), HeadPicker.of(self.folded()))])

    def folded(self) -> list[Folded]:
        names = [f"{layer}.{head}" for layer, head in self.heads]
        title = f"{self.group.capitalize()}: {self.question}" if self.group else self.question
        own = Folded.of(title, self.tokens, names, self.patterns.numpy(), self.shared)
        return [own] if self.versus is None else [own, *self.versus.folded()]


def show_attention(model: Any, question: Any, heads: Any = None, *, prompt: Prompt | None = None) -> Attention:
    """Show what a few heads attend to.

    A prompt may have 2,048 tokens, and the view 4 million weights: four heads on a question of 1,000 tokens.

    Args:
        question: One question, or two to see side by side, such as a pair from `make_pairs`, which brings its prompt.
            A tensor of token ids is used exactly as given.
        heads: `Site`s, a trace of heads or a circuit; (layer, head) pairs, such as
            `head_locality(cache).most_different`; a layer, for all its heads; or
            `"most_local"`, `"most_global"` or `"most_different"`, judged on these questions alone. By default, the
            four heads in which the last token attends most to the question's words.
        prompt: Pass `cache.prompt` to see what a cache saw.

    Example:
        >>> ml.show_attention(model, pairs[0], heads=[ml.Site("head", 20, 3)]).heads
        [(20, 3)]
    """
    origin = getattr(question, "origin", None)
    with Session(model, origin.manifest.prompt if prompt is None and origin else prompt) as session:
        texts, prompts = _encoded(session, question)
        heads = getattr(heads, "most_different", heads)
        listed = None if heads is None or isinstance(heads, str) else _listed(session, heads)
        _check_have_attention(session, listed or [])
        _check_size(session, prompts, len(listed) if listed else CHOSEN)
        chosen = listed or _highest(session, prompts, heads)
        by_layer = [[head for at, head in chosen if at == layer] for layer in range(session.backend.n_layers)]
        views = []
        for text, tokens, group in zip(texts, prompts, origin.names if origin else (None, None), strict=False):
            kept = session.patterns(Text(tokens), lambda layer, pattern: pattern[by_layer[layer]])
            patterns = torch.stack([kept[layer][by_layer[layer].index(head)] for layer, head in chosen])
            words = session.text.show(tokens, running=True)
            views.append(Attention(text, chosen, words, patterns, session.n_shared(tokens), group=group))
    return replace(views[0], versus=views[1] if len(views) > 1 else None)


def _encoded(session: Session, question: Any) -> tuple[list[str], list[Tokens]]:
    sides = [question] if isinstance(question, str | Tensor) else question
    if isinstance(sides, list | tuple) and sides and all(isinstance(side, Tensor) for side in sides):
        prompts = [session.checked_ids(as_ids(side)) for side in sides]
        texts = [session.backend.tokenizer.decode(tokens.tolist()) for tokens in prompts]
    else:
        asked = as_questions(sides)
        texts, prompts = [q.text for q in asked], session.text.encode(asked[:2])
    if len(texts) > 2:
        raise InputError(f"show_attention takes one question or two, not {len(texts)}.")
    return texts, prompts


def _check_have_attention(session: Session, heads: list[Head]) -> None:
    name, blocks = session.backend.name, list(session.backend.pattern_hooks)
    if not blocks:
        raise NotTestableError(f"{name} has no block with attention.")
    if lacking := [layer for layer, _ in heads if layer not in blocks]:
        raise InputError(f"Block {lacking[0]} of {name} has no attention. Choose heads in the blocks {blocks}.")


def _check_size(session: Session, prompts: list[Tokens], n_heads: int) -> None:
    """A pattern grows with the square of the prompt's length, so this comes before the model runs."""
    longest = max(map(len, prompts))
    if longest > MAX_TOKENS:
        raise NotTestableError(
            f"The prompt has {longest:,} tokens, and the limit of show_attention is {MAX_TOKENS:,}. "
            "Use a shorter question or prompt."
        )
    drawn, held = (n_heads * size for size in _sizes(session, prompts))
    for weights, limit in ((drawn, MAX_DRAWN), (held, MAX_HELD)):
        if weights > limit:
            raise NotTestableError(
                f"{n_heads} heads on {longest:,} tokens make {weights:,} attention weights, and the limit of "
                f"show_attention is {limit:,}. Name fewer heads, as in heads=[(0, 0)], or use a shorter question."
            )


def most_heads(session: Session, questions: Sequence[Question], n_weights: int) -> int:
    """How many heads' patterns on these questions make a view of that many weights, within the limits."""
    drawn, held = _sizes(session, session.text.encode(questions))
    return min(n_weights // drawn, MAX_HELD // held)


def _sizes(session: Session, prompts: list[Tokens]) -> tuple[int, int]:
    """One head's weights: as drawn, with the prefix folded, and whole."""
    drawn = sum((len(tokens) - session.n_shared(tokens)) ** 2 for tokens in prompts)
    return drawn, sum(len(tokens) ** 2 for tokens in prompts)


def _highest(session: Session, prompts: list[Tokens], ranking: str | None) -> list[Head]:
    order = _ranking(session, prompts, ranking).flatten().argsort(descending=True, stable=True)
    blocks, n_heads = list(session.backend.pattern_hooks), session.backend.n_heads
    return [(blocks[index // n_heads], index % n_heads) for index in order[:CHOSEN].tolist()]


def _listed(session: Session, heads: Any) -> list[Head]:
    n_layers, n_heads = session.backend.n_layers, session.backend.n_heads
    if hasattr(heads, "top") or hasattr(heads, "sites"):  # a trace or a circuit
        heads = heads.top(CHOSEN) if hasattr(heads, "top") else list(filter(_is_of_a_head, heads.sites))
    if isinstance(heads, Site) or (isinstance(heads, list | tuple) and any(isinstance(head, Site) for head in heads)):
        sites = [heads] if isinstance(heads, Site) else heads
        heads = list(dict.fromkeys(head for site in sites for head in _heads_at(session, site)))
    if not isinstance(heads, Iterable):
        return [(checked_index(heads, n_layers, "layer"), head) for head in range(n_heads)]
    listed = [heads] if isinstance(heads, tuple) and all(np.ndim(part) == 0 for part in heads) else list(heads)
    if not listed or any(np.shape(head) != (2,) for head in listed):
        raise InputError(f"heads must be (layer, head) pairs, such as [(20, 3)], not {heads!r}.")
    return [(checked_index(layer, n_layers, "layer"), checked_index(head, n_heads, "head")) for layer, head in listed]


def _is_of_a_head(site: Site) -> bool:
    return component_of(site.component).attends


def _heads_at(session: Session, site: Any) -> list[Any]:
    """A key or value stands for all the heads that share it."""
    if not isinstance(site, Site):
        return [site]
    if not _is_of_a_head(site) or site.unit is None:
        raise InputError(f"{site} is not one attention head. Pass heads, such as trace(model, pairs, 'head').top(4).")
    backend = session.backend
    count = backend.n_heads // getattr(backend, str(component_of(site.component).counted_by))
    return [(site.layer, site.unit * count + number) for number in range(count)]


def _ranking(session: Session, prompts: list[Tokens], name: str | None) -> Float[Tensor, "layer head"]:
    """Of the blocks that have attention."""

    def by_head(tokens: Tokens, score: Callable[[Float[Tensor, "head pos pos"]], Tensor]) -> Tensor:
        return torch.stack(list(session.patterns(Text(tokens), lambda _, pattern: score(pattern)).values()))

    if name is None:
        tokens = prompts[0]
        words = slice(max(session.n_shared(tokens), 1), len(tokens) - session.text.frame[1])
        return by_head(tokens, lambda pattern: pattern[:, -1, words].sum(-1))
    name = "most_" + name.replace(" ", "_").removeprefix("most_")
    if name not in RANKINGS:
        raise InputError(f"heads must be (layer, head) pairs, a layer, or one of {', '.join(RANKINGS)}.")
    if name == "most_different" and len(prompts) < 2:
        raise InputError("'most_different' needs two questions. For one, pass head_locality(cache).most_different.")
    scores = [by_head(tokens, lambda pattern: attention_mass(pattern, WINDOW)[0].mean(-1)) for tokens in prompts]
    if name == "most_different":
        return (scores[0] - scores[1]).abs()
    return torch.stack(scores).mean(0) * (1 if name == "most_local" else -1)
