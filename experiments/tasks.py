"""Make the table of results by task in data/results/: one model on trivia, passages, choices, maths and code.

    PYTHONPATH=. python experiments/tasks.py --data DIR

DIR holds the files that TASKS names. Caches go to --runs, and the command resumes.
"""

from dataclasses import dataclass, field
from pathlib import Path

from sandbox import passes_tests
from study import parser_for, studies
from task_table import task_table

import metalocus as ml

CODE_PROMPT = ml.Prompt(
    "{question} It must pass these tests:\n{test_list}",
    system="Write the Python function alone, with no comments and no explanation.",
    examples=[("Write a function to double a number.", "def double(n):\n    return 2 * n")],
)


@dataclass(frozen=True)
class Task:
    title: str
    file: str
    limit: int
    options: dict = field(default_factory=dict)

    def questions(self, folder, limit):
        if self.title != "Passages":
            return ml.load_questions(folder / self.file, limit=limit)
        everything = ml.load_questions(folder / self.file)  # every other passage, with all of its questions
        passages = list(dict.fromkeys(question.context for question in everything))[::2]
        return [question for question in everything if question.context in passages][:limit]


LONG = {"token_budget": 10000}
TASKS = {
    "triviaqa": Task("Trivia", "triviaqa-dev.tsv", 1000, {"grader": "meaning"}),
    "nq": Task("Search queries", "nq-open-dev.jsonl", 800),
    "xquad": Task("Passages", "xquad-en.json", 200, LONG),
    "arc": Task("Multiple choice", "arc-easy.jsonl", 200, LONG),
    "svamp": Task("Maths", "svamp.json", 150, LONG | {"grader": "number", "max_new_tokens": 128}),
    "mbpp": Task(
        "Code",
        "mbpp-sanitized.jsonl",
        80,
        LONG | {"grader": passes_tests, "prompt": CODE_PROMPT, "max_new_tokens": 128},
    ),
}


def main():
    parser = parser_for(__doc__, ["1.7B"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of question files")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS), help="at least two")
    args = parser.parse_args()
    for study in studies(args):
        caches = {}
        for name in args.tasks:
            task = TASKS[name]
            questions = task.questions(args.data, study.questions(task.limit))
            caches[task.title] = ml.capture(study.model, questions, path=study.runs / "tasks" / name, **task.options)
            print(name, caches[task.title], flush=True)
        study.path("tasks.md").write_text(task_table(caches) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
