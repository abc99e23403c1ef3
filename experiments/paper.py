"""Test the paper's claims for docs/results.md, and keep the results in data/results/.

    python experiments/paper.py --triviaqa triviaqa-dev.tsv

A step whose file exists is skipped, so the command resumes. Delete a file to make it again.
"""

import shutil

import pandas as pd
from study import FACTS, MODELS, parser_for, studies

import metalocus as ml
from metalocus.cli import app

PAPER_BLOCKS = (19, 20)  # the paper's "layer 20", by transformers' count and by TransformerLens's
TRIVIAQA_QUESTIONS, USUAL_QUESTIONS = {"OLMo": 600}, 1000
SECOND_PROMPT = ml.Prompt(
    "Q: {question}\nA:",
    examples=[("Which animal is on the flag of Wales?", "Dragon"), ("Who painted The Night Watch?", "Rembrandt")],
    chat=False,
)


def main():
    parser = parser_for(__doc__, list(MODELS))
    parser.add_argument("--triviaqa", default="triviaqa", help="a question file, or 'triviaqa' for the Hub's")
    parser.add_argument("--grader", default="meaning", help="for TriviaQA")
    args = parser.parse_args()
    for study in studies(args):
        limit = ["--limit", study.limit] if study.limit else []
        run(
            study,
            "facts",
            "--questions",
            FACTS,
            *limit,
            "--pairs",
            study.sample(100),
            "--hooks",
            ",".join(study.fact_hooks),
        )
        n_questions = study.questions(TRIVIAQA_QUESTIONS.get(study.label, USUAL_QUESTIONS))
        trivia = ["--questions", args.triviaqa, "--limit", n_questions, "--grader", args.grader]
        run(study, "triviaqa", *trivia, "--pairs", study.sample(20))
        for step in (all_blocks, second_prompt):
            if not (kept := study.path(f"{step.__name__}.csv")).exists():
                step(study).to_csv(kept, index=False, float_format="%.5g")


def run(study, questions, *flags):
    """`metalocus run`. A model that is too shallow for the paper's blocks is patched at the same relative depth."""
    if (kept := study.path(f"{questions}.json")).exists():
        return
    layers = ["--layers", ",".join(map(str, PAPER_BLOCKS))] if study.n_blocks > max(PAPER_BLOCKS) + 1 else []
    out = study.runs / questions
    words = ["run", "--model", study.name, "--dtype", "float32", "--trace-pairs", 0, "--out", out, *layers, *flags]
    app(list(map(str, words)), standalone_mode=False)
    shutil.copy(out / "results.json", kept)


def all_blocks(study):
    pairs = ml.make_pairs(study.facts, n=study.sample(100))
    controls = ["unknown_donor", "matched_unknown_donor", "random_direction"]
    sweep = ml.patch_sweep(study.model, pairs, layers="all", alphas=[0, 1], controls=controls)
    print(sweep)
    return sweep.tests


def second_prompt(study):
    questions = ml.load_questions(FACTS, limit=study.questions(400))
    caches = {
        "default": study.facts[study.facts.frame.question.isin([question.text for question in questions])],
        "second": ml.capture(study.model, questions, prompt=SECOND_PROMPT, path=study.runs / "second-prompt"),
    }
    comparison = ml.compare(caches)
    print(comparison)
    return pd.merge(comparison.frame, comparison.summary[["name", "accuracy", "entropy_r"]])


if __name__ == "__main__":
    main()
