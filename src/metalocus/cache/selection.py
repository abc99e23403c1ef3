"""Which of a cache's questions a user means: by an index, by a column of values, or by a random split."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from metalocus.errors import InputError, NotTestableError, checked_fraction
from metalocus.stats import seeded


def selected(selection: Any, n: int) -> Int[np.ndarray, " chosen"]:
    """The positions that booleans, positions or a slice pick among `n` questions."""
    wrong = InputError(f"Index a cache with {n} booleans, with positions below {n}, or with a slice.")
    try:
        if isinstance(selection, slice):
            return np.arange(n)[selection]
        chosen = pd.array(np.atleast_1d(selection) if np.ndim(selection) == 0 else _as_list(selection))
    except (TypeError, ValueError):
        raise wrong from None
    if chosen.dtype.kind == "b" and len(chosen) == n:
        _check_order(selection, n)
        return np.flatnonzero(chosen.to_numpy(dtype=bool, na_value=False))
    are_integers = chosen.dtype.kind in "iu" and not chosen.isna().any()
    if len(chosen) == 0 or (are_integers and all(-n <= i < n for i in chosen)):
        return chosen.to_numpy(dtype=np.int64)
    raise wrong


def one_label_each(labels: Any, n: int) -> list[Any]:
    """A column of labels for `n` questions, as a list."""
    _check_order(labels, n)
    is_column = isinstance(labels, list | tuple | range) or getattr(labels, "ndim", None) == 1 or np.ndim(labels) == 1
    if not is_column or len(labels) != n:
        raise InputError(f"labels must hold one value for each of the {n} questions.")
    return _as_list(labels)


def first_part(unit_sizes: Int[np.ndarray, " unit"], size: float | int, seed: int) -> Bool[np.ndarray, " unit"]:
    """Random whole units that together hold at most `size`, a fraction or a count, of the questions."""
    n = int(unit_sizes.sum())
    room = min(int(size), n) if isinstance(size, Integral) else round(checked_fraction(size, "size") * n)
    first = np.zeros(len(unit_sizes), dtype=bool)
    for unit in seeded(seed).permutation(len(unit_sizes)):
        if unit_sizes[unit] <= room:
            first[unit], room = True, room - unit_sizes[unit]
    if first.all() or not first.any():
        raise NotTestableError(f"Splitting {n} questions at {size!r} leaves one part empty.")
    return first


def _check_order(values: Any, n: int) -> None:
    """A reordered column may come from a sorted `frame`, or from the shuffled table that was captured."""
    reordered = isinstance(values, pd.Series) and not values.index.is_monotonic_increasing
    if reordered and set(values.index) == set(range(n)):
        raise InputError(
            "This Series has a reordered index, so it is unclear which value goes with which question. Pass "
            "its .to_numpy() if it is in the cache's order, or its .sort_index() if it is from cache.frame."
        )


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
