"""Public layouts that keep questions inside passages, conversations or records, unfolded to a row for each."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.cells import as_structure, plain
from metalocus.questions.fields import checked_turns
from metalocus.questions.table import CONVERSATIONS, Layout, Table

Row = Mapping[str, Any]


def unfold(table: Table, layout: Layout) -> Table:
    texts = layout.find(table, "question")
    if not texts and table.named("paragraphs qas"):
        return table.with_rows(_under_passages)
    chats = texts or table.named(CONVERSATIONS)[:1]
    if len(chats) != 1:
        return table
    cells = [plain(cell) for cell in table.cells(chats[0], 100)]
    if any(isinstance(cell, Mapping) and "stem" in cell for cell in cells):
        return table.with_rows(lambda row: [_without_stem(row, chats[0])])
    if not texts or any(map(_is_conversation, cells)):
        return _as_last_turns(table, layout, chats[0], chats[0] if texts else "question")
    return table


def _under_passages(row: Row) -> Iterator[Row]:
    """SQuAD's articles hold paragraphs, and each paragraph its questions. A question keeps what is said above it."""
    name = next((name for name in ("paragraphs", "qas") if name in row), None)
    if name is None:
        yield {column: cell for column, cell in row.items() if column != "plausible_answers"}
        return
    parts = plain(row[name])
    if not isinstance(parts, list) or not all(isinstance(part, Mapping) for part in parts):
        raise InputError(f"{name!r} must be a list of records, as in SQuAD.")
    above = {column: cell for column, cell in row.items() if column != name}
    for part in parts:
        yield from _under_passages(above | dict(part))


def _without_stem(row: Row, column: str) -> Row:
    """ARC and CommonsenseQA keep the question, as `stem`, in one record with its choices."""
    inner = plain(row.get(column))
    if not isinstance(inner, Mapping):
        return row
    return {**row, **{name: cell for name, cell in inner.items() if name != "stem"}, column: inner.get("stem")}


def _is_conversation(cell: Any) -> bool:
    is_written = (
        isinstance(cell, str) and cell.lstrip().startswith("[") and re.search(r"""['"](?:role|from)['"]""", cell)
    )
    turns = as_structure(cell) if is_written else cell
    return isinstance(turns, list) and any(isinstance(turn, Mapping) for turn in turns)


def _as_last_turns(table: Table, layout: Layout, column: str, text_column: str) -> Table:
    """The last user's turn is the question. A reply after it is the gold answer, unless it is named as `response`."""
    is_response = layout.names(column, "response")
    has_gold = bool(layout.find(table, "answers")) or layout.chosen["answers"] is not None

    def split(row: Row) -> list[Row]:
        cell = row.get(column)
        if isinstance(cell, str) and not _is_conversation(cell):
            return [{**row, text_column: cell}]
        turns = list(checked_turns(as_structure(cell)))
        reply = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
        if not turns or turns[-1]["role"] != "user":
            raise InputError("The conversation must end with the user's question, or with one reply to it.")
        rest = {name: cell for name, cell in row.items() if name != column}
        rest |= {column: reply} if is_response else {} if has_gold or reply is None else {"answer": [reply]}
        return [rest | {text_column: turns.pop()["content"], "history": turns}]

    return table.with_rows(split)
