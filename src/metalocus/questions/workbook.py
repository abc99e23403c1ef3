"""Excel workbooks."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from metalocus.errors import InputError, MetalocusError
from metalocus.questions.cells import is_blank
from metalocus.questions.grid import Grid, find_header, from_grid
from metalocus.questions.table import MAX_BYTES, Layout, Table, check_size


def read_workbook(path: Path, layout: Layout, sheet: str | None) -> Table:
    try:
        grids = _grids(path)
    except MetalocusError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV.") from error
    if sheet is None:
        filled = [title for title, grid in grids.items() if grid]
        candidates = [title for title in filled if find_header(grids[title], layout)[0]] or filled or list(grids)[:1]
        if len(candidates) != 1:
            raise InputError(f"{path} has the sheets {candidates}. Choose one with sheet=, or save it in its own file.")
        sheet = candidates[0]
    if sheet not in grids:
        raise InputError(f"{path} has no sheet {sheet!r}. Set sheet= to one of {list(grids)}.")
    return from_grid(f"{path}, sheet {sheet!r}", "row", grids[sheet], layout)


def _grids(path: Path) -> dict[str, Grid]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_size(str(path), sum(part.file_size for part in archive.infolist()), MAX_BYTES, "bytes unpacked")
    grids: dict[str, Grid] = {}
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it drops
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs record a size that leaves rows out
            rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
            grids[sheet.title] = [(number, cells) for number, cells in rows if not all(map(is_blank, cells))]
    return grids


def _shown(cell: Any) -> Any:
    """The cell's value, or its text where a number's format changes how it reads: 007, 1.50, 25%."""
    style = re.fullmatch(r"(0+)(\.0+)?(%?)", cell.number_format) if type(cell.value) in (int, float) else None
    if style is None:
        return cell.value
    whole, fraction, percent = style.groups("")
    value = cell.value * (100 if percent else 1)
    text = f"{value:0{len(whole + fraction)}.{len(fraction[1:])}f}"
    return (text if abs(float(text) - value) < 1e-9 else f"{value:.15g}") + percent
