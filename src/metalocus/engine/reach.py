"""What edits can reach: the tokens from theirs on, in the blocks from theirs up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from metalocus.engine.edits import Edit, Text
from metalocus.sites import COMPONENTS


@dataclass(frozen=True)
class Reach:
    edits: list[Edit]
    """Those that can change a token that is read."""
    positions: Int[np.ndarray, " node"]
    """The tokens to compute again, ascending. Those that are read are always among them."""
    joins: Int[np.ndarray, " node"]
    """How many blocks each of them can skip."""


def reach(text: Text, edits: Sequence[Edit], n_layers: int) -> Reach:
    first_read = len(text) - text.n_read
    edits = [edit for edit in edits if _spreads_from(edit) < n_layers or edit.tokens.stop > first_read]
    start = min([first_read, *(edit.tokens.start for edit in edits)])
    if start < text.kept[0] % len(text):
        raise ValueError(f"Token {start} is edited, but the text was not kept from there.")
    joins = np.full(len(text) - start, n_layers)
    for edit in edits:
        later = joins[edit.tokens.start - start :]
        np.minimum(later, _spreads_from(edit), out=later)
        own = later[: len(edit.tokens)]
        np.minimum(own, edit.layer + (COMPONENTS[edit.component].stream or 0), out=own)
    positions = np.arange(start, len(text))
    needed = (joins < n_layers) | (positions >= first_read)
    return Reach(edits, positions[needed], joins[needed])


def _spreads_from(edit: Edit) -> int:
    """The first block whose keys and values the edit changes, and through them the later tokens."""
    return edit.layer if COMPONENTS[edit.component].stream == 0 else edit.layer + 1
