import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import metalocus as ml
from metalocus.analysis.ridge import PENALTY, fit_ridge
from tests import synthetic

KNOWN = synthetic.labels(300)
NOISE = np.random.default_rng(1).random(300)


def scaled(rows, factor, *blocks):
    def edit(tensors):
        for block in blocks:
            tensors[f"prompt/blocks.{block}.hook_resid_post"][rows] *= factor

    return edit


def confounded():
    """Labels that depend on the category, and an indicator of the easier one."""
    easy = np.arange(300) < 150
    return np.where(easy, 0.8, 0.2) > NOISE, easy, np.where(easy, "easy", "hard")


@pytest.mark.parametrize(
    ("shift", "words"), [(0.5, "is lower for known"), (-0.5, "is higher for known"), (0, "No difference")]
)
def test_entropy_finding_follows_the_effect(shift, words):
    cache = synthetic.cache(KNOWN, entropy=1 + NOISE + shift * ~KNOWN)
    result, entropy = ml.entropy_test(cache), cache.frame.entropy
    assert words in str(result)
    assert "no categories" in str(result)
    assert result.frame.p[0] == mannwhitneyu(entropy[KNOWN], entropy[~KNOWN], alternative="less").pvalue


def test_a_difference_between_categories_is_not_knowledge():
    known, easy, categories = confounded()
    cache = synthetic.cache(known, categories=categories, entropy=3 - easy + NOISE[::-1], edit=scaled(easy, 2, 3))
    assert ml.entropy_test(cache).frame.p[0] < 1e-6
    assert "No difference" in str(ml.entropy_test(cache))
    sweep = ml.variance_sweep(cache)
    assert sweep.frame.paper_locus[sweep.frame.layer == 3].all()
    assert 3 not in sweep.locus
    assert 3 in ml.variance_sweep(cache, by_category=False).locus


def test_one_class_categories_are_counted_and_cannot_make_a_locus():
    categories = np.where(KNOWN, "real", "invented")
    cache = synthetic.cache(KNOWN, categories=categories, edit=scaled(KNOWN, 2, 3))
    sweep = ml.variance_sweep(cache)
    assert sweep.locus == []
    assert "2 of 2 categories (300 questions)" in sweep.caveats[0]
    assert "cannot be compared" in str(ml.entropy_test(cache))
    assert "cannot be compared" in str(ml.probe_sweep(cache, layers=[3]))
    assert "higher for real questions at block 3" in str(
        ml.variance_sweep(cache.relabel("category", names=("real", "invented")))
    )


def test_a_planted_locus_is_found_with_each_runs_direction():
    def edit(tensors):
        scaled(KNOWN, 1.3, 1, 2)(tensors)
        scaled(KNOWN, 0.85, 4)(tensors)

    cache = synthetic.cache(KNOWN, edit=edit)
    sweep = ml.variance_sweep(cache)
    assert sweep.locus == [1, 2, 4]
    assert sweep.peak in (1, 2)
    assert "for known questions at blocks 1–2 and for unknown questions at block 4" in str(sweep)
    assert sweep.frame.hf_index.fillna(-1).tolist() == [0, 1, 2, 3, 4, 5, -1, 6]
    assert sweep.frame[["r", "p"]].iloc[0].tolist() == [0, 1]
    assert ml.variance_sweep(cache, min_effect=0.99).locus == []


def test_shuffled_labels_give_a_locus_in_about_one_run_in_twenty():
    cache, rng = synthetic.cache(KNOWN[:80], edit=scaled(KNOWN[:80], 1.5, 2)), np.random.default_rng(0)
    found = [bool(ml.variance_sweep(cache.relabel(rng.permutation(KNOWN[:80])), seed=i).locus) for i in range(200)]
    assert np.mean(found) <= 0.075


def test_locality_finds_a_planted_head_and_sorts_heads_by_quartile():
    def edit(tensors):
        tensors["attention/locality"][KNOWN, 2, 1] += 0.01

    result = ml.head_locality(synthetic.cache(KNOWN, edit=edit))
    assert result.frame.query("differs")[["layer", "head"]].to_numpy().tolist() == [[2, 1]]
    assert (result.most_different[0], result.most_local[0], result.most_global[0]) == ((2, 1), (5, 3), (0, 0))
    assert result.frame.type.tolist() == ["global"] * 6 + ["middle"] * 12 + ["local"] * 6


def test_locality_is_not_fooled_by_prompt_length():
    lengths = (20 + 6 * NOISE + 2 * ~KNOWN).astype(int)

    def edit(tensors):
        tensors["attention/locality"] += 5 / lengths[:, None, None]

    result = ml.head_locality(synthetic.cache(KNOWN, lengths=lengths, edit=edit))
    assert result.types.p.max() < 1e-6
    assert not result.differs


@pytest.mark.parametrize("n", [30, 200], ids=["dual", "primal"])
def test_the_ridge_equals_scikit_learns(n):
    rng = np.random.default_rng(0)
    x, y, folds = rng.normal(3, 2, (n, 40)).astype(np.float32), rng.random((n, 1)), np.arange(n) % 5
    ours, z = fit_ridge(x, y, folds), scale(x.astype(float))

    def theirs(train):
        return Ridge(PENALTY * 40, fit_intercept=False).fit(z[train], y[train, 0] - y[train].mean()).predict(z)

    assert ours.held_out[folds == 2, 0] == pytest.approx(theirs(folds != 2)[folds == 2], abs=1e-5)
    assert (x @ ours.weight + ours.bias)[:, 0] == pytest.approx(theirs(folds >= 0), abs=1e-5)


def test_a_probe_finds_a_planted_direction_only_where_it_is():
    def edit(tensors):
        tensors["answer/blocks.3.hook_resid_post"][KNOWN, 5] += 2

    cache = synthetic.cache(KNOWN, edit=edit)
    result = ml.probe_sweep(cache)
    found = result.frame.query("p_adjusted <= 0.05 and auroc > 0.5")
    assert found[["layer", "position"]].to_numpy().tolist() == [[3, "answer"]]
    assert found.auroc.item() == pytest.approx(roc_auc_score(KNOWN, cache.resid(3, position="answer")[:, 5]), abs=0.03)
    assert result.frame.shuffled_auroc.between(0.38, 0.62).all()
    states, direction = cache.resid(3, position="answer"), result.direction(3, position="answer")
    raw = Ridge(PENALTY * 16).fit(scale(states.double()), KNOWN).coef_ / states.numpy().std(axis=0)
    assert (direction / direction.norm()).numpy() == pytest.approx(raw / np.linalg.norm(raw), abs=1e-4)
    assert direction.argmax() == 5
    assert (states[KNOWN].mean(0) - states[~KNOWN].mean(0) - direction) @ direction == pytest.approx(0, abs=1e-4)
    assert "from unknown ones after the answer. Before the answer, it is not shown to beat chance" in str(result)


@pytest.mark.parametrize("analysis", [ml.entropy_test, ml.head_locality, ml.variance_sweep, ml.probe_sweep])
def test_too_few_of_one_label_is_refused(analysis):
    with pytest.raises(ml.MetalocusError, match="1 known and 19 unknown"):
        analysis(synthetic.cache(np.arange(20) < 1))
    with pytest.raises(ml.MetalocusError, match="Expected a Cache"):
        analysis("runs/cache")


def test_a_probe_that_learns_only_the_category_is_at_chance_within_categories():
    category, rng, intervals = np.arange(400) % 20, np.random.default_rng(0), []
    for seed in range(5):
        topics = 3 * rng.normal(size=(20, 16))[category]

        def edit(tensors, topics=topics):
            for site in tensors.keys() - {"attention/locality"}:
                tensors[site] += topics

        known = rng.random(400) < 0.15 + 0.035 * category
        intervals += [ml.probe_sweep(synthetic.cache(known, seed=seed, categories=category, edit=edit)).frame]
    frame = pd.concat(intervals)
    assert frame.auroc_within.mean() == pytest.approx(0.5, abs=0.03)
    assert frame.auroc_beyond.mean() == pytest.approx(0.5, abs=0.03)
    assert ((frame.auroc_within_low <= 0.5) & (frame.auroc_within_high >= 0.5)).mean() > 0.92
