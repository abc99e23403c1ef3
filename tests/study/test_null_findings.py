"""The words of each finding on data with nothing in them. benchmarks/null_rates.py runs many more seeds."""

import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import metalocus as ml
from tests import synthetic, worlds


@pytest.mark.parametrize("kind", worlds.RIVALS)
def test_a_cheap_rival_does_not_pass_for_knowledge(kind):
    cache = worlds.observed(kind, 0)
    assert ml.entropy_test(cache).effect.p < 1e-6
    assert sum(worlds.observed_claims(cache, 0).values()) <= 1  # of seven findings, each allowed one seed in twenty


@pytest.mark.parametrize("seed", range(2))
def test_each_finding_has_power_for_a_medium_effect_at_the_default_runs_size_beside_a_rival(seed):
    found = worlds.observed_claims(worlds.observed("prompt length", seed, n=1240, effect=0.6), seed)
    assert all(found.values()), found


def test_a_perfect_probe_beats_a_strong_rival_with_few_questions_and_the_rival_alone_does_not():
    planted, null = ([ml.probe_sweep(worlds.names(seed, effect)) for seed in range(4)] for effect in (3, 0))
    assert np.mean([sweep.rivals.auroc[0] for sweep in planted]) > 0.85
    assert all(sweep.frame.auroc_beyond.max() == pytest.approx(1) and "does best" in str(sweep) for sweep in planted)
    assert all(sweep.frame.auroc.max() > 0.75 and "does best" not in str(sweep) for sweep in null)


@pytest.mark.parametrize("effect", [0, 0.3, 0.5])
def test_words_intervals_tests_and_figures_agree(effect):
    """At effects near the threshold, where they are likeliest to part."""
    cache = worlds.observed("categories", 1, n=120, effect=effect)
    entropy, variance, locality = ml.entropy_test(cache), ml.variance_sweep(cache), ml.head_locality(cache)
    for finding in (entropy, variance, locality, ml.token_sweep(cache)):
        stated = re.findall(r"\[(\S+), (\S+)\], p = ([\d.e-]*\d)", finding.finding.replace("−", "-"))
        assert stated
        assert all((float(low) > 0 or float(high) < 0) == (float(p) <= 0.05) for low, high, p in stated)
    assert ("No difference" in str(entropy)) == (entropy.beyond.low <= 0 <= entropy.beyond.high)
    assert ("No block" in str(variance)) == (variance.beyond.low <= 0 <= variance.beyond.high)
    assert ("largest effect size" in str(locality)) == (locality.beyond.low <= 0 <= locality.beyond.high)
    for sweep, no_effect in ((variance, 0), (ml.probe_sweep(cache, position="prompt"), 0.5)):
        drawn = sweep.plot().data
        band, points = [trace for trace in drawn if trace.legendgroup in ("r with controls", "before the answer")]
        hollow = [x for trace in drawn if (trace.name or "").startswith("not significant") for x in trace.x]
        low, high = band.y[: len(points.y)], band.y[-2 : len(points.y) - 1 : -1]
        clear = (low > no_effect) | ((high < no_effect) & (sweep is variance))
        assert clear.tolist() == [x not in hollow for x in points.x] == sweep.frame.passes.tolist()


def test_the_rivals_are_shown():
    cache = worlds.observed("prompt length", 0)
    auroc = roc_auc_score(~cache.frame.known.to_numpy(bool), cache.frame.prompt_tokens)
    for result in (ml.entropy_test(cache), ml.probe_sweep(cache, layers=[1])):
        assert result.rivals.set_index("rival").auroc["prompt length"] == pytest.approx(auroc)
        assert f"prompt length {auroc:.3f}" in " ".join(result.caveats)


def test_groups_that_length_separates_are_not_testable():
    known = np.arange(60) < 30
    result = ml.entropy_test(synthetic.cache(known, lengths=10 + known, entropy=2.0 + known))
    assert "cannot be compared" in str(result)


@pytest.mark.parametrize("kind", ["rewordings", "groups"])
def test_a_probe_cannot_learn_a_units_label_from_its_other_questions(kind):
    cache = worlds.observed(kind, 0)
    assert "does best" not in str(ml.probe_sweep(cache, layers=[1]))
    assert "does best" in str(ml.probe_sweep(worlds.observed(kind, 0, effect=3), layers=[1]))
    cache.units[:] = np.arange(len(cache))
    assert "does best" in str(ml.probe_sweep(cache, layers=[1]))


@pytest.mark.parametrize("kind", ["rewordings", "groups"])
def test_splits_and_pairs_use_whole_units(kind):
    cache = worlds.observed(kind, 0)
    unit = {question.text: row // 4 for row, question in enumerate(cache.questions)}
    first, second = ({unit[q.text] for q in part.questions} for part in cache.split())
    assert len(first) == len(second) == 30
    assert first.isdisjoint(second)
    pairs = ml.make_pairs(cache)
    assert len({unit[q.text] for pair in pairs for q in pair}) == 2 * len(pairs) > 40
    assert pairs.frame.unit.is_unique
    assert pairs.frame.category.map(lambda value: value is not None and np.isnan(value)).all()
    with pytest.raises(ml.MetalocusError, match="Counting repeats"):
        ml.entropy_test(cache[:8].relabel(np.arange(8) < 4))


@pytest.mark.parametrize("any_patch", [-1, 1])
def test_what_any_patch_does_is_no_finding(any_patch):
    assert sum(worlds.patching_claims(seed, any_patch, layers=1) for seed in range(5)) <= 1
    assert worlds.patching_claims(0, any_patch, effect=2 * any_patch)


def test_what_any_direction_does_is_no_finding():
    assert sum(worlds.steering_claims(seed) for seed in range(20)) <= 2
    assert worlds.steering_claims(0, effect=6)
