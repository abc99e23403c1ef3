"""What the engine is asked to do, as values: texts to run, edits of their sites, and what to keep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.sites import Component, hook_name

Tokens = Int[np.ndarray, " pos"]
ONWARD = 2**31  # as the end of a range of tokens: it holds through whatever is generated


@dataclass(frozen=True, eq=False)
class Edit:
    """A value that overwrites a component's activation at some tokens, or is added to it.

    Where edits overlap, an edited model's functions come first, then overwrites, and then additions. Each kind goes in
    the order in which it was given, so the last overwrite stands. A dictionary's features come last of their kind,
    and all that are set at one token are set together, from the activation as it then is.
    """

    component: str | Component
    layer: int
    tokens: range
    value: Float[Tensor, "token width"]
    """A row for each token, or one for all. It is as wide as the `units` together."""
    units: Sequence[int] | None = None
    """Heads, neurons or features; `None` is the whole activation."""
    adds: bool = False

    @property
    def hook(self) -> str:
        return hook_name(self.component, self.layer)

    def emptied(self) -> "Edit":
        """An edit of the same place that changes nothing."""
        return replace(self, value=torch.zeros_like(self.value), adds=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class HookEdit(Edit):
    """An edit at any hook that shows a vector for each token. Its component is the first that it can change."""

    name: str

    @property
    def hook(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Visit(HookEdit):
    """A trial's own function of its tokens' activation, which it gets after every other edit. It has no `value`.

    The function may be called more than once, and with only the last of the tokens if no others are needed.
    """

    function: Callable[[Float[Tensor, "token width"]], Float[Tensor, "token width"]]

    def emptied(self) -> "Visit":
        return replace(self, function=lambda activation: activation)


@dataclass(frozen=True, eq=False)
class Text:
    """Token ids to run: a prompt, and perhaps some of an answer."""

    tokens: Tokens
    edits: Sequence[Edit] = ()
    """Texts share a token's work for as long as the same `Edit` objects have touched them."""
    kept: Sequence[int] = (-1,)
    """The tokens whose activations are kept, which must include the ones that are read."""
    n_read: int = 1
    """How many of the last tokens a metric reads, adding up their values. The first of them ends the prompt."""
    lead: int = 0
    """So many first tokens, such as a passage's, are run once for all batches in a row that begin with them."""
    subject: range | None = None
    """The tokens that are this prompt's own, if they are known. A model that is edited there needs them."""
    spans: Mapping[int | str, range] = field(default_factory=dict)
    """The tokens at each position where an edited model has a function. `Session.run` fills this in."""

    @classmethod
    def kept_from(cls, tokens: Tokens, start: int, n_read: int = 1, subject: range | None = None) -> "Text":
        """A text that trials can edit from token `start` on."""
        kept = range(min(start, len(tokens) - n_read), len(tokens))
        return cls(tokens, kept=kept, n_read=n_read, subject=subject)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def last(self) -> range:
        return range(len(self) - 1, len(self))

    @property
    def kept_tokens(self) -> Int[np.ndarray, " kept"]:
        return np.asarray(self.kept) % len(self)

    @property
    def untouched(self) -> int:
        """How many leading tokens are neither kept nor edited, except as every token of every text is."""
        own_spans = [span for position, span in self.spans.items() if span and position != "all"]
        edited = [*(edit.tokens for edit in self.edits), *own_spans]
        return min([int(self.kept_tokens.min()), *(tokens.start for tokens in edited)])


@dataclass(frozen=True)
class Keep:
    """What a pass over texts leaves behind."""

    hooks: Sequence[str] = ()
    """Whose activations to keep, at each text's kept tokens."""
    window: int | None = None
    """To keep each token's attention mass: what it gives to itself and so many tokens before, and to the first."""
    editable_from: int | None = None
    """The first block that trials will edit. The residual stream before it is kept too."""
    room: int = 0
    """How many tokens may be generated after each text."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One of a batch's texts, run again with edits."""

    text: int
    edits: Sequence[Edit] = ()
    target: int = 0
    """Tells the metric what this trial is about, such as which pair. It counts up over the tokens that are read."""
