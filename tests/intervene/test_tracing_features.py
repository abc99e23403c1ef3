"""Features and directions in `trace` and `find_circuit`, against hooks on plain transformers."""

import tracemalloc
import warnings
from itertools import repeat

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import metalocus as ml
from tests.dictionaries import Bare, sae, with_features_set
from tests.intervene.test_circuits import PAIRS
from tests.oracle import Oracle, Sites, entropy
from tests.parity import ID_PAIRS, counterparts_of

pytestmark = pytest.mark.filterwarnings("ignore:The dictionary's reconstruction")

DICTIONARIES = {
    "top-k": lambda: sae("rescaled top-k", "blocks.0.hook_resid_post"),
    "layer_norm": lambda: sae("layer_norm", "blocks.1.hook_resid_pre", size=12),
    "neurons": lambda: Bare("blocks.1.mlp.hook_post", width=48, k=3),
}


def patch(sites, dictionary, source, units, counterparts):
    """The oracle's hook that gives these features the source's activations."""
    features = ml.Features(dictionary)
    given = dictionary.encode(sites.read(source, features.component, features.layer))

    def write(x):
        for token, counterpart in counterparts.items():
            x[token] = with_features_set(dictionary, x[token, None], {u: given[counterpart, u] for u in units})[0]

    return features.component, features.layer, write


@pytest.mark.parametrize(
    ("family", "kind", "positions"),
    [
        ("qwen2", "top-k", "each"),
        ("qwen2", "layer_norm", "all"),
        ("qwen2", "neurons", "differing"),
        ("gpt_neo", "top-k", [0, -2]),
    ],
)
def test_a_trace_equals_hooks_and_leaves_out_only_silent_features(family, kind, positions, folder):
    model, sites, dictionary = ml.load_model(folder(family)), Sites(Oracle(folder(family))), DICTIONARIES[kind]()
    features = ml.Features(dictionary)
    traced = ml.trace(model, ID_PAIRS, features, positions=positions)
    frame = traced.frame
    largest = frame.loc[(frame.value - frame.target).abs().nlargest(4).index]
    for row in pd.concat([largest, frame.sample(4, random_state=0)]).itertuples():
        (source, target), counterparts = ID_PAIRS[row.pair], counterparts_of(row, positions)
        patched = sites.run(target, patch(sites, dictionary, source, [row.unit], counterparts))
        assert row.value == pytest.approx(entropy(patched[-1]), abs=1e-4)

        if positions == "each":
            fires = [
                dictionary.encode(sites.read(x, features.component, features.layer)) != 0 for x in (source, target)
            ]
            either = fires[0][counterparts[row.position]] | fires[1][row.position]
            listed = frame[(frame.pair == row.pair) & (frame.position == row.position)]
            assert listed.unit.tolist() == either.nonzero()[:, 0].tolist()
    assert traced.top(1)[0].component == features
    assert traced.plot().data


def test_a_cell_counts_the_pairs_in_which_its_feature_is_silent(model):
    traced = ml.trace(model, PAIRS, ml.Features(Bare(k=2)), positions="subject", metric="kl")
    frame, cells = traced.frame, traced.cells.set_index("unit")
    assert frame.groupby("unit").size().min() < len(PAIRS) == cells.pairs.min()
    means = (frame.value - frame.target).groupby(frame.unit).sum() / len(PAIRS)
    np.testing.assert_allclose(cells.value - cells.target, means[cells.index], atol=1e-6)


def test_directions_along_the_neurons_trace_as_the_neurons_do(model):
    features = ml.Features(-3 * torch.eye(48), "neuron", 1)
    for method in ("patch", "attribution"):
        options = {"positions": "each", "method": method, "layers": 1, "metric": "kl"}
        ours, neurons = (ml.trace(model, ID_PAIRS, each, **options) for each in (features, "neuron"))
        pd.testing.assert_frame_equal(ours.frame, neurons.frame, atol=1e-4)
        pd.testing.assert_frame_equal(
            ours.cells.drop(columns="p_adjusted"), neurons.cells.drop(columns="p_adjusted"), atol=1e-3
        )


@pytest.mark.parametrize("kind", ["top-k", "layer_norm"])
def test_attribution_equals_the_exact_trace_where_patches_are_small_and_checks_its_largest(kind, model):
    dictionary = sae(kind, "blocks.0.hook_resid_post", size=16)
    dictionary.W_dec.data *= 0.01
    features = ml.Features(dictionary)
    exact, estimated = (
        ml.trace(model, ID_PAIRS, features, positions="each", method=m) for m in ("patch", "attribution")
    )
    changes = [(traced.frame.value - traced.frame.target).to_numpy() for traced in (exact, estimated)]
    assert np.linalg.norm(changes[0] - changes[1]) < 0.1 * np.linalg.norm(changes[0])
    for table in ("frame", "cells"):
        ours, theirs = getattr(estimated, table), getattr(exact, table)
        np.testing.assert_allclose(ours.exact.dropna(), theirs.value[ours.exact.notna()], atol=1e-5)
    assert estimated.cells.exact.count() == 20


def test_a_dictionary_of_centred_weights_traces_a_plain_model_as_it_does_a_centred_one(folder):
    plain, centred = ml.load_model(folder("gpt2")), ml.load_model(folder("gpt2"))
    centred.enable_compatibility_mode(disable_warnings=True)
    told = ml.Features(sae(model_from_pretrained_kwargs={"center_writing_weights": True}))
    expected = ml.trace(centred, ID_PAIRS, ml.Features(sae())).frame
    pd.testing.assert_frame_equal(ml.trace(plain, ID_PAIRS, told).frame, expected, atol=1e-4)
    assert not ml.trace(plain, ID_PAIRS, ml.Features(sae())).frame.unit.equals(expected.unit)


def test_an_autoencoder_that_saelens_trains_fits_its_own_site_and_no_other(model):
    sae_lens = pytest.importorskip("sae_lens")
    site = ml.Site("resid_post", 0, position="all")
    tokens = ml.activations(model, [side for pair in PAIRS for side in pair], site)[site]
    config = sae_lens.TopKTrainingSAEConfig(d_in=32, d_sae=64, k=6)
    config.metadata.hook_name = "blocks.0.hook_resid_post"
    steps = sae_lens.config.SAETrainerConfig(150 * len(tokens), len(tokens), lr=0.02, lr_end=0)
    torch.manual_seed(0)
    trained = sae_lens.SAETrainer(steps, sae_lens.TopKTrainingSAE(config), repeat(tokens)).fit()

    with warnings.catch_warnings():
        warnings.simplefilter("error", ml.MetalocusWarning)
        circuit = ml.find_circuit(
            model, PAIRS, ml.Features(trained), target=1, positions="all", metric="kl", n_random=0
        )
    assert circuit.curve.choosing.max() > 0.5  # its features carry most of the gap

    trained.cfg.metadata.hook_name = "blocks.2.hook_resid_post"
    misplaced, asked = ml.Features(trained), ["Who is it?", "What is it?"]
    for use in (
        lambda: ml.trace(model, PAIRS[:2], misplaced),
        lambda: ml.ablate(model, asked, misplaced[0], n_random=0, max_new_tokens=1),
        lambda: ml.generate(model, asked, edit={misplaced[0]: torch.relu}, max_new_tokens=1),
        lambda: ml.activations(model, asked, misplaced[0]),
    ):
        with pytest.warns(ml.MetalocusWarning, match="reconstruction of block 2's resid_post is poor"):
            use()


class Largest(TorchDispatchMode):
    """The most numbers that any one tensor has held."""

    numbers = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.numbers = max(self.numbers, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("method", ["patch", "attribution"])
def test_100_000_features_never_take_pairs_by_tokens_by_features(method, model):
    dictionary, n_tokens = Bare("blocks.2.hook_resid_pre", size=100_000, k=2), 10
    dictionary.W_dec = dictionary.writer
    features, rng = ml.Features(dictionary), np.random.default_rng(0)
    pairs = [tuple(torch.from_numpy(rng.integers(5, 120, n_tokens)) for _ in range(2)) for _ in range(12)]
    ml.trace(model, pairs[:1], features, method=method)  # so that imports are not counted
    tracemalloc.start()
    with Largest() as tensors:
        traced = ml.trace(model, pairs, features, positions="each", method=method, check=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    everything = len(pairs) * n_tokens * len(features)
    assert tensors.numbers < everything / 2
    assert peak < everything  # bytes: a quarter of what float32 would take
    assert len(traced.frame) <= len(pairs) * n_tokens * 4


def towards_the_source(sites, pairs):
    """A metric in which each source stands above its target."""
    logits = [[sites.run(side)[-1] for side in pair] for pair in pairs]
    signs = torch.stack([(source - target) - (source - target).mean() for source, target in logits]).float()
    return logits, signs


def test_a_circuit_of_two_dictionaries_and_a_head_equals_hooks(model, oracle):
    sites, seen = Sites(oracle), []
    logits, signs = towards_the_source(sites, PAIRS)

    def metric(values, pair):
        seen.append(set(pair.tolist()))
        return (values * signs[pair]).mean(-1)

    dictionaries = [sae("constant_norm", "blocks.0.hook_resid_post"), sae("top-k", "blocks.1.hook_resid_post")]
    made = list(map(ml.Features, dictionaries))
    circuit = ml.find_circuit(model, PAIRS, [*made, "head"], target=1, positions="all", metric=metric, n_random=2)
    assert {site.component for site in circuit.sites} == {*made, "head"}
    assert circuit.frame.component.tolist() == [str(site.component) for site in circuit.sites]

    totals, everywhere = np.zeros(4), dict(enumerate(range(4)))
    for number in set().union(*seen[-2:]):
        runs = [*logits[number]]
        for given, into in (PAIRS[number], PAIRS[number][::-1]):
            patches = [
                sites.patch(given, "head", s.layer, s.unit, everywhere) for s in circuit.sites if s.component == "head"
            ]
            for dictionary, features in zip(dictionaries, made, strict=True):
                units = [site.unit for site in circuit.sites if site.component == features]
                patches.append(patch(sites, dictionary, given, units, everywhere))
            runs.append(sites.run(into, *patches)[-1])
        totals += [(run * signs[number]).mean().item() for run in runs]
    source, target, patched_in, patched_out = totals
    assert circuit.recovered == pytest.approx((patched_in - target) / (source - target), abs=1e-3)
    assert circuit.necessity.value == pytest.approx((source - patched_out) / (source - target), abs=1e-3)
    assert len(ml.ablate(model, ["Who is it?", "What is it?"], circuit, n_random=0).frame) == 2


def test_a_planted_direction_is_the_circuit_and_beats_random_ones(model, oracle):
    """Every pair differs in one token, in the same way, so that one direction carries it all."""
    sites = Sites(oracle)
    pairs = [(torch.tensor([5, 20 + n, 40]), torch.tensor([5, 20 + n, 44])) for n in range(16)]
    _, signs = towards_the_source(sites, pairs)
    planted = sites.read(pairs[0][0], "resid_pre", 0)[-1] - sites.read(pairs[0][1], "resid_pre", 0)[-1]
    features = ml.Features(torch.cat([torch.eye(32)[:4], planted[None]]), "resid_pre", 0)
    circuit = ml.find_circuit(model, pairs, features, metric=lambda logits, pair: (logits * signs[pair]).mean(-1))
    assert circuit.sites == [features[4]]
    assert circuit.recovered == pytest.approx(1, abs=1e-3)
    assert len(circuit.random_sets) == 19
    assert "more so than random sets" in circuit.finding
    assert "It has 1 site (L0 direction 4)," in circuit.finding
    assert "random directions" in circuit.caveats[-1]


def test_slanted_directions_of_two_dictionaries_are_patched_together(model, oracle):
    """Neither is the pairs' one difference, but their span holds it."""
    sites = Sites(oracle)
    pairs = [(torch.tensor([5, 20 + n, 40]), torch.tensor([5, 20 + n, 44])) for n in range(12)]
    _, signs = towards_the_source(sites, pairs)
    planted = sites.read(pairs[0][0], "resid_pre", 0)[-1] - sites.read(pairs[0][1], "resid_pre", 0)[-1]
    both = [ml.Features(planted + side * 0.6 * planted.flip(0), "resid_pre", 0) for side in (1, -1)]
    options = {"target": 0.999, "n_random": 0, "metric": lambda logits, pair: (logits * signs[pair]).mean(-1)}
    circuit = ml.find_circuit(model, pairs, both, **options)
    assert set(circuit.sites) == {features[0] for features in both}
    assert set(circuit.frame.component) == {f"directions ({features.tag})" for features in both}
    assert all(f"L0 direction 0 ({features.tag})" in circuit.finding for features in both)
    assert (circuit.recovered, circuit.necessity.value) == pytest.approx((1, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("features", "options", "words"),
    [
        (lambda: Bare(width=16), {}, "width of 16.*width of 32"),
        (lambda: Bare("blocks.9.hook_resid_post"), {}, "block 9"),
        (Bare, {"layers": [0, 2]}, "belong to block 1"),
        (Bare, {"method": "direct"}, "'patch' or 'attribution'"),
    ],
)
@pytest.mark.parametrize("function", [ml.trace, ml.find_circuit])
def test_what_cannot_be_traced_is_refused_before_any_work(function, features, options, words, model, monkeypatch):
    monkeypatch.setattr("metalocus.capturing.session.Session.run", None)
    with pytest.raises(ml.MetalocusError, match=words):
        function(model, PAIRS, ml.Features(features()), **options)


def test_a_dictionary_that_never_fires_is_said_to(model):
    dictionary = Bare()
    dictionary.reader[:] = 0
    with pytest.raises(ml.MetalocusError, match="None of the dictionary's features fires"):
        ml.trace(model, PAIRS, ml.Features(dictionary))
