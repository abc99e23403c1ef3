"""How well attribution follows exact patching, beside the plain gradient, and what every neuron costs.

python -m benchmarks.attribution
"""

import argparse
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import metalocus as ml
from benchmarks.measure import measured
from metalocus.intervene import attribution
from tests import ioi

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"
N_PAIRS, REPEATS = 8, 3


def plain_gradient(grid, _metric, batch):
    found = attribution.integrated(batch, grid, batch.pairs, batch.metric, steps=(0.0,))
    return batch.measured({pair.number: own[0] for pair, own in zip(batch.pairs, found, strict=True)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["agreement", "cost"])
    parser.add_argument("--model", default=SMOL, help="the second model, which is traced on its own pairs of questions")
    parser.add_argument("--questions", default="facts")
    args = parser.parse_args()
    for name in (GPT2, args.model):
        model = ml.load_model(name)
        if name == GPT2:
            pairs, answers = ioi.pairs(model, N_PAIRS)
        else:
            cache = ml.capture(model, ml.load_questions(args.questions, limit=100))
            pairs, answers = ml.make_pairs(cache, n=N_PAIRS), None
        if args.only != "cost":
            agreement(name, model, pairs, answers)
        if args.only != "agreement":
            cost(name, model, pairs, answers)


def agreement(name, model, pairs, answers):
    """Pearson's r over the cells' mean changes."""

    def changes(component, positions, metric, method):
        options = {"positions": positions, "metric": metric, "method": method, "answers": answers, "check": 0}
        return ml.trace(model, pairs, component, **options).cells.eval("value - target").to_numpy()

    for metric in ("logit_diff", "entropy"):
        for component, positions in (("head", "all" if name == GPT2 else "last"), ("mlp_out", "each")):
            exact, ours = (changes(component, positions, metric, method) for method in ("patch", "attribution"))
            with patch.object(attribution, "_estimate", plain_gradient):
                plain = changes(component, positions, metric, "attribution")
            r_ours, r_plain = np.corrcoef([exact, ours, plain])[0, 1:]
            print(
                f"{name}, {metric}, {component} at {positions}: r = {r_ours:.2f}; plain gradient {r_plain:.2f}",
                flush=True,
            )


def cost(name, model, pairs, answers):
    """Beside transformers' forward pass over both sides of every pair, in one padded batch."""
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(model.cfg.device).eval()
    sides = [side if name == GPT2 else ml.to_tokens(model, side)[0] for pair in pairs for side in pair]
    tokens = torch.nn.utils.rnn.pad_sequence(sides, batch_first=True).to(model.cfg.device)

    @torch.no_grad()
    def forward():
        plain(tokens)

    def trace(metric):
        ml.trace(model, pairs, "neuron", method="attribution", metric=metric, answers=answers, check=0)

    def least(call, *args):
        return min(measured(call, *args).seconds for _ in range(REPEATS))

    usual = least(forward)
    for metric in ("logit_diff", "entropy"):
        seconds = least(trace, metric)
        print(f"{name}, {metric}: every neuron in {seconds:.2f} s, {seconds / usual:.1f} forward passes", flush=True)


if __name__ == "__main__":
    main()
