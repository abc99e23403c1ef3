"""Telling a log, whose `answer` column a model wrote, from a set of questions with gold answers."""

import re

from metalocus.errors import warn
from metalocus.questions.cells import plain
from metalocus.questions.table import Table, key

_OUTPUT = re.compile(
    r"(?:model|llm|generated|predicted|raw|student|user)(?:answer|output|response|text)"
    r"|responses?|output|pred(?:iction)?s?|completion|generation|reply"
)
_OF_A_RUN = re.compile(
    r"(?:latency|elapsed|responsetime).*|(?:finish|stop)reason|(?:prompt|completion|answer|output|total)tokens|usage"
    r"|.*logprobs?|topp"
)
_VERDICT = re.compile(r"(?:is|was)?(?:correct|right|wrong|hallucinat(?:ed|ion))|correctness|exactmatch|em|verdict")
_MODEL = re.compile(r"(?:model|llm|engine)(?:name|id|version)?")
_MODEL_NAME = re.compile(r"gpt|llama|claude|gemini|gemma|qwen|m[ia]x?s?tral|smollm|deepseek|phi-?\d|pythia|olmo|\d+b\b")
_GOLD = re.compile(r"(?:reference|ref|expected|true|ideal|gold)(?:answers?|output|label)?s?|truth|label|correct|gt")
_HINT = re.compile(
    r"(?:session|conversation|request|trace|run|chat)id|confidence|(?:user)?feedback|thumbs.*|tokens|temperature|entropy"
)
_REPLY = re.compile(r"(?:sure|certainly|of course)[,!]|as an ai|i(?:'m| am) (?:sorry|not sure)|i (?:think|believe) ")
_MARKS = {"", "true", "false", "1", "0", "1.0", "0.0", "yes", "no", "y", "n", "right", "wrong", "correct", "incorrect"}
_SAMPLE = 1000


def is_model_output(table: Table, answers: str) -> bool:
    """Whether a column that was found by its name is not gold. Says so, and also warns where that is in doubt."""
    others = {column: key(column) for column in table.columns if column != answers}
    if key(answers) not in ("answer", "answers", "answertext", "a") or any(map(_OUTPUT.fullmatch, others.values())):
        return False
    written = _texts(table, answers)
    gold = [c for c, name in others.items() if _GOLD.fullmatch(name) and _agrees(written, _texts(table, c))]
    if signs := gold or [column for column, name in others.items() if _marks_a_run(name, _texts(table, column))]:
        remedy = f"Pass answers={gold[0]!r}" if gold else "Name the column of gold answers with answers="
        warn(
            f"{table.name} has the column {signs[0]!r}, like a log in which {answers!r} is a model's output, so "
            f"nothing is graded. {remedy}, or pass answers={answers!r} if it is gold."
        )
        return True
    hints = [f"the column {c!r}" for c, name in others.items() if _MODEL.fullmatch(name) or _HINT.fullmatch(name)]
    if hints := hints or [f"the answer {text[:40]!r}" for text in written if _REPLY.match(text) and len(text) > 20]:
        warn(
            f"{table.name} has {hints[0]}, as a log of a model's output would, and {answers!r} was read as gold. "
            f"If it is gold, pass answers={answers!r}; if not, name the right column."
        )
    return False


def _texts(table: Table, column: str) -> list[str]:
    cells = map(plain, table.cells(column, _SAMPLE))
    return ["" if cell is None else str(cell).strip().casefold() for cell in cells]


def _agrees(written: list[str], rival: list[str]) -> bool:
    """Whether a rival column of answers is found in some of the written ones, and is no mere copy of them."""
    found = [re.sub(r"""^\[['"]|['"][,\]].*""", "", gold) for gold in rival]  # the first of a list
    pairs = [(text, gold) for text, gold in zip(written, found, strict=True) if gold]
    if written == found or set(rival) <= _MARKS:
        return False
    return any(re.search(rf"(?<![a-z\d]){re.escape(g)}(?![a-z\d])", text) for text, g in pairs)


def _marks_a_run(name: str, texts: list[str]) -> bool:
    if _VERDICT.fullmatch(name):
        return any(texts) and set(texts) <= _MARKS
    return bool(_OF_A_RUN.fullmatch(name) or (_MODEL.fullmatch(name) and any(map(_MODEL_NAME.search, texts))))
