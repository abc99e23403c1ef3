"""`feature_sweep` on caches with features planted in them."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import metalocus as ml
from metalocus.features import features as features_module
from tests import synthetic, worlds

WIDTH, HOOK = 16, "blocks.2.hook_resid_post"
MADE = synthetic.manifest(n_layers=3, d_model=WIDTH)


class Axes:
    """An autoencoder in which feature i fires where number i is above 1, and feature 16 + i where it is below −1."""

    def __init__(self, hook=HOOK, width=WIDTH, gain=1.0):
        self.cfg, self.gain = SimpleNamespace(metadata=SimpleNamespace(hook_name=hook), d_in=width), gain

    def encode(self, x):
        both = torch.cat([x, -x], dim=-1)
        return both * (both > 1)

    def decode(self, activations):
        return self.gain * torch.sub(*activations.chunk(2, dim=-1))


AXES = ml.Features(Axes())
DIRECTIONS = ml.Features(torch.eye(WIDTH), "resid_post", 2)


def planted(known, shifts, categories=None, position="prompt", **options):
    """`shifts` gives, for some of the state's numbers, what is added to them for each question."""

    def edit(tensors):
        for number, shift in shifts.items():
            tensors[f"{position}/{HOOK}"][:, number] += shift

    names = None if categories is None else [f"kind {category}" for category in categories]
    return synthetic.cache(known, categories=names, made=MADE, edit=edit, **options)


KNOWN, CATEGORIES = synthetic.labels(360), np.arange(360) % 3


@pytest.mark.parametrize("features", [AXES, DIRECTIONS], ids=["autoencoder", "directions"])
def test_a_feature_of_every_category_beats_a_stronger_one_that_fails_in_one(features):
    shifts = {3: 1.5 * ~KNOWN, 5: 6.0 * KNOWN * (CATEGORIES > 0), 7: 4.0 * CATEGORIES}
    cache = planted(KNOWN, shifts, CATEGORIES)
    found = ml.feature_sweep(cache, features)
    best, frame = found.frame.iloc[0], found.frame.set_index("feature")
    assert (best.feature, best.group, best.passes) == (3, "unknown", True)
    assert found.top(1) == [features[3]]
    assert found.effect.low > 0
    assert found.finding.startswith(
        f"{features.noun.capitalize()} 3 of block 2, before the answer, is more active on un"
    )
    assert "not seen in every category" not in found.finding
    assert frame.separation[5] < frame.separation[3]
    assert not frame.passes[7]
    assert sorted(frame.index) == list(range(len(features)))


def test_the_rates_and_examples_equal_a_count_by_hand():
    cache = planted(KNOWN, {3: 1.5 * KNOWN}, CATEGORIES)
    found, activations = ml.feature_sweep(cache, AXES), Axes().encode(cache.resid(2)).numpy()
    frame, fires = found.frame.set_index("feature").sort_index(), activations > 0
    assert frame.fires_known.tolist() == pytest.approx(fires[KNOWN].mean(0))
    assert frame.fires_unknown.tolist() == pytest.approx(fires[~KNOWN].mean(0))

    def leads(rows):
        parts = [rows & (CATEGORIES == category) for category in range(3)]  # noqa: SIM300
        return np.array([fires[part & KNOWN].mean(0) - fires[part & ~KNOWN].mean(0) for part in parts])

    held_out = np.isin(np.arange(360), found.held_out.frame.original_row)
    assert held_out.sum() == 180
    assert frame.separation.tolist() == pytest.approx(np.maximum(leads(~held_out).min(0), -leads(~held_out).max(0)))
    assert frame.held_out_separation[3] == pytest.approx(leads(held_out)[:, 3].min(), abs=1e-5)
    assert frame.known_mean[3] == pytest.approx(activations[held_out & KNOWN, 3].mean())
    most = [f"Question {row}" for row in np.argsort(-activations[:, 3])[:10]]
    assert found.examples.query("feature == 3").question.tolist() == most
    assert most[0] in found.html()


def test_a_direction_is_found_far_from_zero_and_with_a_rare_group():
    known = synthetic.labels(360, share=0.15)
    cache = planted(known, {3: 50.0 + 20.0 * CATEGORIES + 2.5 * known}, CATEGORIES)
    best = ml.feature_sweep(cache, DIRECTIONS).frame.iloc[0]
    assert (best.feature, best.group, best.passes) == (3, "known", True)


def test_many_small_categories_are_judged_together():
    found = ml.feature_sweep(planted(KNOWN, {3: 1.5 * KNOWN}, np.arange(360) % 45), AXES)
    assert (found.frame.feature[0], found.frame.passes[0]) == (3, True)


def test_a_feature_that_fails_in_one_category_is_said_to():
    cache = planted(KNOWN, {0: np.where(CATEGORIES > 0, 3.0, -1.0) * KNOWN}, CATEGORIES)
    found = ml.feature_sweep(cache, ml.Features(torch.eye(WIDTH)[0], "resid_post", 2))
    assert found.frame.passes[0]
    assert "not seen in every category" in found.finding


def test_null_data_seldom_give_a_claim():
    """benchmarks/null_rates.py runs many more seeds."""
    claims = [worlds.feature_claims(worlds.observed(kind, seed), seed) for kind in worlds.NULLS for seed in range(3)]
    assert sum(sum(own.values()) for own in claims) <= 2  # of 42


def test_pooling_the_categories_does_claim_a_feature_of_topics():
    assert all(worlds.feature_claims(worlds.observed("categories", 0), 0, by_category=False).values())


def test_repeats_stay_in_one_half_and_count_once():
    once = planted(KNOWN[:80], {}, CATEGORIES[:80])
    found, plain = (ml.feature_sweep(cache, AXES) for cache in (once[np.tile(np.arange(80), 5)], once))
    assert set(found.held_out.frame.question.value_counts()) == {5}
    columns = ["feature", "separation", "p_beyond"]
    np.testing.assert_allclose(found.frame[columns], plain.frame[columns])
    assert not found.examples.duplicated(["feature", "question"]).any()


def test_the_position_is_read_and_named():
    cache = planted(KNOWN, {3: 2.0 * KNOWN}, position="answer")
    assert ml.feature_sweep(cache, AXES, position="answer").frame.passes[0]
    assert not ml.feature_sweep(cache, AXES, position="last").frame.passes.any()
    before_the_next_block = ml.Features(Axes("blocks.2.hook_resid_pre"))
    assert not ml.feature_sweep(cache, before_the_next_block, position="answer").frame.passes.any()


def test_sites_of_the_subject_can_be_ablated(model):
    names = [f"{first}{second}" for first in "ABCDEF" for second in "wxyz"]
    asked = [ml.Question(f"Where is {name} now?", known=number % 2 == 0) for number, name in enumerate(names)]
    cache = ml.capture(model, asked, max_new_tokens=1, hooks=["blocks.1.hook_mlp_out"])
    features = ml.Features(torch.eye(32)[:4], "mlp_out", 1)
    sites = ml.feature_sweep(cache, features, position="subject").top(2)
    assert {(site.component, site.position) for site in sites} == {(features, "subject")}
    ablated = ml.ablate(model, cache[:4], sites, how="zero", n_random=0).frame
    assert (ablated.entropy != ablated.baseline_entropy).all()


def test_a_large_dictionary_is_read_a_few_questions_at_a_time(monkeypatch):
    cache, dictionary, sizes = planted(KNOWN, {3: 2.0 * KNOWN}, CATEGORIES), Axes(), []
    whole, features = ml.feature_sweep(cache, AXES), ml.Features(dictionary)
    monkeypatch.setattr(features_module, "NUMBERS_AT_ONCE", 7 * len(features))
    monkeypatch.setattr(dictionary, "encode", lambda x: sizes.append(len(x)) or Axes().encode(x))
    assert ml.feature_sweep(cache, features).frame.equals(whole.frame)
    assert max(sizes) == 7


def test_a_silent_dictionary_has_nothing_to_test():
    def shrink(tensors):
        tensors[f"prompt/{HOOK}"] *= 0.01

    found = ml.feature_sweep(synthetic.cache(KNOWN, made=MADE, edit=shrink), AXES)
    assert "none fires more often" in found.finding
    assert not found.frame.tested.any()
    assert "none fires more often" in found.html()


def test_a_poor_dictionary_and_a_direction_of_the_same_questions_bring_warnings():
    cache = planted(KNOWN, {})
    with warnings.catch_warnings(action="error"):
        ml.feature_sweep(cache, AXES)
        ml.feature_sweep(cache[:200], ml.Features(cache[200:].direction(2), "resid_post", 2))
    with pytest.warns(ml.MetalocusWarning, match="reconstruction .* is poor"):
        ml.feature_sweep(cache, ml.Features(Axes(gain=-1.0)))
    with pytest.warns(ml.MetalocusWarning, match="these very questions"):
        ml.feature_sweep(cache, ml.Features(cache.direction(2), "resid_post", 2))


@pytest.mark.parametrize(
    ("features", "options", "words"),
    [
        (ml.Features(Axes("blocks.1.hook_mlp_out")), {}, r"does not hold .* hooks=\['blocks.1.hook_mlp_out'\]"),
        (ml.Features(Axes("blocks.3.hook_resid_pre")), {}, "only blocks 0 to 2"),
        (ml.Features(Axes(width=8)), {}, "width of 8, but .* width of 16"),
        (Axes(), {}, r"Give Features\(sae\)"),
        (AXES, {"position": "all"}, "position must be one of"),
        (AXES, {"position": "subject"}, "captured without subject"),
        (AXES, {"n_tested": 0}, "n_tested"),
    ],
)
def test_bad_input_gets_a_clear_error(features, options, words):
    with pytest.raises(ml.MetalocusError, match=words):
        ml.feature_sweep(planted(KNOWN, {}), features, **options)


def test_groups_that_cannot_be_compared_get_a_clear_error():
    with pytest.raises(ml.MetalocusError, match="every category holds one group only"):
        ml.feature_sweep(planted(KNOWN, {}, KNOWN), AXES)
    with pytest.raises(ml.MetalocusError, match="at least 6 of each"):
        ml.feature_sweep(planted(np.arange(40) < 5, {}), AXES)
