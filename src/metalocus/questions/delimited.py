"""CSV, TSV and plain text."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from itertools import dropwhile, islice

from metalocus.errors import InputError
from metalocus.questions.grid import HEADER_WITHIN, Grid, find_header, from_grid, is_question
from metalocus.questions.table import MAX_BYTES, MAX_ROWS, Layout, Table, check_size

_SEPARATORS = "\t,;|"
_SAMPLE = 130_000  # characters; under the csv module's limit on a cell


def read_delimited(name: str, text: str, layout: Layout, *, may_be_lines: bool) -> Table:
    """Read text whose lines end in `\\n`. With `may_be_lines`, text that is not a table is a question a line."""
    check_size(name, text.count("\n"), MAX_ROWS, "lines")
    text = re.sub(r"\Asep=.\n", "\n", text)  # a hint for Excel
    samples = {separator: _sample(text, separator) for separator in _SEPARATORS}
    fits = {separator: _fit(sample, layout) for separator, sample in samples.items()}
    separator = max(fits, key=fits.__getitem__)
    _, has_columns, _, width = fits[separator]
    if not width:  # no header and no question, so only the table's shape is left to go by
        separator = next((other for other, sample in samples.items() if _is_table(sample)), separator)
    if may_be_lines and not has_columns and not re.search(r"\S *\t *\S", text):
        return _read_lines(name, text, layout)
    try:
        grid: Grid = list(_rows(name, text, separator))
    except InputError:
        # Tab-separated files are often written with no quoting, so that a quote is only a character.
        grid = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if separator != "\t" or '""' in text or len({len(cells) for _, cells in grid}) > 1:
            raise
    return from_grid(name, "line", grid, layout)


def _read_lines(name: str, text: str, layout: Layout) -> Table:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    column = lines.pop(0)[1].strip() if lines and layout.header_score([lines[0][1]]) else "question"
    return Table(name, "line", [(number, {column: line}) for number, line in lines])


def _sample(text: str, separator: str) -> Grid:
    rows = csv.reader(io.StringIO(text[:_SAMPLE]), delimiter=separator, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        return list(islice(((0, cells) for cells in rows if "".join(cells).strip()), HEADER_WITHIN))
    return []


def _fit(sample: Grid, layout: Layout) -> tuple[int, bool, int, int]:
    """How well a separator fits: the header's score, whether it has columns, how early it is, and its width.

    With no header, the last is how many questions it cuts from their answers.
    """
    score, index = find_header(sample, layout)
    if score:
        width = len(sample[index][1])
        return score, width > 1, -index, width
    return 0, False, 0, sum(len(cells) > 1 and (is_question(cells) or cells[1].startswith("[")) for _, cells in sample)


def _is_table(sample: Grid) -> bool:
    """Whether a separator cuts the rows, below any title, into equal numbers of cells, and no question in two."""
    rows = list(dropwhile(lambda cells: len(cells) == 1, (cells for _, cells in sample)))
    if not rows or is_question(sample[0][1]) or is_question(rows[0][-1:]):
        return False
    return 2 * sum(len(cells) == len(rows[0]) for cells in rows) > len(rows)


def _rows(name: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    row_within_cell = "\t" if separator == "\t" else f"?{separator}"
    start = 1
    usual_limit = csv.field_size_limit(MAX_BYTES - 1)
    try:
        for cells in reader:
            if reader.line_num > start and any("\n" in cell and row_within_cell in cell for cell in cells):
                raise csv.Error
            if "".join(cells).strip():
                yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{name}, line {start}: a double quote opens a cell but does not close it at the cell's end. "
            'Put quotes around the whole cell and double those inside it: """Jaws"" is by whom?".'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
