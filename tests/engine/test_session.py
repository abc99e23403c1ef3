import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.backends.bridge import BridgeDriver
from metalocus.capturing.session import Session
from metalocus.engine import budget, plain
from metalocus.engine.decoding import TreeDecoder
from metalocus.engine.edits import Edit, Keep, Text, Trial
from metalocus.engine.metrics import LOGITS, Metric
from metalocus.engine.routes import Route, Router
from metalocus.sites import hook_name
from tests.oracle import Oracle, Sites
from tests.parity import COMPONENTS, ID_PAIRS, QUESTIONS, assert_capture_is_exact

BARE = ml.Prompt()
TOKENS = np.array([5, 9, 20, 31, 40, 44], dtype=np.int32)
places = st.tuples(st.sampled_from(COMPONENTS), st.integers(0, 2), st.integers(0, 5), st.integers(1, 3))


@settings(max_examples=25)
@given(st.lists(places, min_size=1, max_size=4))
def test_any_edits_together_equal_hooks_in_a_trial_and_in_a_text(model, oracle, chosen):
    session, edits, visits = Session(model, BARE), [], []
    for number, (component, layer, start, count) in enumerate(chosen):
        tokens = range(start, min(start + count, len(TOKENS)))
        value = torch.randn(
            len(tokens), session.backend.width(component, layer), generator=torch.Generator().manual_seed(number)
        )
        edits.append(Edit(component, layer, tokens, value, adds=True))
        visits.append((component, layer, lambda own, t=tokens, v=value: own[t.start : t.stop].add_(v)))
    batch = session.run([Text.kept_from(TOKENS, 0), Text(TOKENS, edits)], Keep(editable_from=0))
    expected = Sites(oracle).run(torch.tensor(TOKENS).long(), *visits)[-1].float()
    for logits in batch.measure([Trial(0, edits), Trial(1)], LOGITS):
        torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("parts", "whole"), [("head", "attn_out"), ("neuron", "mlp_out")])
def test_patching_every_unit_equals_patching_their_output(parts, whole, model):
    session, hooks = Session(model, BARE), [hook_name(parts, 1), hook_name(whole, 1)]
    batch = session.run([Text.kept_from(side.numpy(), 2) for side in ID_PAIRS[0]], Keep(hooks, editable_from=1))
    by_unit = batch.kept(hooks[0], 0).chunk(session.backend.n_units(parts, 1), dim=1)
    each = [Edit(parts, 1, range(2, 6), value, [unit]) for unit, value in enumerate(by_unit)]
    together = Edit(whole, 1, range(2, 6), batch.kept(hooks[1], 0))
    one, other, neither = batch.measure([Trial(1, each), Trial(1, [together]), Trial(1)], LOGITS)
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)
    assert (one - neither).abs().max() > 0.01


def test_an_edit_recomputes_only_later_tokens_in_later_blocks(model, monkeypatch):
    batch, sizes, block = (
        Session(model, BARE).run([Text.kept_from(TOKENS, 0)], Keep(editable_from=0)),
        [],
        BridgeDriver.block,
    )
    monkeypatch.setattr(
        BridgeDriver, "block", lambda self, at, x, *rest: sizes.append((at, len(x))) or block(self, at, x, *rest)
    )
    batch.measure([Trial(0, [Edit("mlp_out", 1, range(3, 4), torch.ones(1, 32))])], LOGITS)
    assert sizes == [(1, 1), (2, 3), (2, 1)]  # in the last block, only the token that is read goes past attention


def test_gradients_equal_finite_differences(model):
    batch = Session(model, BARE).run([Text.kept_from(TOKENS, 0)], Keep(editable_from=0))
    step, metric = Edit("head", 0, range(2, 4), torch.ones(2, 32)), Metric(lambda logits, _: logits[:, 7])
    with torch.inference_mode():
        ((_, (gradient,)),) = batch.gradients([Trial(0)], [[step]], metric)
    up, down = batch.measure([Trial(0, batch.scaled([step], size)) for size in (0.002, -0.002)], metric)
    assert gradient.sum().item() == pytest.approx((up - down).item() / 0.004, rel=0.02)


def test_a_place_that_reaches_nothing_has_no_gradient_also_under_frozen_weights(folder):
    model = ml.load_model(folder("qwen2"))
    model.original_model.requires_grad_(False)
    batch = Session(model, BARE).run([Text.kept_from(TOKENS, 0)], Keep(editable_from=0))
    place = Edit("mlp_out", 2, range(2, 3), torch.ones(1, 32))
    ((_, (gradient,)),) = batch.gradients([Trial(0)], [[place]], Metric(lambda logits, _: logits[:, 7]))
    assert not gradient.any()


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_rows_join_and_leave_while_others_decode(family, folder):
    model = ml.load_model(folder(family))
    alone, session = ml.capture(model, QUESTIONS, max_new_tokens=9), Session(model, None)
    generation, answers, streamed = session.generate(), [], {}
    for tokens in session.text.encode(QUESTIONS):
        answers += generation.add(session.run([Text(tokens)], Keep(room=9)), 9)
        for _, (answer, token) in zip(range(3), generation, strict=False):
            streamed.setdefault(answer, []).append(token)
    cancelled = next(answer for answer in answers if answer.stop is None)
    cancelled.cancel()
    for answer, token in generation:
        streamed.setdefault(answer, []).append(token)
    for answer, expected in zip(answers, alone.column("token_ids"), strict=True):
        assert streamed[answer] == answer.token_ids == expected.tolist()[: len(answer.token_ids)]
        assert (len(answer.token_ids) < len(expected)) == (answer is cancelled)


@pytest.mark.parametrize("family", ["qwen2", "mistral-window"])
def test_a_long_prompt_goes_in_strides(family, folder, monkeypatch):
    monkeypatch.setattr(plain, "STRIDE", 16)
    long = [" ".join(QUESTIONS), QUESTIONS[4]]
    assert_capture_is_exact(ml.load_model(folder(family)), Oracle(folder(family)), BARE, long, 2, token_budget=64)


def test_long_answers_share_a_batch_unless_the_user_or_the_models_size_forbids(model):
    def rows(session, room):
        return len(session.batches(range(500), [20 + room] * 500, room=room)[0])

    usual, given, large = Session(model, BARE), Session(model, BARE, 4096), Session(model, BARE)
    large.backend.n_layers = 10**4
    assert rows(usual, 16) == rows(given, 16) == 4096 // 36
    assert rows(usual, 256) >= 32
    assert rows(given, 256) == rows(large, 256) == 4096 // 276


def test_a_family_that_fails_the_self_check_takes_the_next_route(folder, monkeypatch):
    model = ml.load_model(folder("qwen2"))
    attention = type(model.blocks[0].attn.original_component)  # the bridge's own pass never calls this
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args, **kwargs: (1.01 * forward(*args, **kwargs)[0], None))
    assert Router(Backend(model)).choose([], 8) is Route.CACHED


def test_threads_wait_for_one_another(folder):
    model = ml.load_model(folder("gpt2"))
    jobs = [
        lambda: ml.capture(model, QUESTIONS, max_new_tokens=4).frame.entropy,
        lambda: ml.trace(model, ID_PAIRS, "head", method="attribution").frame.value,
        lambda: ml.patch_sweep(model, [QUESTIONS[:2]], controls=()).frame.entropy,
    ]
    expected, before = [job() for job in jobs], model(ID_PAIRS[0][0][None])
    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(pool.map(lambda job: job(), jobs * 3), expected * 3, strict=True):
            assert np.allclose(found, wanted, atol=1e-5)
    assert torch.equal(model(ID_PAIRS[0][0][None]), before)


def test_in_bfloat16_an_edit_that_changes_nothing_changes_nothing():
    model = ml.load_model("openai-community/gpt2", dtype="bfloat16")
    pairs, options = [(question, question) for question in QUESTIONS[:3]], {"controls": (), "prompt": BARE}
    frame = ml.patch_sweep(model, pairs, layers=[2, 9], alphas=[0, 1], **options).frame
    assert (frame.entropy - frame.baseline_entropy).abs().max() < 1e-4
    real_edits = ml.trace(model, [QUESTIONS[1:3], QUESTIONS[2:4]], layers=[2], prompt=BARE)
    assert 1e-3 < real_edits.data.noise < 0.5


def test_autocast_changes_no_number(model):
    expected = ml.capture(model, QUESTIONS).frame.entropy
    with torch.autocast("cpu"):
        assert ml.capture(model, QUESTIONS).frame.entropy.tolist() == expected.tolist()


def test_windows_words_for_no_memory_shrink_the_batch(model):
    def work(part):
        if len(part) > 1:
            raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")
        return part

    assert list(Session(model, BARE).attempt([1, 2], work)) == [[1], [2]]


def test_one_error_halves_the_batch_once_and_it_grows_back(model):
    session, failures = Session(model, BARE), [torch.OutOfMemoryError()]

    def work(part):
        if failures:
            raise failures.pop()
        return len(part)

    assert [list(session.attempt(list(range(16)), work)) for _ in range(2)] == [[8, 8], [16]]
    assert session.budget == 4096


def test_a_gpus_budget_follows_free_memory_and_the_real_size_of_keys_and_values(monkeypatch):
    def tokens(free_gb, n_kv_heads):
        """For Qwen2.5-7B's shape in bfloat16, which leaves about 8 GB of a 24 GB card."""
        monkeypatch.setattr(budget, "free_memory", lambda _: free_gb * 10**9)
        card = SimpleNamespace(n_layers=28, n_heads=28, n_kv_heads=n_kv_heads, d_head=128, d_model=3584)
        card.device, card.dtype = torch.device("cuda"), torch.bfloat16
        card.key_value_bytes = Backend.key_value_bytes.fget(card)
        return budget.Budget(card, None).tokens

    assert tokens(60, 4) > tokens(8, 4) > budget.USUAL > tokens(8, 28) > tokens(1, 28)


def test_of_two_overwrites_the_later_stands_and_additions_come_after_both(model):
    session, hook = Session(model, BARE), hook_name("head", 1)

    def edit(tokens, value, units=None, adds=False):
        return Edit("head", 1, tokens, torch.full((1, 8 if units else 32), float(value)), units, adds)

    edits = [edit(range(5, 6), 10, adds=True), edit(range(6), 1, [0]), edit(range(4, 6), 2), edit(range(5, 6), 3, [1])]
    kept = session.run([Text(TOKENS, edits, kept=[3, 4, 5])], Keep([hook])).kept(hook, 0)
    assert (kept[0, 0], kept[1, ::8].tolist(), kept[2, ::8].tolist()) == (1, [2, 2, 2, 2], [12, 13, 12, 12])


@pytest.mark.parametrize("copies", [True, False], ids=["a copy of the prefix in each row", "one prefix for all rows"])
def test_decoding_equals_transformers_however_the_prefix_is_held(copies, model, oracle, monkeypatch):
    monkeypatch.setattr(TreeDecoder, "_is_quicker_to_copy", lambda *_: copies)
    assert_capture_is_exact(model, oracle, None, QUESTIONS[:4], new_tokens=20)


def test_importing_and_running_leave_the_environment_alone():
    code = "import os, metalocus.backends.kernels as k; k._onednn_is_ready(); "
    code += "print([name for name in os.environ if 'CAPAC' in name])"
    clean = {name: value for name, value in os.environ.items() if "CAPAC" not in name}
    assert subprocess.run([sys.executable, "-c", code], env=clean, capture_output=True, text=True).stdout == "[]\n"
