"""Assertions that metalocus equals the oracle."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import metalocus as ml
from tests.oracle import HEAD_INPUTS, Sites, entropy, locality

QUESTIONS = [
    "Who?",
    "What is the capital of France?",
    "What is the capital of Peru?",
    "What is the capital of Chad?",
    "Which river flows through the capital of Peru, and which river flows through that of Chad, if any?",
    "What is the capital of",
    "Who composed the opera?",
]


def assert_near(ours, theirs, tolerance):
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def assert_capture_is_exact(model, oracle, prompt, questions=QUESTIONS, new_tokens=6, **options):
    cache = ml.capture(model, questions, prompt=prompt, max_new_tokens=new_tokens, **options)
    chat = bool(oracle.tokenizer.chat_template)
    for row, (question, ours) in enumerate(zip(questions, cache.frame.itertuples(), strict=True)):
        tokens = ml.to_tokens(model, question, prompt)
        expected = oracle.run(tokens)
        answer, whole, logprobs = oracle.greedy(tokens, new_tokens, chat=chat)
        after = oracle.run(whole)
        assert ours.answer == answer
        assert ours.entropy == pytest.approx(expected.entropy, abs=1e-4)
        assert ours.varentropy == pytest.approx(expected.varentropy, abs=1e-4, rel=1e-4)
        if logprobs:
            assert ours.answer_logprob == pytest.approx(np.mean(logprobs), abs=1e-4)
        torch.testing.assert_close(cache.locality[row], locality(expected.patterns), atol=1e-4, rtol=0)
        assert_near(cache.resid("blocks.0.hook_resid_pre")[row], expected.hidden[0], 1e-4)
        assert_near(cache.resid("unembed.hook_in")[row], expected.hidden[-1], 1e-4)
        for layer in range(len(oracle.blocks)):
            assert_near(cache.resid(layer)[row], expected.resid[layer], 1e-4)
            assert_near(cache.resid(layer, position="answer")[row], after.resid[layer], 1e-4)
        assert_course_is_exact(cache, row, oracle, tokens.shape[1], whole)
    return cache


def assert_course_is_exact(cache, row, oracle, n_prompt, whole):
    """Each of an answer's tokens, as the last of a text of its own, since a longer one may be rotated otherwise."""
    ours = cache.tokens.query("row == @row")
    assert ours.token_id.tolist() == whole[0, n_prompt:].tolist()
    if row < 2 and len(ours):
        steps = [oracle.run(whole[:, :stop]) for stop in range(n_prompt, whole.shape[1] + 1)]
        near = torch.stack([step.patterns[..., -1, -4:].sum(-1) for step in steps[1:]])
        assert ours.entropy.tolist() == pytest.approx([step.entropy for step in steps[:-1]], abs=1e-4)
        assert ours.locality.tolist() == pytest.approx(near.mean((1, 2)).tolist(), abs=1e-4)
        pooled = torch.stack([step.resid[1] for step in steps[1:]]).mean(0)
        assert_near(cache.resid(1, position="answer_mean")[row], pooled, 1e-4)


def assert_patch_is_exact(model, oracle, prompt, layers="all", **options):
    pairs = [(QUESTIONS[1], QUESTIONS[2]), (QUESTIONS[4], QUESTIONS[0]), (QUESTIONS[6], QUESTIONS[4])]
    frame = ml.patch_sweep(model, pairs, layers=layers, alphas=[0, 0.4, 1], controls=(), prompt=prompt, **options).frame
    assert len(frame) == 3 * 3 * len(oracle.blocks if layers == "all" else layers)
    tokens = [[ml.to_tokens(model, question, prompt) for question in pair] for pair in pairs]
    donors = [oracle.run(known) for known, _ in tokens]
    for row in frame.itertuples():
        donor = donors[row.pair]
        expected = oracle.run(
            tokens[row.pair][1], row.layer, lambda own, r=row, d=donor: (1 - r.alpha) * own + r.alpha * d.resid[r.layer]
        )
        assert row.entropy == pytest.approx(expected.entropy, abs=1e-4)
        assert row.p_donor == pytest.approx(expected.logp[donor.logp.argmax()].exp().item(), abs=1e-4)


COMPONENTS = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "neuron")
# Token ids, each with its alignment written out: the source's token for each of the target's, and those that differ.
ALIGNED = [
    ([5, 9, 20, 31, 40, 44], [5, 9, 21, 31, 41, 44], {0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 5: 5}, [2, 4]),
    ([5, 9, 50, 51, 52, 40, 44], [5, 9, 60, 61, 40, 44], {0: 0, 1: 1, 2: 3, 3: 4, 4: 5, 5: 6}, [2, 3]),
    ([5, 70, 40, 44], [5, 80, 81, 82, 40, 44], {0: 0, 3: 1, 4: 2, 5: 3}, [3]),
]
ID_PAIRS = [(torch.tensor(source), torch.tensor(target)) for source, target, *_ in ALIGNED]


def counterparts_of(row, positions):
    _, _, aligned, differing = ALIGNED[row.pair]
    tokens = {"all": aligned, "differing": differing}[positions] if pd.isna(row.position) else [row.position]
    return {token: aligned[token] for token in tokens}


def assert_trace_is_exact(model, oracle, *, family=None, components=(*COMPONENTS, *HEAD_INPUTS), checked=4):
    """For each component and form of positions, the cells that move most and some random ones."""
    sites = Sites(oracle)
    for component, positions in product(components, ("last", "all", "each", "differing", [0, -2])):
        if component in HEAD_INPUTS and positions != "each":
            continue
        if (family, component) == ("mixtral", "neuron"):
            with pytest.raises(ml.MetalocusError, match="mixture of experts"):
                ml.trace(model, ID_PAIRS, component)
            continue
        layers = [1] if component == "neuron" else "all"
        frame = ml.trace(model, ID_PAIRS, component, layers=layers, positions=positions).frame
        largest = frame.loc[(frame.value - frame.target).abs().nlargest(2).index]
        for row in pd.concat([largest, frame.sample(checked - 2, random_state=0)]).itertuples():
            source, target = ID_PAIRS[row.pair]
            unit = None if pd.isna(row.unit) else row.unit
            patch = sites.patch(source, component, row.layer, unit, counterparts_of(row, positions))
            assert row.value == pytest.approx(entropy(sites.run(target, patch)[-1]), abs=1e-4), (component, row)
        assert (row.source, row.target) == pytest.approx(
            [entropy(sites.run(x)[-1]) for x in (source, target)], abs=1e-4
        )
