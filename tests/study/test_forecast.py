import pytest

import metalocus as ml
from metalocus.capturing.capture import observer_in, session_in
from metalocus.study import forecast


@pytest.fixture
def planned(model, monkeypatch):
    """A forecast for a machine so slow that the model's arithmetic is all that counts."""

    def plan(n=100, speed=1e4, opening="", limit=16, n_pairs=0, n_traced=0, n_workers=1):
        monkeypatch.setattr(forecast, "operations_a_second", lambda _: speed)
        observer = observer_in(None, session_in(None, model, ml.Prompt(), None, None), limit, [], None, None)
        questions = [ml.Question(f"{opening}{number} is what?") for number in range(n)]
        return forecast.Forecast(observer, questions, n_pairs, [1], n_traced, n_workers)

    return plan


def test_it_follows_the_machines_speed_and_the_work(planned):
    usual = planned().seconds()
    assert planned(speed=2e4).seconds() == pytest.approx(usual / 2, rel=0.01)
    assert planned(n_workers=4).seconds() == pytest.approx(usual / 4, rel=0.01)
    assert planned(n=200).seconds() == pytest.approx(2 * usual, rel=0.1)
    assert usual < planned(limit=64).seconds()
    assert usual < planned(n_pairs=20).seconds() < planned(n_pairs=20, n_traced=20).seconds()


def test_an_opening_that_all_questions_share_counts_once(planned):
    assert planned(opening="Say now what this one: ").seconds() == pytest.approx(planned().seconds(), rel=0.05)


@pytest.mark.parametrize(
    ("seconds", "words"), [(20, "14 to 30 seconds"), (100, "70 seconds to 2 minutes"), (400, "5 to 10 minutes")]
)
def test_it_gives_a_range(seconds, words, planned, monkeypatch):
    monkeypatch.setattr(forecast.Forecast, "seconds", lambda _: seconds)
    assert f"roughly {words} here" in str(planned())
