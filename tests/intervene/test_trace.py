import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import metalocus as ml
from metalocus.engine.routes import Route, Router
from metalocus.intervene import forecast
from tests import ioi
from tests.oracle import Oracle, Sites, entropy
from tests.parity import ALIGNED, COMPONENTS, ID_PAIRS, QUESTIONS, counterparts_of

BARE = ml.Prompt()
ANSWERS = [([100, 7, 8], [101]), ([102], [103, 9]), ([104, 9], [105])]
ids = st.lists(st.integers(4, 12), min_size=1, max_size=7).map(torch.tensor)


@pytest.fixture(params=list(Route), ids=lambda route: route.name)
def route(request, monkeypatch):
    monkeypatch.setattr(Router, "choose", lambda *_: request.param)


@pytest.mark.parametrize("metric", ["logit_diff", "gold_logprob", "answer_logprob", "kl", "callable"])
def test_each_metric_equals_transformers_on_each_route(metric, route, model, oracle):
    def by_pair(logits, pair):
        return logits.log_softmax(-1)[torch.arange(len(pair)), 50 + pair]

    def expected(pair, tokens, *visits):
        answer, rival = ANSWERS[pair]
        if metric == "answer_logprob":
            logp = sites.run(torch.cat([tokens, torch.tensor(answer)]), *visits)
            return sum(logp[len(tokens) - 1 + step, token] for step, token in enumerate(answer)).item()
        logp, source = sites.run(tokens, *visits)[-1], sites.run(ID_PAIRS[pair][0])[-1]
        return {
            "logit_diff": logp[answer[0]] - logp[rival[0]],
            "gold_logprob": logp[answer[0]],
            "kl": (source.exp() * (source - logp)).sum(),
            "callable": logp[50 + pair],
        }[metric].item()

    sites, chosen = Sites(oracle), by_pair if metric == "callable" else metric
    frame = ml.trace(model, ID_PAIRS, "attn_out", positions=[-2, -1], metric=chosen, answers=ANSWERS).frame
    assert list(frame) == ["pair", "layer", "unit", "position", "token", "value", "source", "target"]
    for row in frame.itertuples():
        source, target = ID_PAIRS[row.pair]
        patch = sites.patch(source, "attn_out", row.layer, None, counterparts_of(row, None))
        assert row.value == pytest.approx(expected(row.pair, target, patch), abs=1e-4)
    for row in frame.drop_duplicates("pair").itertuples():
        assert [row.source, row.target] == pytest.approx([expected(row.pair, x) for x in ID_PAIRS[row.pair]], abs=1e-4)


def test_text_questions_and_ids_give_the_same(model):
    texts = [(QUESTIONS[1], QUESTIONS[2]), (QUESTIONS[3], QUESTIONS[6])]
    forms = [
        texts,
        [tuple(map(ml.Question, pair)) for pair in texts],
        [tuple(ml.to_tokens(model, text) for text in pair) for pair in texts],
    ]
    first, *others = (ml.trace(model, pairs, "mlp_out", positions="each", token_budget=64).frame for pairs in forms)
    for other in others:
        pd.testing.assert_frame_equal(first, other, atol=1e-4)
    target = first.query("pair == 0 and layer == 0").token.str.cat()
    assert target.endswith("u?<|im_end|>\n<|im_start|>assistant\n")  # of "Peru", the tokens with a counterpart


def test_answers_default_to_the_first_alias_and_else_to_the_top_token(model, oracle):
    pair = ml.Question(QUESTIONS[1], ["x", "y"]), ml.Question(QUESTIONS[6])
    row = ml.trace(model, [pair], metric="logit_diff", prompt=BARE).frame.iloc[0]
    source, target = (oracle.run(ml.to_tokens(model, question, BARE)).logp for question in pair)
    gold = model.tokenizer.convert_tokens_to_ids("x")
    assert row.source == pytest.approx((source[gold] - source[target.argmax()]).item(), abs=1e-4)


def test_pairs_whose_answers_share_a_first_token_are_left_out_and_counted(model):
    traced = ml.trace(model, ID_PAIRS, metric="logit_diff", answers=[(7, 8), ([7, 1], [7, 2]), (9, 8)])
    assert set(traced.frame.pair) == {0, 2}
    assert "1 of 3 pairs is left out" in traced.finding
    with pytest.raises(ml.MetalocusError, match="same token"):
        ml.trace(model, ID_PAIRS, metric="logit_diff", answers=[(7, 7)] * 3)


@settings(max_examples=12)
@given(ids, ids, st.sampled_from(COMPONENTS))
def test_nothing_changes_before_the_first_difference_or_in_a_self_patch(model, source, target, component):
    frame = ml.trace(model, [(source, target), (target, target)], component, layers=1, positions="each").frame
    same = int((source[: len(target)] == target[: len(source)]).cumprod(0).sum())
    unchanged = frame[(frame.pair == 1) | (frame.position < min(same, len(source) - 1, len(target) - 1))]
    assert (unchanged.value == unchanged.target).all()


@settings(max_examples=12)
@given(ids, ids)
def test_the_last_blocks_last_token_gives_the_source(model, source, target):
    row = ml.trace(model, [(source, target)], layers=2).frame.iloc[0]
    assert row.value == pytest.approx(row.source, abs=1e-4)


def test_cells_group_unlike_pairs_by_role_and_alike_pairs_by_index(model):
    traced = ml.trace(model, ID_PAIRS, "resid_pre", positions="each", metric="kl")
    cells, frame = traced.cells.query("layer == 1").set_index("position"), traced.frame.query("layer == 1")
    assert list(cells.index) == ["subject_first", "subject_middle", "subject", -2, -1]
    assert cells.pairs.tolist() == [2, 1, 3, 2, 3]
    rows = pd.concat([frame[(frame.pair == n) & (frame.position == own[3][-1])] for n, own in enumerate(ALIGNED)])
    recovered = (rows.value.mean() - rows.target.mean()) / (rows.source.mean() - rows.target.mean())
    assert cells.recovered["subject"] == pytest.approx(recovered, abs=1e-5)
    alike = ml.trace(model, ID_PAIRS[:1], "resid_pre", layers=1, positions="each")
    assert alike.cells.position.tolist() == list(range(6))
    assert ml.Site("resid_pre", 1, position=4) in alike.top(6)


def test_what_is_true_by_construction_is_never_the_finding(model):
    pairs = [(torch.tensor([5, 20 + n, 40, 44]), torch.tensor([5, 60 + n, 40, 44])) for n in range(12)]
    traced = ml.trace(model, pairs, positions="each", metric="kl")
    assert traced.cells.query("by_construction")[["layer", "position"]].to_numpy().tolist() == [[0, 1], [2, 3]]
    assert "block 1 at token 3" in traced.finding
    assert "block 2 at token 3" not in traced.finding
    assert "block 0 at token 1" not in traced.finding
    assert ml.Site("resid_post", 2, position=3) not in traced.top(10)
    assert "follows by construction" in ml.trace(model, pairs, positions="all", metric="kl").finding
    assert "no gap" in ml.trace(model, [(source, source) for source, _ in pairs]).finding
    assert "at least 6 different pairs" in ml.trace(model, pairs[:1] * 12, metric="kl").finding


def test_shuffled_pairs_seldom_give_a_finding(model):
    claims = 0
    for seed in range(20):
        sides = torch.randint(4, 300, (10, 2, 4), generator=torch.Generator().manual_seed(seed))
        claims += "recover part" in ml.trace(model, sides, "attn_out", seed=seed).finding
    assert claims <= 1


@pytest.mark.parametrize("component", COMPONENTS)
def test_attribution_follows_exact_patching_and_checks_itself(component, route, folder):
    """Two tokens with nearly one embedding make a patch so small that a gradient must describe it."""
    model = ml.load_model(folder("qwen2"))
    embeddings = next(model.embed.parameters()).data
    embeddings[21] = embeddings[20] + 0.1 * embeddings[22]
    pairs = [(torch.tensor([5, 20, 30 + n, 44]), torch.tensor([5, 21, 30 + n, 44])) for n in range(2)]
    options = {"positions": "each", "metric": "gold_logprob", "answers": [(100, 101)] * 2, "layers": [0, 1]}
    exact, estimated = (ml.trace(model, pairs, component, method=way, **options) for way in ("patch", "attribution"))
    truth, frame = exact.frame.eval("value - target"), estimated.frame
    assert (frame.eval("value - target") - truth).abs().max() < 0.25 * truth.abs().max()
    checked = frame.exact.notna()
    assert 0 < checked.sum() <= 2 * 20
    assert frame.exact[checked].tolist() == pytest.approx(exact.frame.value[checked].tolist(), abs=1e-4)
    assert estimated.agreement > 0.95
    assert f"a correlation of {estimated.agreement:.2f}" in estimated.finding
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_a_poor_estimate_says_so(model):
    def jagged(logits, _pair):
        return (40 * logits[:, 7]).sin()

    assert (
        "do not rely on the estimates" in ml.trace(model, ID_PAIRS, "head", metric=jagged, method="attribution").finding
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_neox", "granite"])
@pytest.mark.parametrize("component", ["head", "neuron", "mlp_out"])
def test_a_direct_effect_is_a_patch_with_all_later_parts_frozen(family, component, folder):
    model, sites = ml.load_model(folder(family)), Sites(Oracle(folder(family)))
    frame = ml.trace(model, ID_PAIRS, component, layers=[0, 2], positions=[-2, -1], method="direct").frame
    largest = frame.loc[frame.eval("abs(value - target)").nlargest(3).index]
    for row in pd.concat([largest, frame.sample(5, random_state=0)]).itertuples():
        source, target = ID_PAIRS[row.pair]
        later = [(part, layer) for layer in range(row.layer + 1, 3) for part in ("attn_out", "mlp_out")]
        frozen = [
            sites.patch(target, *place, None, {-1: -1})
            for place in [("mlp_out", row.layer)] * (component == "head") + later
        ]
        patch = sites.patch(
            source, component, row.layer, None if pd.isna(row.unit) else row.unit, counterparts_of(row, None)
        )
        assert row.value == pytest.approx(entropy(sites.run(target, patch, *frozen)[-1]), abs=1e-4)


@pytest.mark.parametrize("positions", ["subject", "differing", "all", -2])
def test_a_full_patch_sweep_equals_a_trace(positions, model):
    pairs = [(ml.Question(QUESTIONS[1], ["xy z"]), ml.Question(QUESTIONS[2], ["w"])), tuple(QUESTIONS[3:5])]
    for metric in ("entropy", "logit_diff", "answer_logprob"):
        options = {"layers": [0, 1], "positions": positions, "metric": metric, "prompt": BARE}
        sweep, traced = ml.patch_sweep(model, pairs, alphas=[0.5, 1], **options), ml.trace(model, pairs, **options)
        full = sweep.frame.query("alpha == 1 and condition == 'known_donor'")
        assert full.change.tolist() == pytest.approx(traced.frame.eval("value - target").tolist(), abs=2e-4)
        assert ("entropy" in sweep.finding) == (metric == "entropy")
    with pytest.raises(ml.MetalocusError, match="trace gives a cell for each"):
        ml.patch_sweep(model, pairs, positions="each")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"component": "heads"}, "no component 'heads'. Choose from"),
        ({"layers": [3]}, "no layer 3"),
        ({"positions": 6}, r"pairs\[0\] has 6 tokens.*from -6 to 5"),
        ({"positions": [1]}, r"pairs\[2\], position 1 has no counterpart"),
        ({"positions": "first"}, "positions must be"),
        ({"positions": [0.5]}, "positions must be"),
        ({"method": "guess"}, "no method"),
        ({"metric": "loss"}, "no metric"),
        ({"metric": lambda logits, pair: logits}, r"pairs\[\d\].*shape.*one finite number"),
        ({"metric": lambda logits, pair: None}, "returned NoneType"),
        ({"metric": lambda logits, pair: logits[:, 0] / (pair != 1)}, r"pairs\[1\].*NaN"),
        ({"metric": lambda logits, pair: logits[:, 0].detach(), "method": "attribution"}, "no gradient"),
        ({"answers": [("a", "b")]}, "each of the 3 pairs"),
        ({"answers": [(1, 999)] * 3}, r"pairs\[0\].*from 0 to 383"),
        ({"pairs": [(torch.tensor([1]), torch.tensor([0.5]))]}, r"pairs\[0\].*whole numbers"),
        ({"pairs": [("a", "b"), (torch.tensor([1]), torch.ones(999, dtype=torch.long))]}, r"pairs\[1\].*context"),
        ({"pairs": [("a", "b", "c")]}, r"pairs\[0\] is not"),
        ({"pairs": []}, "no pairs"),
    ],
)
def test_bad_input_names_the_pair_and_the_remedy(options, words, model):
    before = model(ID_PAIRS[0][0][None])
    with pytest.raises(ml.MetalocusError, match=words):
        ml.trace(model, **{"pairs": ID_PAIRS} | options)
    assert torch.equal(model(ID_PAIRS[0][0][None]), before)


def test_a_very_large_job_says_how_long_it_will_take(model, monkeypatch):
    with warnings.catch_warnings(action="error"):
        ml.trace(model, ID_PAIRS, "neuron", layers=0)
        monkeypatch.setattr(forecast, "MANY", 40)
        ml.trace(model, ID_PAIRS, "neuron", layers=0, method="attribution")
        with pytest.raises(ml.MetalocusWarning, match=r"144 patches.*about \d+ seconds.*attribution"):
            ml.trace(model, ID_PAIRS, "neuron", layers=0)


def test_gpt2_equals_transformer_lens_patching_on_ioi():
    from transformer_lens import patching

    model = ml.load_model("openai-community/gpt2")
    pairs, answers = ioi.pairs(model, 2)
    clean, corrupted = (torch.stack(side) for side in zip(*pairs, strict=True))
    columns = torch.tensor([[model.to_single_token(name) for name in both] for both in answers])
    traced = ml.trace(
        model, (clean, corrupted), "head", layers=[5, 9], positions="each", metric="logit_diff", answers=answers
    )
    cells = traced.cells.loc[traced.cells.recovered.abs().nlargest(5).index]
    index = cells[["layer", "position", "unit"]].astype(int).reset_index(drop=True)
    with torch.no_grad():
        theirs = patching.get_act_patch_attn_head_out_by_pos(
            model,
            corrupted,
            model.run_with_cache(clean)[1],
            lambda logits: logits[:, -1].gather(1, columns).diff().neg().mean(),
            index_df=index,
            index_axis_names=None,
        )
    assert np.allclose(cells.value, theirs, atol=1e-4)
    assert {str(site) for site in traced.top(2)} == {"L5H5", "L9H9"}


@pytest.mark.parametrize("method", ["patch", "attribution"])
def test_under_longrope_an_opening_that_is_rotated_differently_is_patched(method, folder):
    model, sites = ml.load_model(folder("phi3-longrope")), Sites(Oracle(folder("phi3-longrope")))
    short, long = torch.tensor([*range(10, 36), 50, 44]), torch.tensor([*range(10, 36), *range(60, 68), 44])
    aligned = [{**{t: t for t in range(26)}, 33: 26, 34: 27}, {**{t: t for t in range(26)}, 26: 33, 27: 34}]
    pairs = [(short, long), (long, short)]
    frame = ml.trace(model, pairs, "attn_out", positions="all", method=method).frame
    for row in frame.itertuples():
        source, target = pairs[row.pair]
        expected = entropy(sites.run(target, sites.patch(source, "attn_out", row.layer, None, aligned[row.pair]))[-1])
        assert (row.value if method == "patch" else row.exact) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_padded_batch_equals_its_rows(side, bos, model):
    texts = [QUESTIONS[1], QUESTIONS[3], QUESTIONS[2], QUESTIONS[6]]
    rows = [model.to_tokens(text, prepend_bos=bos)[0] for text in texts]
    batch = model.to_tokens(texts, prepend_bos=bos, padding_side=side)
    assert len(set(map(len, rows))) > 1
    expected = ml.trace(model, [rows[:2], rows[2:]], "mlp_out", positions="each").frame
    for pairs in ((batch[::2], batch[1::2]), list(zip(batch[::2], batch[1::2], strict=True))):
        pd.testing.assert_frame_equal(ml.trace(model, pairs, "mlp_out", positions="each").frame, expected)


def test_a_pad_that_ends_every_row_is_kept_with_a_warning(model):
    pad = model.tokenizer.pad_token_id
    with pytest.warns(ml.MetalocusWarning, match="end with the pad token"):
        assert ml.trace(model, [([5, 6, pad], [5, 7, pad])], layers=0).frame.position.tolist() == [2]


@pytest.mark.parametrize(("ending", "answer", "written"), [("17", "42", "42"), ("17", "x", " x"), ("is", "42", " 42")])
def test_a_digit_after_a_digit_gets_no_space(ending, answer, written, model):
    pair, plain = [(f"From 1732 to {ending}", f"From 1701 to {ending}")], ml.Prompt("{question}", chat=False)
    ids = model.tokenizer.encode(written, add_special_tokens=False)
    by_text, by_ids = (
        ml.trace(model, pair, metric="answer_logprob", answers=[(own, own)], prompt=plain) for own in (answer, ids)
    )
    pd.testing.assert_frame_equal(by_text.frame, by_ids.frame)


def test_a_supplied_digit_after_a_digit_gets_no_space(model):
    asked = [ml.Question(f"From 1732 to {ending}", response="42") for ending in ("17", "the")]
    tokens = ml.capture(model, asked, prompt=ml.Prompt("{question}", chat=False)).tokens
    assert tokens.groupby("row").token.agg("".join).tolist() == ["42", " 42"]


def test_padded_answers_are_scored_without_their_pads(model):
    pad = model.tokenizer.pad_token_id
    plain, padded = (
        ml.trace(model, ID_PAIRS[:1], metric="answer_logprob", answers=[answers]).frame
        for answers in (([7], [8, 9, 10]), ([7, pad, pad], [8, 9, 10]))
    )
    pd.testing.assert_frame_equal(plain, padded)


def test_the_device_is_waited_for_once_a_batch_and_not_once_a_pair(model, monkeypatch):
    waits = []

    def counted(name):
        original = getattr(torch.Tensor, name)

        def call(*args):
            waits.append("intervene" in Path(sys._getframe(1).f_code.co_filename).parent.name)
            return original(*args)

        return call

    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(name))

    def count(n):
        pairs = [(f"What is {number}?", f"Who is {number}?") for number in range(n)]
        asked, options = [question for question, _ in pairs], {"prompt": BARE}
        waits.clear()
        for method in ("patch", "attribution", "direct"):
            ml.trace(model, pairs, "neuron", layers=1, method=method, metric=lambda x, _: x[:, 0], **options)
        ml.patch_sweep(model, pairs, alphas=[1], metric="kl", **options)
        ml.steer_sweep(model, asked, torch.ones(32), 1, n_random=1, **options)
        ml.ablate(model, asked, ml.Site("head", 1, 0), n_random=1, max_new_tokens=1, **options)
        return sum(waits)

    assert 0 < count(2) == count(7)


@pytest.mark.parametrize("position", ["subject", "last", -5])
def test_a_trace_of_an_edited_model_equals_hooks(position, model, oracle):
    """Five from the end lies in the common opening, and at another token on each side."""
    source, target, aligned, _ = ALIGNED[1]
    source, target, sites = torch.tensor(source), torch.tensor(target), Sites(oracle)

    def doubled(tokens):
        at = {"subject": -3, "last": -1}.get(position, position) % len(tokens)
        return "resid_post", 0, lambda own: own[at].mul_(2)

    edited = ml.edit(model, {ml.Site("resid_post", 0, position=position): lambda x: 2 * x})
    for row in ml.trace(edited, [(source, target)], "head", layers=1, positions="all").frame.itertuples():
        seen = []
        sites.run(source, doubled(source), ("head", 1, seen.append))
        columns = sites.columns("head", row.unit, 32)

        def patch(own, seen=seen, columns=columns):
            own[list(aligned), columns] = seen[0][list(aligned.values()), columns]

        assert row.value == pytest.approx(entropy(sites.run(target, doubled(target), ("head", 1, patch))[-1]), abs=1e-4)
