"""Finding the header in rows of cells, as spreadsheets and delimited text give them."""

import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from metalocus.errors import InputError, warn
from metalocus.questions.cells import is_blank, is_written_list
from metalocus.questions.choices import LETTERS
from metalocus.questions.table import MAX_COLUMNS, Layout, Table, check_size, key

Grid = list[tuple[int, Sequence[Any]]]
"""The rows that are not blank, each with its number."""

HEADER_WITHIN = 30
_LETTERS = set("ABCDEFGHIJ")
_NUMBER = re.compile(r"-?\d[\d,.]*")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")


def find_header(grid: Grid, layout: Layout) -> tuple[int, int]:
    """The header's score, which is 0 if there is none, and its index."""
    scores = [_score(cells[:MAX_COLUMNS], layout) for _, cells in grid[:HEADER_WITHIN]] or [0]
    index = scores.index(max(scores))
    if scores[index : index + 2] == [1, 1]:  # the title "Questions" above the header "question"
        index += 1
    return scores[index], index


def _score(cells: Sequence[Any], layout: Layout) -> int:
    score = layout.header_score(cells) or 2 * layout.implies_questions(cells)
    if score and _asks(cells[0]) and not layout.header_score(cells[:1]):  # "Which letter follows P?,Q"
        return 0 if score == 1 or _is_sentence(cells[0]) else score
    return score


def from_grid(name: str, unit: str, grid: Grid, layout: Layout) -> Table:
    score, index = find_header(grid, layout)
    if "choices" in layout.roles and are_choices_without_header(grid):
        rows: list[tuple[int, Any]] = [(number, _with_last_as_answer(cells)) for number, cells in grid]
        return Table(name, unit, rows)
    if not score:
        return _without_header(name, unit, grid, layout)
    header_number, header = grid[index]
    check_size(name, _width(header), MAX_COLUMNS, "columns")
    columns = ["" if is_blank(cell) else str(cell).strip() for cell in header[: _width(header)]]
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise InputError(f"{name}, {unit} {header_number}: two columns are called {repeated[0]!r}. Rename one.")
    for number, cells in grid[:index]:
        if _width(cells) >= len(columns) or any(map(_asks, cells)):
            warn(f"{name}, {unit} {number} is above the header, so it was skipped. If it is a question, move it down.")
            break
    names = [column or f"Unnamed: {position}" for position, column in enumerate(columns)]
    rows = []
    for number, cells in grid[index + 1 :]:
        if len(cells) > len(names) and _width(cells) > len(names):
            raise InputError(
                f"{name}, {unit} {number} has {_width(cells)} cells, but the header has {len(names)}. "
                "Name every column, and put double quotes around text that holds the separator."
            )
        if cells != header:  # files joined end to end repeat their header
            rows.append((number, dict(zip(names, [*cells, *[None] * (len(names) - len(cells))], strict=False))))
    return Table(name, unit, rows, all_text=True)


def are_choices_without_header(grid: Grid) -> bool:
    """MMLU's layout: a question, its choices, and the right one's letter."""
    rows = [cells[: _width(cells)] for _, cells in grid[:HEADER_WITHIN]]
    ends_in_letters = all(len(row) > 3 and str(row[-1]).strip() in _LETTERS for row in rows)
    return bool(rows) and ends_in_letters and key(rows[0][0]) not in ("question", "id", "")


def _with_last_as_answer(cells: Sequence[Any]) -> dict[str, Any]:
    *rest, answer = cells[: _width(cells)]
    return dict(zip(["question", *LETTERS], rest, strict=False)) | {"answer": answer}


def _without_header(name: str, unit: str, grid: Grid, layout: Layout) -> Table:
    """Read questions, alone or beside their answers, where the first row is clearly not a header."""
    wanted = next(iter(layout.roles))
    if not grid or (wanted == "question" and not layout.chosen.get(wanted)):
        first = next((i for i, (_, cells) in enumerate(grid[:HEADER_WITHIN]) if is_question(cells)), 0)
        titles, body = grid[:first], grid[first:]
        widths = {_width(cells) for _, cells in body}
        alone = widths == {1} and not titles and _asks(body[0][1][0])
        answered = 2 in widths and widths <= {1, 2} and is_question(body[0][1]) and _are_answered(body)
        if not grid or alone or (answered and all(_width(cells) == 1 for _, cells in titles)):
            if titles:
                warn(
                    f"{name}, {unit} {titles[0][0]} was skipped as a title. If it is a question, add a header above it."
                )
            columns = layout.positional[: max(widths, default=1)]
            return Table(name, unit, [(number, dict(zip(columns, cells, strict=False))) for number, cells in body])
    number, cells = next((row for row in grid[:HEADER_WITHIN] if _width(row[1]) > 1), grid[0])
    raise InputError(
        f"{name} has no column called {layout.chosen.get(wanted) or wanted!r}; {unit} {number} holds "
        f"{reprlib.repr(list(cells))}. Add a header row such as {','.join(layout.positional)!r}, "
        f"or name the column with {wanted}=."
    )


def is_question(cells: Sequence[Any]) -> bool:
    """Whether a row is clearly no header: it asks, has a list of answers, or has a sentence beside an answer."""
    if _asks(cells[0]):
        return True
    return _width(cells) > 1 and (is_written_list(cells[1]) or _is_task(cells))


def _is_task(cells: Sequence[Any]) -> bool:
    """A sentence that needs no question mark, since it ends in a full stop or has a number for its answer."""
    has_number = len(cells) > 1 and _NUMBER.fullmatch(str(cells[1]).strip()) is not None
    return _is_sentence(cells[0]) and (has_number or cells[0].rstrip().endswith((".", "。", "।", "!", "！")))


def _is_sentence(cell: Any) -> bool:
    return isinstance(cell, str) and (len(cell.split()) >= 4 or len(_UNSPACED.findall(cell[:100])) >= 7)


def _are_answered(body: Grid) -> bool:
    """Whether the second cells are answers, and not more questions or the rest of one that a comma cut."""
    seconds = [cells[1] for _, cells in body if len(cells) > 1]
    if any(map(is_written_list, seconds)):
        return True
    return not any(map(_asks, seconds)) and 2 * sum(is_question(cells) for _, cells in body) > len(body)


def _asks(cell: Any) -> bool:
    return isinstance(cell, str) and cell.rstrip().endswith(("?", "？", "؟", "か。", "吗。"))


def _width(cells: Sequence[Any]) -> int:
    return next((width for width in range(len(cells), 0, -1) if not is_blank(cells[width - 1])), 0)
