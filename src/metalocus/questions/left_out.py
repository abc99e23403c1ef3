"""Columns that the model will not see, and that look like part of the question."""

import re
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from metalocus.errors import warn
from metalocus.questions.cells import plain
from metalocus.questions.question import Question
from metalocus.questions.table import Table, key

_CHOICES = "a list of choices"
_PARTS = {
    "a passage": re.compile(
        r"(?:contexts?|passages?|paragraphs?|story|body|article|documents?|premise|background|scenario)"
        r"(?:text|plaintext|content)?"
    ),
    _CHOICES: re.compile(r"(?:answer)?(?:choices?|options?|endings?)(?:[a-e\d]|text)?|op[a-d]|distractor\d"),
    "earlier turns": re.compile(r"(?:chat)?history|messages|turns|conversations?|dialog(?:ue)?"),
    "an instruction": re.compile(r"instructions?|system(?:prompt|message)?"),
}
_REMEDIES = {
    "a passage": "pass context={first!r}",
    _CHOICES: "name their column, or columns, with choices=",
    "earlier turns": "pass history={first!r}, with a list of messages in each cell",
}
_ABOUT_THE_QUESTION = re.compile(
    "answer|explan|solution|rational|reason|equation|formula|note|comment|remark|source|title|url|link|metadata|respons"
    "|output|predict|complet|generat|reference|citation|paraphras|rephras|reword|translat|original|template|code|test"
)
_PROSE_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|(?<!\S)[^\W\d_]+(?=[\s.,;:!?]|$)")
_SAMPLE = 200
_PROSE = 5  # words


def warn_of_left_out_text(
    table: Table, texts: Sequence[str], used: Collection[str], questions: Sequence[Question]
) -> None:
    kinds = {column: _looks_like(table, column, texts[-1], questions) for column in table.columns if column not in used}
    if parts := [column for column, kind in kinds.items() if kind]:
        first = parts[0]
        remedy = _REMEDIES.get(str(kinds[first]), "pass question={everything}")
        warn(
            f"{table.name}: the column {first!r} looks like {kinds[first]}, but the model will not see it. If it "
            f"should, {remedy.format(first=first, everything=[*parts, *texts])}. If not, pass question={list(texts)}."
        )


def _looks_like(table: Table, column: str, text: str, questions: Sequence[Question]) -> str | None:
    if key(column) in ("a", "b") and len(table.named("a b")) == 2:
        return _CHOICES
    cells = zip(map(plain, table.cells(column, _SAMPLE)), questions, strict=False)
    filled = [(cell, question) for cell, question in cells if isinstance(cell, str | list | tuple | Mapping) and cell]
    rows = [(str(cell).strip(), question) for cell, question in filled if not _repeats(cell, question)]
    if not rows:
        return None
    length = median(len(_PROSE_WORD.findall(cell[:1000])) for cell, _ in rows)
    is_nested = not isinstance(filled[0][0], str)
    for kind, names in _PARTS.items():
        if names.fullmatch(key(column)) and (length >= 2 or is_nested or kind == _CHOICES):
            return kind
    if is_nested or length < _PROSE or _ABOUT_THE_QUESTION.search(key(column)):
        return None
    comes_first = table.columns.index(column) < table.columns.index(text)
    related = sum(_is_related(cell, question) for cell, question in rows)
    return "part of the question" if comes_first or 2 * related >= len(rows) else None


def _repeats(cell: object, question: Question) -> bool:
    """Whether the cell is blank, or is the question over again, as in a stored prompt."""
    return isinstance(cell, str) and (cell.strip() in question.text or question.text in " ".join(cell.split()))


def _is_related(cell: str, question: Question) -> bool:
    """Whether the cell asks something, holds the gold answer, or shares a long word with the question."""
    words = [*re.findall(r"\w{4,}", question.text[:1000]), *question.aliases]
    return cell.endswith("?") or any(word.casefold() in cell.casefold() for word in words)
