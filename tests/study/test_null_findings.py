"""The words of each finding on data with nothing in them. benchmarks/null_rates.py runs many more seeds."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import metalocus as ml
from tests import synthetic, worlds


@pytest.mark.parametrize("kind", worlds.RIVALS)
def test_a_cheap_rival_does_not_pass_for_knowledge(kind):
    cache = worlds.observed(kind, 0)
    assert ml.entropy_test(cache).effect.p < 1e-6
    assert sum(worlds.observed_claims(cache, 0).values()) <= 1  # of six findings, each allowed one seed in twenty


def test_knowledge_is_found_beside_a_rival():
    assert all(worlds.observed_claims(worlds.observed("prompt length", 0, n=400, effect=2), 0).values())


def test_the_rivals_are_shown():
    cache = worlds.observed("prompt length", 0)
    auroc = roc_auc_score(~cache.frame.known.to_numpy(bool), cache.frame.prompt_tokens)
    for result in (ml.entropy_test(cache), ml.probe_sweep(cache, layers=[1])):
        assert result.rivals.set_index("rival").auroc["prompt length"] == pytest.approx(auroc)
        assert f"prompt length {auroc:.3f}" in " ".join(result.caveats)


def test_groups_that_length_separates_are_not_testable():
    known = np.arange(60) < 30
    result = ml.entropy_test(synthetic.cache(known, lengths=10 + known, entropy=2.0 + known))
    assert "cannot be told" in str(result)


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
