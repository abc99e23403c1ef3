import numpy as np
import pytest
import torch

import metalocus as ml
from tests import ioi
from tests.oracle import Sites

PAIRS = [(torch.tensor([5, 20 + n, 40, 44]), torch.tensor([5, 60 + n, 40, 44])) for n in range(12)]


def test_a_circuit_is_the_smallest_prefix_and_its_held_out_scores_equal_hooks(model, oracle):
    seen = []

    def metric(logits, pair):
        seen.append(set(pair.tolist()))
        return (logits * signs[pair]).mean(-1)

    sites = Sites(oracle)
    logits = [[sites.run(side)[-1] for side in pair] for pair in PAIRS]
    signs = torch.stack([(source - target) - (source - target).mean() for source, target in logits]).float()
    circuit = ml.find_circuit(model, PAIRS, ["head", "mlp_out"], target=0.6, positions="all", metric=metric, n_random=3)
    curve = circuit.curve.set_index("size").choosing
    assert curve[len(circuit.sites)] >= 0.6 > max(curve[curve.index < len(circuit.sites)], default=0)
    assert circuit.frame.alone.is_monotonic_decreasing

    held_out = set().union(*seen[-2:])
    assert len(held_out) == 6
    totals = np.zeros(4)
    for number in held_out:
        runs = [*logits[number]]
        for given, into in (PAIRS[number], PAIRS[number][::-1]):
            patches = [
                sites.patch(given, s.component, s.layer, s.unit, dict(enumerate(range(4)))) for s in circuit.sites
            ]
            runs.append(sites.run(into, *patches)[-1])
        totals += [(run * signs[number]).mean().item() for run in runs]
    source, target, patched_in, patched_out = totals
    assert circuit.recovered == pytest.approx((patched_in - target) / (source - target), abs=1e-3)
    assert circuit.necessity.value == pytest.approx((source - patched_out) / (source - target), abs=1e-3)
    assert "only 2 other such sets of sites, so no p can be below 0.33" in circuit.finding
    assert circuit.finding.startswith("A circuit was chosen, but")


def test_neurons_make_a_circuit_that_ablate_takes(model):
    circuit = ml.find_circuit(model, PAIRS, "neuron", target=0.5, positions="each", metric="kl", n_random=1)
    assert {site.component for site in circuit.sites} == {"neuron"}
    assert len(ml.ablate(model, ["Who is it?", "What is it?"], circuit, n_random=0).frame) == 2


def test_shuffled_pairs_of_one_group_give_no_circuit(model):
    found = []
    for seed in range(20):
        sides = torch.randint(4, 300, (12, 2, 4), generator=torch.Generator().manual_seed(seed))
        found.append(ml.find_circuit(model, sides, "head", seed=seed, n_random=0))
    assert sum(bool(circuit.sites) for circuit in found) <= 1
    assert "No circuit was found" in found[0].finding
    assert found[0].plot().layout.annotations[-1].text == "no circuit was found"


def test_too_few_pairs_are_refused(model):
    for pairs in (PAIRS[:3], PAIRS[:2] * 10):
        with pytest.raises(ml.MetalocusError, match="too few pairs to hold any out"):
            ml.find_circuit(model, pairs, "head")


def test_gpt2s_ioi_circuit_is_the_published_one():
    model = ml.load_model("openai-community/gpt2")
    pairs, answers = ioi.pairs(model, 12)
    circuit = ml.find_circuit(model, pairs, "head", metric="logit_diff", answers=answers)
    assert {(site.layer, site.unit) for site in circuit.sites} <= ioi.CIRCUIT
    assert len(circuit.sites) <= 12
    assert circuit.recovered >= 0.75
    assert circuit.random < 0.1
    assert circuit.finding.startswith("Patching this circuit makes")
    assert "recovers more than 19 random sets" in circuit.finding
    assert ml.show_attention(model, pairs[0], circuit).heads == [(site.layer, site.unit) for site in circuit.sites]
