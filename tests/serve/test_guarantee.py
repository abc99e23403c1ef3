"""What `certified` means, when words may go out, and what the fallback hears."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from scipy.stats import chisquare

import metalocus as ml
from metalocus.abstain.live import Live
from metalocus.abstain.scores import METHODS
from metalocus.engine.lanes import Lanes
from metalocus.engine.sampling import Sampler
from metalocus.serve.listening import reserve
from metalocus.serve.settings import Settings
from metalocus.study.folder import open_abstainer, open_drift
from tests.serve.servers import Larger, in_a_thread, until

SYSTEM = {"role": "system", "content": "Answer in French."}
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def words(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


@pytest.mark.parametrize("method", METHODS)
def test_scores_are_those_of_a_cache_whatever_else_is_in_the_batch(method, fitted, model, calibration):
    abstainer, frame = fitted(method), calibration.frame[:24]
    with in_a_thread(model, abstainer, max_batch=5) as server, ThreadPoolExecutor(8) as pool:
        noise = [pool.submit(server.ask, "Why? " * n, temperature=1.5, max_tokens=30, before=TURNS) for n in (1, 9)]
        replies = list(pool.map(server.ask, frame.question))
        assert not any(reply.result().metalocus["certified"] for reply in noise)
    assert [reply.metalocus["score"] for reply in replies] == pytest.approx(abstainer.score(calibration[:24]), abs=1e-3)
    given = frame.answer.where(~abstainer.abstains(calibration[:24]), "I don't know.")
    assert list(map(words, replies)) == given.tolist()
    assert all(reply.metalocus["certified"] for reply in replies)


@pytest.mark.parametrize("method", ["probe", "answer_probe"])
def test_a_request_is_certified_unless_it_changes_what_was_calibrated(method, fitted, model, calibration):
    frame = calibration.frame
    ends = frame[(frame.stop == "end_of_turn") & (frame.answer.str.len() > 3)].iloc[0]
    cut = frame[frame.stop == "length"].iloc[0]
    same = [
        {"temperature": 0, "top_p": 0.5, "n": 1, "seed": 3, "user": "someone", "tools": []},
        {"max_tokens": 100},
        {"max_completion_tokens": int(ends.answer_tokens)},
        {"stop": ["never said"]},
        {"before": [{"role": "system", "content": "Be brief."}]},
    ]
    other = [
        {"temperature": 0.7},
        {"presence_penalty": 1},
        {"max_tokens": int(ends.answer_tokens) - 1},
        {"stop": ends.answer[2:], "max_tokens": 50},
        {"before": [SYSTEM]},
        {"before": TURNS},
        {"before": TURNS[:1]},
        {"extra_body": {"metalocus": {"context": "A passage."}}},
    ]
    with in_a_thread(model, fitted(method, threshold=1e9)) as server:
        for options in same:
            reply = server.ask(ends.question, **options)
            assert (words(reply), reply.choices[0].finish_reason) == (ends.answer, "stop")
            assert reply.metalocus["certified"]
        for options in other:
            verdict = server.ask(ends.question, **options).metalocus
            assert not verdict["certified"]
            assert verdict["reason"]
        for stream in (False, True):
            assert words(server.ask(ends.question, stop=ends.answer[2:], stream=stream)) == ends.answer[:2]
        short, usual, longer = (server.ask(cut.question, max_tokens=n) for n in (2, 8, 12))
    assert [reply.metalocus["certified"] for reply in (short, usual, longer)] == [False, True, False]
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (2, "length")
    assert short.metalocus["score"] == pytest.approx(usual.metalocus["score"], abs=1e-3)


def test_only_the_forms_of_calibration_are_certified(model, fitted):
    asked = [ml.Question(f"What is {i}?", history=[SYSTEM, *TURNS], known=i % 2 == 0) for i in range(12)]
    abstainer = ml.fit_abstainer(ml.capture(model, asked, max_new_tokens=1), "entropy", coverage=0.5)
    forms = [[SYSTEM, *TURNS, *TURNS], [SYSTEM], TURNS, [], [SYSTEM | {"content": "Other"}, *TURNS]]
    assert [abstainer.was_calibrated_for(ml.Question("Who?", history=own)) for own in forms] == [True] + [False] * 4
    with in_a_thread(model, abstainer) as server:
        assert server.ask("Who?", before=forms[0]).metalocus.keys() == {"decision", "score", "probability", "certified"}
        assert not server.ask("Who?", before=forms[0]).metalocus["certified"]  # it has no certificate


def test_supplied_answers_or_one_odd_question_calibrate_no_other_form(model):
    asked = [ml.Question(f"What is {i}?", response="It", known=i % 2 == 0) for i in range(30)]
    cache = ml.capture(model, [*asked, ml.Question("Who?", known=True)], max_new_tokens=1)
    assert not ml.fit_abstainer(cache, "entropy", coverage=0.5).was_calibrated_for(ml.Question("Why?"))


@pytest.mark.parametrize(("method", "decodes"), [("probe", False), ("answer_probe", True)])
def test_no_word_of_a_withheld_answer_goes_out(method, decodes, fitted, model):
    with in_a_thread(model, fitted(method, threshold=-1e9), abstention="Pass.") as server:
        assert {words(server.ask(f"What is {n}?", stream=True)) for n in range(5)} == {"Pass."}
        assert (server.metric("metalocus_decoded_tokens_total") > 0) == decodes


def test_sampling_follows_the_distribution_and_its_seed(fitted, model):
    logits, sampler = torch.tensor([2.0, 1, 0, -1]), Sampler(temperature=2, top_p=0.8, rng=np.random.default_rng(0))
    counts = np.bincount([sampler.choose(logits, []) for _ in range(2000)], minlength=4)
    assert counts[3] == 0
    assert chisquare(counts[:3], 2000 * (logits[:3].double() / 2).softmax(0)).pvalue > 0.01
    assert Sampler(frequency_penalty=0.6).choose(logits, [0, 0]) == 1
    with in_a_thread(model, fitted("entropy", threshold=1e9)) as server:
        first, again, other = (words(server.ask("Who?", temperature=2, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_the_fallback_hears_the_callers_words_and_only_the_operators_key(fitted, model, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "unrelated-secret")
    with Larger() as larger, in_a_thread(model, fitted("probe", threshold=-1e9), fallback=larger.url) as server:
        reply = server.ask("Who?", before=[SYSTEM], max_tokens=5, extra_body={"base_url": "ignored"})
        assert words(server.ask("Why?", stream=True)) == "big: Why?"
    assert (words(reply), reply.model, reply.choices[0].finish_reason) == ("big: Who?", "big", "length")
    assert (reply.metalocus["decision"], reply.metalocus["certified"], reply.usage.total_tokens) == (
        "escalated",
        False,
        7,
    )
    headers, body = larger.heard[0]
    assert body == {"model": "any", "messages": [SYSTEM, {"role": "user", "content": "Who?"}], "max_tokens": 5}
    assert "secret" not in str(headers)


def test_a_fallback_that_fails_leaves_an_abstention_that_says_why(fitted, model):
    causes = {"slow": "within 2 s", "error": "500", "redirect": "307", "dies": "broke off"}
    causes |= dict.fromkeys(("garbage", "empty"), "not a chat completion")
    withholds = fitted("probe", threshold=-1e9)
    with Larger() as larger, in_a_thread(model, withholds, fallback=larger.url, fallback_timeout=2) as server:
        for question, cause in causes.items():
            reply = server.ask(question)
            assert (words(reply), reply.metalocus["decision"]) == ("I don't know.", "abstained")
            assert cause in reply.metalocus["reason"]
        assert server.metric("metalocus_fallback_failures_total") == len(larger.heard) == len(causes)


def test_a_full_queue_answers_429_and_then_recovers(fitted, model):
    withholds, small = fitted("probe", threshold=-1e9), {"max_batch": 1, "max_queue": 2, "max_prompt_tokens": 60}
    with Larger() as larger, in_a_thread(model, withholds, fallback=larger.url, **small) as server:
        with ThreadPoolExecutor(3) as pool:
            held = [pool.submit(server.ask, "slow") for _ in range(3)]
            until(lambda: len(larger.heard) == 3)
            with pytest.raises(openai.RateLimitError) as refused:
                server.ask("Who?")
            larger.may_answer.set()
        assert refused.value.response.headers["retry-after"]
        assert {words(reply.result()) for reply in held} == {"big: slow"}
        with pytest.raises(openai.BadRequestError, match="the limit is 60"):
            server.ask("x " * 60)


def test_requests_join_a_running_batch_in_groups(fitted, model, calibration, monkeypatch):
    steps, admit, advance = [], Live.admit, Live.advance

    def noted(step, name):
        return lambda live, *args: (steps.append(name if live._open else "start"), step(live, *args))

    monkeypatch.setattr(Live, "admit", noted(admit, "join"))
    monkeypatch.setattr(Live, "advance", noted(advance, "token"))
    with in_a_thread(model, fitted("entropy", threshold=1e9)) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: server.ask(calibration.frame.question[n], max_tokens=5 + n), range(24)))
    before_joins = {tuple(steps[at - 3 : at]) for at, step in enumerate(steps) if step == "join"}
    assert before_joins == {("token",) * 3}


def test_a_failed_step_fails_its_requests_and_not_the_server(fitted, model, calibration, monkeypatch):
    question = calibration.frame.query("answer_tokens > 2").question.iloc[0]
    with in_a_thread(model, fitted("entropy", threshold=1e9)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Lanes, "step", lambda *_: 1 / 0)
            for stream in (False, True):
                with pytest.raises(openai.APIError, match="The model failed"):
                    words(server.ask(question, stream=stream))
        assert server.ask(question).metalocus["decision"] == "answered"


def test_the_drift_alarm_reaches_the_metrics(fitted, model, calibration):
    with in_a_thread(model, fitted("entropy", threshold=-1e9)) as server:
        for question in calibration.frame.question[:40]:
            server.ask(question)
        assert server.metric("metalocus_drift_alarm") == 0
        for number in range(60):
            server.ask(f"Which river flows through Budapest, and who composed opera {number} about it?")
        assert server.metric("metalocus_drift_alarm") == 1


def test_a_format_1_run_is_served_and_shows_the_model_a_history(model):
    run = Path(__file__).parents[1] / "fixtures/format-1"
    abstainer, cache = open_abstainer(run, None), ml.Cache.open(run / "cache")
    with pytest.raises(ml.MetalocusError, match="format 1"):
        abstainer.drift()
    with in_a_thread(model, abstainer, drift=open_drift(run, abstainer)) as server:
        bare, longer = (server.ask(cache.questions[0].text, before=before) for before in ([], TURNS))
    assert bare.metalocus["score"] == pytest.approx(abstainer.score(cache)[0], abs=1e-3)
    assert longer.usage.prompt_tokens > bare.usage.prompt_tokens


def test_an_open_address_needs_a_key_or_the_operators_word():
    with pytest.raises(ml.MetalocusError, match="METALOCUS_API_KEY"):
        Settings().check_exposure("0.0.0.0", no_auth=False)
    Settings(api_key="k").check_exposure("0.0.0.0", no_auth=False)
    Settings().check_exposure("0.0.0.0", no_auth=True)
    with reserve("127.0.0.1", 0, Settings(), no_auth=False) as taken:
        taken.listen()
        with pytest.raises(ml.MetalocusError, match="another --host or --port"):
            reserve(*taken.getsockname(), Settings(), no_auth=False)


@pytest.mark.parametrize("bad", [{"fallback": "localhost"}, {"max_batch": 0}, {"fallback_model": "big"}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ml.MetalocusError, match=f"--{next(iter(bad)).replace('_', '-')}"):
        Settings(**bad)
