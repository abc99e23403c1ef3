"""Find where a model's doubt travels and what carries it, for docs/results.md, and keep the results in data/results/.

    python experiments/mechanism.py

A step whose file exists is skipped, so the command resumes. Delete a file to make it again.
Every choice below was fixed before any held-out result was seen.
"""

from dataclasses import asdict

import numpy as np
import pandas as pd
import torch
from study import RANDOM_DRAWS, parser_for, studies

import metalocus as ml
from metalocus.analysis.groups import Groups
from metalocus.intervene.controls import rank_p
from metalocus.stats import percentile_interval, resamples, weighted_r

FOLDER = "mechanism"
SCALES = {"135M": 2, "360M": 1.5, "1.7B": 1}  # a smaller model gets more pairs and questions
PAIRS, EDITED, STEERED, NEURON_TESTED = 40, 32, 120, 200
# Every other category, in the file's order, chooses sites and directions. The rest test them.
CHOOSING = ("capital", "element symbol", "city's country", "airport code", "internet domain")
STRENGTH = -2  # times the Known mean minus the Unknown mean: towards doubt
NEURONS, ANSWER_TOKENS = 6, 4


def count(study, usual):
    return study.sample(round(usual * SCALES.get(study.label, 1)))


def half(study, *, choosing):
    return study.facts[study.facts.frame.category.isin(CHOOSING) == choosing]


def held_out(study, usual):
    """As many Known as Unknown questions, of categories that chose nothing."""
    testing = half(study, choosing=False)
    return testing.balanced(min(count(study, usual) // 2, *testing.frame.known.value_counts()))


def last_token_direction(study):
    """The mean of the choosing categories' own directions, so that it does not tell topics apart."""
    block, frame = 2 * study.n_blocks // 3, study.facts.frame
    mixed = [name for name in CHOOSING if frame.known[frame.category == name].nunique() == 2]
    return block, torch.stack([study.facts[frame.category == name].direction(block) for name in mixed]).mean(0)


def journey(study, metric, usual):
    """The first block after which the last token holds more of the effect than the subject's tokens do."""
    pairs = ml.make_pairs(study.facts, n=count(study, usual))
    traced = ml.trace(study.model, pairs, "resid_post", positions=["differing", "last"], metric=metric)
    subject, last = (traced.data.changes(position) * np.sign(traced.gap.value) for position in ("differing", "last"))

    def crossings(weights):
        ahead = weights @ last > weights @ subject
        return np.where(ahead.all(axis=1), 0, ahead.shape[1] - np.argmin(ahead[:, ::-1], axis=1))  # and stays ahead

    draws = np.concatenate([crossings(weights) for weights in resamples(len(last))])
    return {
        "finding": traced.finding,
        "pairs": len(last),
        "gap": asdict(traced.gap),
        "crossing": [crossings(np.ones((1, len(last))))[0], *percentile_interval(draws.astype(float))],
        "cells": traced.cells[["layer", "position", "recovered", "low", "high", "significant"]].to_dict("list"),
    }


def entropy_journey(study):
    return journey(study, "entropy", PAIRS)


def answer_journey(study):
    return journey(study, "logit_diff", PAIRS // 2)


def heads(study):
    pairs = ml.make_pairs(half(study, choosing=True), n=count(study, PAIRS))
    circuit = ml.find_circuit(study.model, pairs, "head", target=0.8, method="attribution")
    return {
        "finding": circuit.finding,
        "pairs": len(pairs),
        "sites": [[site.layer, site.unit] for site in circuit.sites],
        "sufficiency": asdict(circuit.sufficiency),
        "necessity": asdict(circuit.necessity),
        "random": circuit.random,
    }


def edited(study, **edits):
    options = {"max_new_tokens": ANSWER_TOKENS, "n_random": RANDOM_DRAWS}
    result = ml.generate(study.model, held_out(study, EDITED), **edits, **options)
    effects = result.effects.to_dict("list")
    return {"finding": result.finding, "questions": len(result.frame), "p": result.p_random, "effects": effects}


def steer_last(study):
    block, direction = last_token_direction(study)
    return edited(study, steer={ml.Site("resid_post", block): STRENGTH * direction})


def ablate_heads(study):
    sites = [ml.Site("head", *site) for site in study.result(heads, FOLDER)["sites"]]
    return edited(study, ablate=sites) if sites else {"finding": "There is no circuit to ablate."}


def neurons(study):
    """The frozen-norm test, and the variance effect at the two sites that the last block's neurons can reach."""
    found = ml.confidence_neurons(study.model, study.facts.balanced(study.sample(NEURON_TESTED) // 2), k=NEURONS)
    groups = Groups.of(study.facts)
    activations, resid = groups.cache.resid(study.last_neurons), groups.cache.resid(study.n_blocks - 1)
    units = [site.unit for site in found.top(NEURONS)]
    with torch.no_grad():
        to_mean = activations[:, units].mean(0) - activations[:, units]
        ablated = resid + to_mean @ study.model.blocks[-1].mlp.W_out[units]
        normed = [study.model.ln_final(own[None])[0] for own in (resid, ablated)]
    variance = {}
    for site, both in {"last block": (resid, ablated), "final norm": normed}.items():

        def effects(weights, both=both):
            before, after = (weighted_r(own.var(-1).numpy(), groups.known, weights, groups.strata) for own in both)
            return np.stack([before, after, after - before])

        draws = np.hstack([effects(weights) for weights in resamples(len(resid))])
        values = effects(np.ones((1, len(resid))))[:, 0]
        variance[site] = [[value, *percentile_interval(own)] for value, own in zip(values, draws, strict=True)]
    return {"finding": found.finding, "units": units, "tests": found.tests.to_dict("list"), "variance": variance}


def doubt(study):
    """How much more steering raises entropy on wrong answers than on right ones of one category and entropy."""
    (block, direction), asked = last_token_direction(study), held_out(study, STEERED)
    sweep = ml.steer_sweep(study.model, asked, direction, block, [STRENGTH], n_random=RANDOM_DRAWS)
    changes, frame = sweep.frame.pivot(index="row", columns="draw", values="change").to_numpy(), asked.frame
    wrong = ~frame.known.to_numpy(dtype=bool)
    design = np.column_stack([wrong, frame.entropy, pd.get_dummies(frame.category)]).astype(float)

    def excess(weights):
        root = np.sqrt(weights)[:, None]
        return np.linalg.lstsq(design * root, changes * root, rcond=None)[0][0]

    draws = np.array([excess(own)[0] for weights in resamples(len(frame)) for own in weights])
    own, *others = excess(np.ones(len(frame)))
    return {
        "questions": len(frame),
        "right": changes[~wrong, 0].mean(),
        "wrong": changes[wrong, 0].mean(),
        "excess": [own, *percentile_interval(draws)],
        "p": rank_p(abs(own), np.abs(others)),
    }


def main():
    for study in studies(parser_for(__doc__, list(SCALES)).parse_args()):
        for step in (entropy_journey, answer_journey, heads, ablate_heads, steer_last, doubt, neurons):
            study.result(step, FOLDER)


if __name__ == "__main__":
    main()
