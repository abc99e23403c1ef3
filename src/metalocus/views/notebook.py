"""Which of a notebook's outputs carry the drawing libraries. Plotly alone is 2 MB, so only the first one does."""

import sys
from collections.abc import Sequence
from typing import Any

_carriers: dict[str, str | None] = {}  # for each library, the cell whose output holds it


def libraries_to_carry(needed: Sequence[str]) -> list[str]:
    """Those that no output holds yet. The caller's output is then taken to hold them."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel") or "google.colab" in sys.modules:  # Colab gives each output a page of its own
        return list(needed)
    assert shell is not None
    shell.events.register("pre_run_cell", _forget_lost_outputs)
    missing = [name for name in needed if name not in _carriers]
    _carriers.update(dict.fromkeys(missing, _request().get("cellId")))
    return missing


def _forget_lost_outputs(_info: object) -> None:
    """Running a cell again replaces its output, and JupyterLab says which cells were deleted."""
    request = _request()
    lost = {request.get("cellId"), *request.get("deletedCells", ())} - {None}
    for name in [name for name, cell in _carriers.items() if cell in lost]:
        del _carriers[name]


def _request() -> dict[str, Any]:
    return getattr(sys.modules["IPython"].get_ipython(), "parent_header", {}).get("metadata", {})
