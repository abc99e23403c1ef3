"""What the engine is asked to do, as values: texts to run, edits of their sites, and what to keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.sites import hook_name
from metalocus.text.render import Tokens

ONWARD = 2**31  # as the end of an edit's tokens: it holds through whatever is generated


@dataclass(frozen=True, eq=False)
class Edit:
    """Overwrite a component's activation at some tokens, or add to it. Additions come after overwrites."""

    component: str
    layer: int
    tokens: range
    value: Float[Tensor, "token width"]
    """A row for each token, or one for all. It is as wide as the `units` together."""
    units: Sequence[int] | None = None
    """Heads or neurons; `None` is the whole activation."""
    adds: bool = False

    @property
    def hook(self) -> str:
        return hook_name(self.component, self.layer)

    def emptied(self) -> "Edit":
        """An edit of the same place that changes nothing."""
        return replace(self, value=torch.zeros_like(self.value), adds=True)


@dataclass(frozen=True, eq=False)
class Text:
    tokens: Tokens
    edits: Sequence[Edit] = ()
    """Texts share a token's work for as long as the same `Edit` objects have touched them."""
    kept: Sequence[int] = (-1,)
    """The tokens whose activations are kept, which must include the ones that are read."""
    n_read: int = 1
    """How many of the last tokens a metric reads, adding up their values."""
    lead: int = 0
    """So many first tokens, such as a passage's, are run once for all batches in a row that begin with them."""

    @classmethod
    def kept_from(cls, tokens: Tokens, start: int, n_read: int = 1) -> "Text":
        """A text that trials can edit from token `start` on."""
        return cls(tokens, kept=range(min(start, len(tokens) - n_read), len(tokens)), n_read=n_read)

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
        """How many leading tokens are neither kept nor edited."""
        return min([int(self.kept_tokens.min()), *(edit.tokens.start for edit in self.edits)])


@dataclass(frozen=True)
class Keep:
    """What a pass over texts leaves behind."""

    hooks: Sequence[str] = ()
    """Whose activations to keep, at each text's kept tokens."""
    attention: bool = False
    """Each token's attention within the paper's window, and on the first token."""
    editable_from: int | None = None
    """The first block that trials will edit."""
    room: int = 0
    """How many tokens may be generated after each text."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One of a batch's texts, run again with edits."""

    text: int
    edits: Sequence[Edit] = ()
    target: int = 0
    """Tells the metric what this trial is about, such as which pair. It counts up over the tokens that are read."""
