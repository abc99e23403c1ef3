"""How often each grader agrees with people, as the table of docs/concepts/grading.md.

python -m benchmarks.labels JUDGED.jsonl [--meaning ROWS] [--half held-out] [--judge URL --judge-model NAME]

Each line of the file is an object with `set`, `question`, `gold` (a list), `answer` and the people's verdict, `right`.
"""

import argparse
import hashlib
import re
import string

import pandas as pd

import metalocus as ml
from metalocus.grading.verdicts import Reply, verdicts


def holds_gold(gold, answer):
    """The usual baseline: a gold answer is a substring of the answer, without case, punctuation and articles."""

    def normalized(text):
        text = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text).split())

    return any(normalized(alias) in normalized(answer) for alias in gold)


def half_of(question):
    """The rules were written, and the thresholds chosen, on one half of the questions."""
    return "held-out" if hashlib.md5(question.lower().strip(" ?").encode()).digest()[0] % 2 else "tuning"


def agreement(rows, grader):
    """With the gain over the substring test on the same rows, and its standard error over questions."""
    substring = pd.Series(list(map(holds_gold, rows.gold, rows.answer)), rows.index)
    labels = substring
    if grader != "substring":
        questions = list(map(ml.Question, rows.question, rows.gold))
        labels = pd.Series(verdicts(questions, list(map(Reply, rows.answer)), grader), rows.index)
    gain = (labels == rows.right).astype(int) - (substring == rows.right).astype(int)
    error = (gain - gain.mean()).groupby(rows.question).sum().pow(2).sum() ** 0.5 / len(rows)
    return {
        "answers": len(rows),
        "agrees, %": 100 * (labels == rows.right).mean(),
        "above substring": 100 * gain.mean(),
        "standard error": 100 * error,
        "wrong ones accepted, %": 100 * labels[~rows.right].eq(True).mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--half", choices=["held-out", "tuning", "both"], default="held-out")
    parser.add_argument(
        "--meaning", type=int, default=0, metavar="ROWS", help="answers of each set to grade by meaning"
    )
    parser.add_argument("--judge", metavar="URL", help="also ask this judge about those answers")
    parser.add_argument("--judge-model")
    arguments = parser.parse_args()
    judged = pd.read_json(arguments.file, lines=True, dtype=False)
    if arguments.half != "both":
        judged = judged[judged.question.map(half_of) == arguments.half]
    slow = {"meaning": "meaning"} if arguments.meaning else {}
    if arguments.judge:
        slow["judge"] = ml.Judge(arguments.judge, arguments.judge_model)
    table = {}
    for name, rows in judged.groupby("set", sort=False):
        table |= {(name, grader): agreement(rows, grader) for grader in ("substring", "exact", "alias")}
        sample = rows.sample(frac=1, random_state=0).head(arguments.meaning or len(rows))
        table |= {(name, label): agreement(sample, grader) for label, grader in slow.items()}
    print(pd.DataFrame.from_dict(table, orient="index").round(1).to_string())


if __name__ == "__main__":
    main()
