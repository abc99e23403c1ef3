"""Time and peak memory at ten times the usual size, and on synthetic caches shaped like Qwen2.5-7B's.

python -m benchmarks.scale --questions triviaqa-dev.tsv
"""

import argparse
import tempfile
from dataclasses import replace

import numpy as np
import torch

import metalocus as ml
from benchmarks.measure import measured, peak_megabytes
from metalocus.cache.labels import labels_from
from metalocus.cache.store import Store
from tests import synthetic

PROBED = 20
ANALYSED, CAPTURED, PATCHED = (10_000, 50_000), (128, 1280, 3840), (40, 400, 4000)  # questions, questions and pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="triviaqa")
    parser.add_argument("--only", choices=["analyses", "model"])
    args = parser.parse_args()
    print("| Work | Time | Peak memory, above the start | Whole process |\n|---|---|---|---|")
    if args.only != "model":
        for n in ANALYSED:
            with tempfile.TemporaryDirectory() as folder:
                write_synthetic(folder, n)
                row(f"open {n:,} questions; entropy, locality and variance", analyse, folder)
                if n == ANALYSED[-1]:
                    row("the same cache; a probe of one block", ml.probe_sweep, ml.Cache.open(folder), layers=[PROBED])
    if args.only != "analyses":
        model = ml.load_model(args.model)
        ml.patch_sweep(model, [("Who?", "Why?")])  # imports and first-call set-up
        for n in CAPTURED:
            with tempfile.TemporaryDirectory() as folder:
                row(
                    f"capture {n:,} questions to disk",
                    ml.capture,
                    model,
                    ml.load_questions(args.questions, limit=n),
                    path=folder,
                )
        facts = [question.text for question in ml.load_questions("facts", limit=800)]
        last_third = list(range(2 * model.cfg.n_layers // 3, model.cfg.n_layers))
        for n, layers in [*((n, last_third[:1]) for n in PATCHED), (PATCHED[1], last_third)]:
            pairs = [(facts[i % 400], facts[400 + (i + i // 400) % 400]) for i in range(n)]  # no pair repeats
            row(f"patch {n} pairs at {len(layers)} block(s)", ml.patch_sweep, model, pairs, layers=layers, controls=())


def row(work, call, *args, **kwargs):
    run = measured(call, *args, **kwargs)
    print(f"| {work} | {run.seconds:.1f} s | {run.megabytes:,.0f} MB | {peak_megabytes():,.0f} MB |", flush=True)


def analyse(folder):
    cache = ml.Cache.open(folder)
    return [analysis(cache) for analysis in (ml.entropy_test, ml.head_locality, ml.variance_sweep)]


def write_synthetic(folder, n):
    """28 blocks of 28 heads. Only one block's residuals have the full width of 3,584: all would fill 21 GB."""
    narrow, rng, store = synthetic.manifest(28, 28, 8), np.random.default_rng(0), Store(folder)
    questions = [ml.Question(f"Question {i}", [f"gold{i}"], f"category {i % 9}") for i in range(n)]
    known = synthetic.labels(n)
    made = replace(narrow, d_model=3584)
    with store.claimed():
        store.begin(made)
        for start in range(0, n, 100):
            texts = [question.text for question in questions[start : start + 100]]
            shard = synthetic.shard(narrow, texts, known[start : start + 100], rng, lengths=rng.integers(95, 125, 100))
            for position in ("prompt", "answer"):
                shard.tensors[f"{position}/blocks.{PROBED}.hook_resid_post"] = torch.randn(100, 3584).bfloat16()
            store.add(shard, made)
        store.write_questions(questions, labels_from(n, known=known, exact_match=known, graded=[True] * n), made)


if __name__ == "__main__":
    main()
