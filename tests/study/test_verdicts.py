import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import metalocus as ml
from metalocus.study.experiments import observe
from metalocus.study.verdicts import judge
from tests import synthetic, worlds

KNOWN = synthetic.labels(400)
PEAK = "the residual stream's variance differs between known and unknown questions, and where it differs most, it is"
ABSTAINING = "abstaining when entropy or variance signals doubt"
OPENINGS = {
    1: [
        "Agrees with the paper: the model is surer of its first token on known",
        "Agrees with the paper: attention heads look about as far back",
        f"Agrees with the paper: {PEAK} higher on known",
        f"Agrees with the paper: {ABSTAINING} raises",
    ],
    0: [
        "Does not confirm the paper: no difference",
        "Agrees with the paper: attention heads look about as far back",
        "Does not confirm the paper: no block was found",
        "Does not confirm the paper: ",
    ],
    -1: [
        "Against the paper: the model is less sure of its first token on known",
        "Against the paper: some heads look nearer or further back",
        f"Against the paper: {PEAK} lower on known",
        f"Agrees with the paper: {ABSTAINING} raises",
    ],
}


def world(sign, known=KNOWN, **options):
    """The paper's effects (1), their opposites (-1), or none (0)."""

    def edit(tensors):
        tensors["prompt/blocks.3.hook_resid_post"][known] *= 1.3**sign
        tensors["attention/locality"][known, 1, 1] += 0.02 * (sign < 0)

    entropy = 5 + np.random.default_rng(0).normal(size=len(known)) + sign * ~known
    return synthetic.cache(known, entropy=entropy, edit=edit, **options)


@pytest.mark.parametrize(
    ("sign", "verdicts"),
    [
        (1, ["holds", "holds", "holds", "holds"]),
        (0, ["not detected", "holds", "not detected", "not detected"]),
        (-1, ["reversed", "reversed", "reversed", "holds"]),  # the gate learns the variance's direction
    ],
)
def test_verdicts_follow_the_planted_world(sign, verdicts):
    claims = judge(observe(world(sign), seed=0), "No model.")
    assert [claim.verdict for claim in claims] == [*verdicts, "not testable"]
    for claim, opening in zip(claims, [*OPENINGS[sign], "No verdict: the effect of patching"], strict=True):
        assert claim.sentence.startswith(opening)
        assert not re.search(r"\d|\. ", claim.sentence)  # one sentence, and the numbers come after it
    assert ("most of all L1H1" in claims[1].evidence) == ("most of all L1H1" in claims[1].reason) == (sign < 0)
    assert ("which looks nearer on known" in claims[1].evidence) == (sign < 0)
    sides = {1: "higher on known ones at 1 and lower at none", -1: "higher on known ones at none and lower at 1"}
    assert sides.get(sign, "The largest difference") in claims[2].evidence


def test_a_gain_that_a_rival_explains_is_no_verdict_and_is_not_shown_as_one():
    seen = observe(worlds.observed("prompt length", 0), seed=0)
    claim = judge(seen, "No model.")[3]
    assert seen.papers_gate.effect("accuracy_gain").low > 0
    assert "a gap that the controls may explain" in claim.reason
    assert claim.verdict == "not detected"
    assert claim.effect.low <= 0.5 <= claim.effect.high


def test_a_run_without_labels_still_fits_entropy_for_a_coverage():
    seen = observe(world(0).relabel([None] * 400), seed=0, coverage=0.5)
    assert list(seen.abstainers) == ["entropy"]
    assert not seen.evaluations


def test_a_null_from_few_questions_does_not_hold():
    claim = judge(observe(world(0)[:20], seed=0), "No model.")[1]
    assert claim.verdict == "not testable"
    assert "too few" in claim.reason


def test_compare_gives_paired_differences_and_flips():
    flipped = KNOWN ^ (np.arange(400) < 7)
    first, second = (
        world(1),
        world(0, flipped, made=replace(synthetic.manifest(n_layers=12), prompt=ml.Prompt("Q: {question}"))),
    )
    with pytest.warns(ml.MetalocusWarning, match="different prompts"):
        result = ml.compare({"first": first, "second": second, "same": first[:300]})
    assert result.flips.question.tolist() == [f"Question {i}" for i in range(7)]
    entropy = result.paired.query("name == 'second' and measure == 'entropy'").iloc[0]
    assert entropy.difference == pytest.approx(
        2 * (roc_auc_score(~flipped, second.frame.entropy) - roc_auc_score(~KNOWN, first.frame.entropy))
    )
    assert entropy.low < entropy.difference < entropy.high < 0
    assert result.paired.query("name == 'second' and reference_layer == 3").eval("layer == 7 and low > 0").item()
    assert (result.paired.query("name == 'same'")[["difference", "low", "high"]] == 0).all(axis=None)
    assert result.frame.groupby("name").depth.max().tolist() == [1, 1, 1]


def test_compare_counts_flips_in_the_groups_own_names():
    before = world(1).relabel(KNOWN, names=("real", "invented"))
    more = KNOWN.copy()
    more[np.flatnonzero(~KNOWN)[:3]] = True
    result = ml.compare({"before": before, "after": before.relabel(more, names=("real", "invented"))})
    assert "after turns 3 from invented to real and 0 the other way" in result.finding
