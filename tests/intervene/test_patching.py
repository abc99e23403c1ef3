import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import metalocus as ml
from metalocus.intervene.patch_finding import CONTROLS, beaten
from metalocus.intervene.patch_result import summarise
from metalocus.study.verdicts import _patching
from tests import synthetic
from tests.oracle import Sites, entropy

BARE = ml.Prompt()
PAIRS = [(f"What is {i} {'x' * i}?", f"Who is {i}?") for i in range(8)]


@pytest.fixture(scope="module")
def sweep(model):
    return ml.patch_sweep(model, PAIRS, layers="all", alphas=[0, 0.5, 1], prompt=BARE)


@pytest.fixture(scope="module")
def cache(model):
    questions = [ml.Question(f"What is {i}?", [f"gold{i % 20}"], "ab"[i % 2]) for i in range(60)]
    return ml.capture(model, questions, prompt=ml.Prompt("Q: {question}"), max_new_tokens=1).relabel(
        np.arange(60) % 3 == 0
    )


def test_alpha_zero_and_a_self_patch_change_nothing(sweep, model):
    assert (sweep.frame.query("alpha == 0").eval("entropy - baseline_entropy").abs() < 1e-6).all()
    same = ml.patch_sweep(model, [(q, q) for q, _ in PAIRS], controls=["random_direction", "norm_only", "reverse"])
    assert (same.frame.change == 0).all()
    assert "no detectable change" in str(same)
    assert "block 1 is patched" in str(same)


@pytest.mark.parametrize("condition", ["known_donor", "unknown_donor", "matched_unknown_donor", "reverse"])
def test_a_full_patch_at_the_last_block_gives_the_donors_distribution(condition, sweep, model, oracle):
    rows = sweep.frame.query("layer == 2 and alpha == 1 and condition == @condition")
    assert len(rows) >= 3
    assert rows.donor.is_unique
    for row in rows.itertuples():
        known, unknown = PAIRS[row.pair]
        donor = oracle.run(ml.to_tokens(model, row.donor, BARE))
        recipient = oracle.run(ml.to_tokens(model, known if condition == "reverse" else unknown, BARE))
        assert row.donor in {"known_donor": [known], "reverse": [unknown]}.get(
            condition, {u for _, u in PAIRS} - {unknown}
        )
        assert (row.entropy, row.baseline_entropy) == pytest.approx((donor.entropy, recipient.entropy), abs=1e-4)
        assert row.top_token_id == donor.logp.argmax()
        assert row.p_recipient == pytest.approx(donor.logp[recipient.logp.argmax()].exp().item(), abs=1e-4)
        if condition == "matched_unknown_donor":
            assert donor.entropy == pytest.approx(oracle.run(ml.to_tokens(model, known, BARE)).entropy, abs=0.25)


def test_noise_random_direction_and_norm_only_write_what_they_claim(sweep, folder, oracle):
    model, written = ml.load_model(folder("qwen2")), []
    model.add_hook("blocks.2.hook_resid_pre", lambda resid, hook: written.append(resid[0, -1].clone()))
    controls = ["noise", "random_direction", "norm_only"]
    plain = ml.patch_sweep(model, PAIRS[:1], layers=1, alphas=[1], controls=controls, prompt=BARE).frame
    donor, own, _, noise, moved, rescaled = written
    assert noise.std().item() == pytest.approx(donor.std().item(), rel=0.35)
    assert (moved - own).norm().item() == pytest.approx((donor - own).norm().item(), rel=1e-4)
    assert (
        max(torch.cosine_similarity(*both, dim=0).abs() for both in [(noise, donor), (moved - own, donor - own)]) < 0.5
    )
    torch.testing.assert_close(rescaled, own * donor.norm() / own.norm())
    # The same noise, although the path, the batch, the layers and the other controls all differ.
    tree = sweep.frame.query("pair == 0 and layer == 1 and alpha == 1").set_index("condition").entropy
    assert plain.entropy.tolist() == pytest.approx(tree[plain.condition].tolist(), abs=1e-4)
    assert (sweep.frame.query("layer == 2 and condition == 'norm_only'").change == 0).all()  # the final norm undoes it


def test_the_papers_statistics_equal_scipys(sweep):
    curves = sweep.frame.query("layer == 1 and condition == 'known_donor'").pivot(
        index="pair", columns="alpha", values="entropy"
    )
    slopes = np.polyfit(curves.columns, curves.T, 1)[0]
    row = sweep.tests.query("layer == 1 and condition == 'known_donor'").iloc[0]
    assert row.wilcoxon_p == pytest.approx(stats.wilcoxon(slopes).pvalue)
    assert row.negative_slopes == (slopes < 0).mean()
    assert row.spearman == pytest.approx(stats.spearmanr(curves.columns, curves.mean()).statistic)


@pytest.mark.parametrize(
    ("patch", "control", "verdict", "words"),
    [
        (-1, 0, "holds", "lowers entropy, and does so more than all of the control patches."),
        (-1, -1, "not detected", "is not shown to move entropy more than patching from other unknown"),
        (0, 0, "not detected", "no detectable change"),
        (1, 0, "reversed", "raises entropy"),
        (1, 1, "not detected", "is not shown to move entropy more than patching from other unknown"),
    ],
)
def test_the_verdict_needs_a_fall_beyond_the_controls(patch, control, verdict, words):
    noise = np.random.default_rng(0).normal(0, 0.5, 30)
    rows = [
        (pair, 20, condition, alpha, 3 + alpha * slope)
        for pair in range(30)
        for condition, slope in {
            "known_donor": patch + noise[pair],
            "unknown_donor": control + noise[pair - 1],
        }.items()
        for alpha in (0, 0.5, 1)
    ]
    frame = pd.DataFrame(rows, columns=["pair", "layer", "condition", "alpha", "entropy"])
    frame = frame.assign(
        baseline_entropy=3,
        donor_entropy=1,
        top_token_id=1,
        donor_token_id=1,
        recipient_token_id=2,
        p_donor=1,
        p_recipient=0,
    )
    result = summarise(frame, pd.DataFrame({"unit": range(30)}), ["unknown_donor"], ("known", "unknown"), [], 0)
    assert _patching(result).verdict == verdict
    is_unbeaten = "not shown to beat patching from other unknown questions (difference = " in _patching(result).evidence
    assert is_unbeaten == (patch == control != 0)
    assert words in str(result)
    assert "transplants the answer" in str(result)


def test_the_last_block_never_beats_the_matched_donor(sweep):
    row = sweep.tests.query("layer == 2 and condition == 'matched_unknown_donor'").iloc[0]
    assert row.beyond == pytest.approx(-row.donor_gap, abs=1e-4)  # by construction, so no evidence
    assert not beaten(sweep.tests.assign(beyond_p_adjusted=0, beyond_high=sweep.tests.beyond), 2)[
        "matched_unknown_donor"
    ]


def test_the_last_block_is_never_the_finding(model):
    entropy = ml.capture(model, [text for pair in PAIRS for text in pair], prompt=BARE, max_new_tokens=1).frame
    ranked = entropy.sort_values("entropy").question.tolist()
    pairs = list(zip(ranked[:8], ranked[8:], strict=True))
    result = ml.patch_sweep(model, pairs, layers="all", alphas=[0, 1], prompt=BARE)
    assert result.tests.query("condition == 'known_donor' and layer == 2").eval("p <= 0.05 and change < 0").item()
    assert result.layer != 2
    assert "by construction" in str(result)
    alone = ml.patch_sweep(model, pairs, layers=2, alphas=[0, 1], prompt=BARE)
    assert "lowers" not in str(alone)
    assert _patching(alone)[0] == "not testable"


def test_a_control_that_the_pairs_cannot_supply_is_reported(model):
    result = ml.patch_sweep(model, PAIRS[:1], alphas=[0, 1])
    assert result.unavailable == ("unknown_donor", "matched_unknown_donor")
    assert set(result.frame.condition) == {"known_donor", *CONTROLS} - set(result.unavailable)


def test_pairs_share_a_category_differ_in_answer_and_use_each_question_once(cache):
    with pytest.warns(ml.MetalocusWarning, match="Only 20 of the 50"):
        pairs = ml.make_pairs(cache, n=50)
    label = dict(zip(cache.frame.question, cache.frame.known, strict=True))
    assert len({question.text for pair in pairs for question in pair}) == 40
    for pair in pairs:
        known, unknown = pair
        assert label[known.text]
        assert not any(label[other.text] for other in (unknown, *pair.donors.values()))
        assert all(
            q.category == unknown.category and q.aliases != unknown.aliases for q in (known, *pair.donors.values())
        )


def test_without_categories_pairs_go_by_wording(model):
    texts = ["Who wrote Emma?", "What is the capital of Peru?", "What is the capital of Chad?", "Who wrote Kim?"]
    pairs = ml.make_pairs(ml.capture(model, texts, max_new_tokens=1).relabel([True, True, False, False]))
    assert {(known.text, unknown.text) for known, unknown in pairs} == {(texts[0], texts[3]), (texts[1], texts[2])}
    assert "by wording" in repr(pairs)


def test_groups_that_are_the_categories_pair_by_wording():
    known = synthetic.labels(20)
    assert len(ml.make_pairs(synthetic.cache(known, categories=known.astype(str)).relabel("category"), n=5)) == 5


def test_no_pairs_is_an_error():
    known = synthetic.labels(20)
    with pytest.raises(ml.MetalocusError, match="no pairs"):
        ml.make_pairs(synthetic.cache(known, categories=known.astype(str)))


def test_pairs_keep_their_prompt_even_when_filtered(cache, model):
    chosen = list(ml.make_pairs(cache))[3:5]
    baseline = ml.patch_sweep(model, chosen, alphas=[0], controls=()).frame.entropy
    assert baseline.tolist() == pytest.approx(
        [cache.frame.set_index("question").entropy[u.text] for _, u in chosen], abs=1e-4
    )
    with pytest.raises(ml.MetalocusError, match="another prompt"):
        ml.patch_sweep(model, chosen, prompt=BARE)


def test_pairs_come_from_a_file(sweep, model, tmp_path):
    pd.DataFrame(PAIRS, columns=["Known", "Unknown"]).to_csv(tmp_path / "pairs.csv", sep=";")
    frame = ml.patch_sweep(model, tmp_path / "pairs.csv", layers="all", alphas=[0, 0.5, 1], prompt=BARE).frame
    pd.testing.assert_frame_equal(frame, sweep.frame)


@pytest.mark.parametrize(
    "options",
    [
        {"pairs": []},
        {"pairs": ("a", "b")},
        {"layers": 3},
        {"layers": [-1]},
        {"layers": "last"},
        {"alphas": [0, np.nan]},
        {"alphas": []},
        {"controls": ["magic"]},
    ],
)
def test_bad_input_is_refused(options, model):
    with pytest.raises(ml.MetalocusError, match=next(iter(options))[:-1]):
        ml.patch_sweep(model, **{"pairs": PAIRS} | options)


def test_steering_equals_transformers(cache, model, oracle):
    direction = cache[:30].direction(1)
    frame = ml.steer_sweep(model, cache[30:33], direction, layer=1, strengths=[-2, 0, 3], n_random=2).frame
    gold = [ids[0] for ids in model.tokenizer(["gold", "Gold"], add_special_tokens=False)["input_ids"]]
    assert len(frame) == 27
    for row in frame.query("condition == 'direction'").itertuples():
        expected = oracle.run(
            ml.to_tokens(model, row.question, cache.prompt), 1, lambda own, s=row.strength: own + s * direction
        )
        assert (row.entropy, row.p_gold) == pytest.approx(
            (expected.entropy, expected.logp[gold].exp().sum().item()), abs=1e-4
        )
    with pytest.raises(ml.MetalocusError, match="32 finite numbers"):
        ml.steer_sweep(model, cache, direction[:5], layer=1)


def test_steering_tells_a_real_direction_from_a_random_one(cache, model, oracle):
    resid = cache.resid(2).requires_grad_()
    torch.distributions.Categorical(
        logits=oracle.model.lm_head(oracle.model.model.norm(resid))
    ).entropy().sum().backward()
    downhill = -torch.nn.functional.normalize(resid.grad.mean(0), dim=0)
    real = ml.steer_sweep(model, cache, downhill, 2, [-1, 1], n_random=20)
    assert "lowers entropy" in str(real)
    assert real.p_random == 1 / 21
    chance = [
        ml.steer_sweep(model, cache[:8], np.random.default_rng([7, i]).normal(size=32), 2, [-1, 1], seed=i).p_random
        for i in range(20)
    ]
    assert np.mean(np.array(chance) <= 0.05) <= 0.15


def test_equal_length_pairs_only_prompts_of_one_length(cache, model):
    def lengths(pairs):
        return [{ml.to_tokens(model, question, cache.prompt).shape[1] for question in pair} for pair in pairs]

    assert max(map(len, lengths(ml.make_pairs(cache)))) == 2
    assert list(map(len, lengths(ml.make_pairs(cache, n=15, equal_length=True)))) == [1] * 15


def test_patch_sweep_and_trace_agree_on_what_is_true_by_construction(model):
    for position, blocks in {"last": [2], "subject": [0], "all": [0, 1, 2], -1: [2]}.items():
        options = {"layers": "all", "positions": position, "prompt": BARE}
        tests = ml.patch_sweep(model, PAIRS[:3], alphas=[1], controls=(), **options).tests
        cells = ml.trace(model, PAIRS[:3], **options).cells
        assert tests.layer[tests.by_construction].tolist() == cells.layer[cells.by_construction].tolist() == blocks


def test_steering_at_the_subject_equals_hooks(cache, model, oracle):
    asked, direction, sites = cache[8:12], cache.direction(0, position="subject"), Sites(oracle)
    frame = ml.steer_sweep(model, asked, direction, 0, [3], position="subject", n_random=0).frame
    for row, stop in zip(frame.itertuples(), asked.column("subject_stop"), strict=True):
        tokens = ml.to_tokens(model, row.question, cache.prompt)[0]
        assert model.tokenizer.decode(tokens[: int(stop)]).endswith(row.question[:-1])
        steered = sites.run(tokens, ("resid_post", 0, lambda own, at=int(stop) - 1: own[at].add_(3 * direction)))
        assert row.entropy == pytest.approx(entropy(steered[-1]), abs=1e-4)
    last, prompt = (ml.steer_sweep(model, asked, direction, 0, [3], position=p, n_random=0) for p in ("last", "prompt"))
    pd.testing.assert_frame_equal(last.frame, prompt.frame)
    assert not np.allclose(last.frame.entropy, frame.entropy, atol=1e-3)
    with pytest.raises(ml.MetalocusError, match="generate"):
        ml.steer_sweep(model, asked, direction, 0, position="answer")
