"""Public layouts in which a question or its gold answers must be put together from several columns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.cells import as_aliases, as_text, is_written_list, plain
from metalocus.questions.table import SUBJECTS, TEMPLATES, Layout, Table

_OBJECTS = "object obj_label obj attribute"
_SUBJECT_SLOT = re.compile(r"\{\}|\[X\]|\{subject\}")
_OBJECT_AT_THE_END = re.compile(r"\s*(?:\[Y\]|\{object\})[\s.。]*$")


def fill_templates(table: Table, layout: Layout) -> Table:
    """Make questions of templates and subjects, as in LAMA, BEAR and ROME. The object is the gold answer."""
    subjects, texts = table.named(SUBJECTS), layout.find(table, "question")
    if not subjects or len(texts) > 1 or not (templates := texts or table.named(TEMPLATES)):
        return table
    if texts and not all(_SUBJECT_SLOT.search(str(cell)) for cell in table.cells(texts[0])):
        return table
    table = table.with_column(texts[0] if texts else "question", lambda row: _fill(row, templates[0], subjects[0]))
    if layout.find(table, "answers") or not (objects := table.named(_OBJECTS)[:1]):
        return table
    objects += table.named("obj_aliases object_aliases")
    return table.with_column("answer", lambda row: [name for c in objects for name in as_aliases(row.get(c))])


def _fill(row: Mapping[str, Any], templates: str, subject: str) -> str:
    """The first template that a model can continue, with the subject in it."""
    if (name := as_text(row.get(subject))) is None:
        raise InputError("The subject is blank. Fill it in or remove the row.")
    cell = plain(row.get(templates))
    is_one = isinstance(cell, str) and not cell.lstrip().startswith(("['", '["'))
    for template in [cell] if is_one else as_aliases(cell):
        start = _OBJECT_AT_THE_END.sub("", template)
        if _SUBJECT_SLOT.search(start) and "[Y]" not in start and "{object}" not in start:
            return name.join(_SUBJECT_SLOT.split(start))
    raise InputError('No template has a slot for the subject and ends where the answer begins, as "[X] is in [Y]."')


def split_answer_lists(table: Table, gold: Sequence[str]) -> Table:
    """Read TruthfulQA's right answers, which semicolons part, and put the best one first."""
    best = table.named("best_answer")
    lists = [column for column in table.named("correct_answers") if column in gold]
    if not lists or not (best or table.named("incorrect_answers")):
        return table

    def right_answers(row: Mapping[str, Any]) -> list[str]:
        cell = row.get(lists[0])
        listed = cell.split(";") if isinstance(cell, str) and not is_written_list(cell) else as_aliases(cell)
        return [*as_aliases(row.get(best[0]) if best else None), *map(str.strip, listed)]

    return table.with_column(lists[0], right_answers)


def story_before(table: Table, text: str) -> list[str]:
    """The column that begins a word problem, as in SVAMP and ASDiv, unless the questions hold it already."""
    stories = [column for column in table.named("body") if column != text]
    rows = zip(table.cells(stories[0]), table.cells(text), strict=True) if stories else ()
    return stories[:1] if any(isinstance(s, str) and s.strip() not in str(asked) for s, asked in rows) else []
