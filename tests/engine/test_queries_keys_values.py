"""Queries, keys and values as components. test_families.py traces them in every family."""

from itertools import product

import numpy as np
import pytest
import torch

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.engine.routes import Route, Router
from metalocus.intervene.controls import Coverage, random_sets
from tests.engine.test_edited_models import (
    CAPITALS,
    PROMPT,
    assert_capture_equals_hooks,
    assert_trace_equals_hooks,
    bend,
    route,  # noqa: F401
)
from tests.engine.test_families import IS_OLD
from tests.oracle import HEAD_INPUTS, Oracle, Sites, entropy
from tests.parity import ID_PAIRS, counterparts_of

MANY = {
    ml.Site("key", 0, 1, position="all"): bend,
    ml.Site("value", 0, position="subject"): bend,
    ml.Site("query", 1, 3, position="all"): bend,
    ml.Site("value", 1, 0): bend,
    ml.Site("key", 2, position=-3): bend,
    ml.Site("value", 2, 1, position="all"): bend,
    ml.Site("query", 2): bend,
}


def test_they_print_as_their_head_and_keep_the_fast_route(model):
    assert [str(ml.Site(name, 8, 6)) for name in HEAD_INPUTS] == ["L8H6.q", "L8H6.k", "L8H6.v"]
    assert Router(Backend(model)).explain([f"blocks.1.attn.hook_{letter}" for letter in "qkv"]) == (Route.TREE, None)


@pytest.mark.usefixtures("route")
def test_every_cell_of_the_last_block_equals_hooks(model, oracle):
    """There an earlier token's key and value still reach the last token, and its query does not."""
    sites = Sites(oracle)
    for component in HEAD_INPUTS:
        frame = ml.trace(model, ID_PAIRS, component, layers=[2], positions=["subject", "all"]).frame
        assert frame.unit.nunique() == (4 if component == "query" else 2)
        for row in frame.itertuples():
            source, target = ID_PAIRS[row.pair]
            patch = sites.patch(source, component, 2, row.unit, counterparts_of(row, "all"))
            assert row.value == pytest.approx(entropy(sites.run(target, patch)[-1]), abs=1e-4), (component, row)
        earlier = frame.dropna(subset="position")
        assert ((earlier.value - earlier.target).abs().max() > 1e-3) == (component != "query")


@pytest.mark.usefixtures("route")
def test_functions_hold_through_the_shared_prefix_and_the_answer(model, oracle):
    assert_capture_equals_hooks(model, oracle, MANY, None)
    assert_trace_equals_hooks(model, oracle, MANY, "key", "each")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi3", "qwen3", "olmo2", "gemma3", "bloom"])
def test_they_come_before_norms_and_rotation_and_out_of_fused_projections(family, folder):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    assert_capture_equals_hooks(model, oracle, MANY)
    wanted = [ml.Site(name, layer, 1, "all") for name, layer in product(HEAD_INPUTS, (0, 2))]
    found, sites = ml.activations(model, CAPITALS, wanted, prompt=PROMPT), Sites(oracle)
    for site in wanted:
        whole = torch.cat([sites.read(ml.to_tokens(model, q, PROMPT)[0], site.component, site.layer) for q in CAPITALS])
        expected = whole[:, sites.columns(site.component, 1, whole.shape[1])]
        torch.testing.assert_close(found[site], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("component", HEAD_INPUTS)
def test_mean_ablation_equals_hooks(component, model, oracle):
    sites, prompts = Sites(oracle), [ml.to_tokens(model, question)[0] for question in CAPITALS]
    whole = torch.cat([sites.read(tokens, component, 1) for tokens in prompts])
    columns = sites.columns(component, 1, whole.shape[1])

    def ablated(activation):
        activation[:, columns] = whole.mean(0)[columns]

    result = ml.ablate(model, CAPITALS, [ml.Site(component, 1, 1, "all")], max_new_tokens=2, n_random=2)
    expected = [entropy(sites.run(tokens, (component, 1, ablated))[-1]) for tokens in prompts]
    assert result.frame.entropy.tolist() == pytest.approx(expected, abs=1e-4)
    assert not np.allclose(expected, result.frame.baseline_entropy, atol=1e-3)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("component", HEAD_INPUTS)
def test_attribution_is_exact_for_a_small_difference(component, folder):
    model, nearly_alike = ml.load_model(folder("qwen2")), [ID_PAIRS[0]]
    with torch.no_grad():
        table = model.original_model.get_input_embeddings().weight
        table[[21, 41]] = table[[20, 40]] + 0.02 * table[[21, 41]]
    options = {"positions": "each", "metric": "logit_diff", "answers": [([7], [8])]}
    exact, estimate = (
        ml.trace(model, nearly_alike, component, method=method, check=0, **options).frame.eval("value - target")
        for method in ("patch", "attribution")
    )
    assert exact.abs().max() > 1e-3
    assert estimate.tolist() == pytest.approx(exact.tolist(), abs=0.05 * exact.abs().max())


@pytest.mark.parametrize(
    ("component", "differing", "others"),
    [
        ("query", True, [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3)]),
        ("key", True, [(0, 0), (0, 1), (1, 1), (2, 0), (2, 1)]),
        ("value", False, [(1, 1), (2, 0), (2, 1)]),
    ],
)
def test_controls_are_those_that_can_have_an_effect(component, differing, others, model):
    coverage = {-3: Coverage(last=False, differing=differing, everything=False)}
    drawn = random_sets(Backend(model), [ml.Site(component, 1, 0, -3)], 19, np.random.default_rng(0), coverage)
    assert sorted((site.layer, site.unit) for (site,) in drawn) == others


def test_a_shared_key_opens_the_heads_that_share_it(model):
    keys = ml.trace(model, ID_PAIRS, "key", positions="all")
    heatmap, (best,) = keys.plot().data[0], keys.top(1)
    assert list(heatmap.customdata[1]) == ["1.0", "1.2"]
    assert heatmap.hovertext[1][1].startswith("L1H1.k")
    assert keys.picker.first == f"{best.layer}.{2 * best.unit}"
    assert ml.show_attention(model, CAPITALS[0], heads=[ml.Site("key", 1, 1)]).heads == [(1, 2), (1, 3)]
    assert ml.show_attention(model, CAPITALS[0], heads=[ml.Site("query", 1, 1)]).heads == [(1, 1)]
    assert not any("attends to itself" in caveat for caveat in keys.caveats)
    assert any("attends to itself" in caveat for caveat in ml.trace(model, ID_PAIRS, "key").caveats)


def test_bad_requests_get_a_clear_error(model, folder):
    with pytest.raises(ml.MetalocusError, match=r"no L1H2\.k .* every 2 heads share one key.* is L1H1\.k"):
        ml.ablate(model, CAPITALS, [ml.Site("key", 1, 2)])
    with pytest.raises(ml.MetalocusError, match="no direct path"):
        ml.trace(model, ID_PAIRS, "query", method="direct")
    with pytest.raises(ml.MetalocusError, match=r"Block 0 .* no attention"):
        ml.trace(ml.load_model(folder("lfm2")), ID_PAIRS, "value")


@pytest.mark.skipif(IS_OLD, reason="TransformerLens 3 cannot run this family")
def test_a_gated_query_is_refused_and_its_keys_are_exact(folder):
    model, oracle = ml.load_model(folder("qwen3.5")), Oracle(folder("qwen3.5"))
    with pytest.raises(ml.MetalocusError, match="also gives a gate"):
        ml.trace(model, ID_PAIRS, "query", layers=[1])
    assert_capture_equals_hooks(model, oracle, {ml.Site("key", 1, 1, "all"): bend})
