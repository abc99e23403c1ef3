"""Question sets from names, files and tables."""

import ast
import csv
import json
import random
import re
from pathlib import Path
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.question import Question


def load_questions(source: Any, *, limit: int | None = None, seed: int = 0) -> list[Question]:
    """Read questions."""
    path = Path(__file__).with_name("facts.jsonl") if source == "facts" else Path(source)
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".tsv":
            found = [Question(_unwrap(q), ast.literal_eval(a)) for q, a in csv.reader(file, delimiter="\t")]
        else:
            rows = map(json.loads, file)
            found = [
                Question(r["question"], r.get("answer", r.get("answers")), r.get("category"), r.get("id")) for r in rows
            ]
    if limit is None:
        return found
    generator = random.Random(seed)
    draws = [generator.random() for _ in found]
    return [found[i] for i in sorted(sorted(range(len(found)), key=draws.__getitem__)[:limit])]


def _unwrap(text: str) -> str:
    if '""' in text and re.fullmatch(r'"(?:[^"]|"")*+"', text):
        text = text[1:-1].replace('""', '"')
    return text.strip()


def as_questions(value: Any) -> list[Question]:
    """Questions from whatever a user passed."""
    if isinstance(value, Path) or (isinstance(value, str) and (value == "facts" or value.endswith((".tsv", ".jsonl")))):
        return load_questions(value)
    items = [value] if isinstance(value, str | Question) else list(value)
    if not items:
        raise InputError("There are no questions. Pass at least one.")
    return [item if isinstance(item, Question) else Question(item) for item in items]
