"""The two traces of a run: where in the stream the effect travels, and which heads bring it to the last token."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from metalocus.capturing.session import Session
from metalocus.intervene.cells import Grid, TokenGroup
from metalocus.intervene.metrics import ENTROPY, LOGIT_DIFF, PairMetric
from metalocus.intervene.pairs import Pairs
from metalocus.intervene.runner import Runner
from metalocus.intervene.token_pairs import TokenPair, encode_pairs
from metalocus.intervene.trace import attention_patterns, measure_cells
from metalocus.intervene.trace_data import PairTrace, TraceData
from metalocus.intervene.trace_result import Trace
from metalocus.text.align import Subject
from metalocus.views.attention import Folded
from metalocus.workers import Workers

USUAL_TRACED = 30


def trace_stream(workers: Workers, session: Session, pairs: Pairs, seed: int) -> Trace:
    """At the whole subject, its last token and the prompt's last. The time that this saves goes into more pairs."""
    encoded, metric = _pairs_and_metric(session, pairs)
    grid = Grid.of(session.backend, encoded, "resid_post", "all", ["differing", "subject", "last"])
    return Trace(measure_cells(Runner(session, workers), encoded, metric, grid, "patch", seed=seed))


def trace_heads(workers: Workers, session: Session, pairs: Pairs, seed: int) -> Trace:
    encoded, metric = _pairs_and_metric(session, pairs)
    grid = Grid.of(session.backend, encoded, "head", "all", "last")
    data = measure_cells(Runner(session, workers), encoded, metric, grid, "patch", seed=seed)
    return Trace(data, attention_patterns(session, encoded, grid) if workers.leads else [])


def _pairs_and_metric(session: Session, pairs: Pairs) -> tuple[list[TokenPair], PairMetric]:
    """The gold answers' logit difference, if most pairs have two that begin differently, and else entropy.

    A pair's gap in entropy often has the other sign than the mean's, so a trace of it needs several times the pairs.
    """
    encoded = encode_pairs(session, pairs)
    both = [pair.answers for pair in encoded]
    n_telling = sum(source is not None and target is not None and source[0] != target[0] for source, target in both)
    return encoded, LOGIT_DIFF if 2 * n_telling > len(encoded) else ENTROPY


def pack_trace(trace: Trace) -> tuple[pd.DataFrame, Any]:
    """The table holds every pair's changes, then each side's attention patterns, as flat lists."""
    data = trace.data
    arrays = [*(pair.changes for pair in data.pairs), *(side.patterns.round(3) for side in trace.patterns)]
    about = {
        "trace": {field.name: getattr(data, field.name) for field in fields(data) if field.name != "pairs"},
        "pairs": list(map(_pack_pair, data.pairs)),
        "patterns": [asdict(side) | {"patterns": side.patterns.shape} for side in trace.patterns],
    }
    return pd.DataFrame({"values": [array.ravel().astype(np.float32) for array in arrays]}), about


def _pack_pair(pair: PairTrace) -> dict[str, Any]:
    groups = [{"position": own.position, "token": own.token, "changeable": own.changeable} for own in pair.groups]
    packed = asdict(pair) | {"changes": pair.changes.shape, "groups": groups}
    return {"spots" if name == "groups" else name: value for name, value in packed.items()}


def unpack_trace(frame: pd.DataFrame, about: Any, _seed: int) -> Trace:
    arrays = iter(frame["values"])
    pairs = [
        PairTrace(
            **{name: pair[name] for name in ("number", "unit", "source", "target", "tokens")},
            subject=Subject(pair["subject"]["length"], tuple(pair["subject"]["differing"])),
            groups=[TokenGroup(own["position"], own["token"], own["changeable"]) for own in pair["spots"]],
            changes=next(arrays).reshape(pair["changes"]),
        )
        for pair in about["pairs"]
    ]
    patterns = [
        Folded(side["question"], side["tokens"], side["heads"], next(arrays).reshape(side["patterns"]))
        for side in about["patterns"]
    ]
    return Trace(TraceData(**about["trace"], pairs=pairs), patterns)
