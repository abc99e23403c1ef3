"""Whatever is passed for any argument, a call works or raises a MetalocusError."""

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch

import metalocus as ml
from tests import synthetic

CACHE = synthetic.cache(np.arange(12) % 2 == 0)
ODD = [
    *(3, -1, 2.5, 10**30, float("nan"), True, None, pd.NA, b"ab", "\0", object(), len, str, {"a": 1}, {1, 2}, [], [[]]),
    *([None], [[1], [2, 3]], [[1, 2]] * 12, [{}] * 12, ("a", 3), slice("a"), slice(0, 5, 0), iter([1])),
    *(np.array(3), np.zeros((2, 2)), torch.ones(2), torch.tensor(1), pd.Series(["a", "b"]), pd.DataFrame({"a": [1]})),
]


@pytest.fixture(scope="module")
def calls(model):
    live = ml.capture(model, list("abcdef"), prompt=ml.Prompt(), max_new_tokens=1).relabel([True, False] * 3)
    abstainer = ml.fit_abstainer(live, "entropy")
    capturing = {"model": model, "questions": ["Who?"], "prompt": ml.Prompt(), "path": None, "max_new_tokens": 1}
    return {
        "capture": (ml.capture, capturing | {"hooks": (), "token_budget": None}),
        "open": (ml.Cache.open, {"path": None}),
        "regrade": (ml.Cache.regrade, {"path": None}),
        "index": (CACHE.__getitem__, {"selection": 0}),
        "resid": (CACHE.resid, {"layer": 0, "position": "prompt"}),
        "direction": (CACHE.direction, {"layer": 0}),
        "split": (CACHE.split, {"size": 0.5, "seed": 0}),
        "balanced": (CACHE.balanced, {"n": 2, "seed": 0}),
        "relabel": (CACHE.relabel, {"labels": "known", "names": ("a", "b")}),
        "score": (abstainer.score, {"cache": live}),
        "probability": (abstainer.probability, {"cache": live}),
        "evaluate": (ml.fit_abstainer(CACHE[:6], "entropy").evaluate, {"cache": CACHE[6:], "seed": 0}),
        "answer": (abstainer.answer, {"model": model, "questions": ["Who?"], "token_budget": None}),
        "save": (abstainer.save, {"path": None}),
        "load": (ml.Abstainer.load, {"path": None}),
        "report": (ml.report, {"cache": live, "path": None, "model": 3, "pairs": None, "seed": 0}),
        "report's model": (lambda model: ml.report(live, "r.html", model=model, pairs=[("a", "b")]), {"model": None}),
        "report's pairs": (lambda pairs: ml.report(live, "r.html", model=3, pairs=pairs), {"pairs": None}),
    }


@pytest.mark.filterwarnings("ignore")
def test_no_argument_gives_a_raw_traceback(calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = []
    for name, (call, usual) in calls.items():
        for argument, value in ((argument, value) for argument in usual for value in ODD):
            try:
                with suppress(ml.MetalocusError):
                    call(**usual | {argument: value})
            except Exception as error:
                raw.append(f"{name}({argument}={value!r}): {error!r}")
    assert not raw, "\n".join(raw)


def test_the_message_names_the_argument(model):
    with pytest.raises(ml.MetalocusError, match="hooks takes names"):
        ml.capture(model, ["Who?"], hooks=3)
    with pytest.raises(ml.MetalocusError, match="names must be two"):
        CACHE.relabel("known", names=3)


def test_a_missing_value_does_not_depend_on_the_other_rows(model):
    questions = [ml.Question("a", ["x"], "kind", "1", {"note": "n"}, group="g"), ml.Question("b", extra={"note": None})]
    cache = ml.capture(model, [*questions, *"cdef"], prompt=ml.Prompt(), max_new_tokens=1)
    for frame in (cache.frame, cache[1:].frame):
        assert frame.gold.dtype == frame.category.dtype == frame.id.dtype == cache.frame.group.dtype
        assert np.isnan([frame[name].iloc[-1] for name in ("category", "gold", "id", "note")]).all()
        assert not any(value is None for value in frame.astype(object).to_numpy().ravel())
    with warnings.catch_warnings(action="ignore"):
        labelled = cache.relabel([True, False] * 3)
        none, some = (ml.fit_abstainer(labelled, "entropy", coverage=c).answer(model, list("abcdef")) for c in (0, 0.5))
    assert none.answer.dtype == some.answer.dtype == cache.frame.gold.dtype
    assert np.isnan([*none.answer, *some.answer[some.abstained]]).all()
