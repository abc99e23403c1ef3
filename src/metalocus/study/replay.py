"""The stages of a study that need the model. A run stores each, to resume from and to remake its report without it.

A new stage is a field of `Replay` with a default, a row of `STAGES`, and a call of `stages.run` in `intervene`.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metalocus.analysis.locality import head_locality
from metalocus.cache.cache import NAMES, Cache
from metalocus.capturing.attention import CHOSEN, most_heads, show_attention
from metalocus.capturing.session import Session
from metalocus.errors import warn
from metalocus.intervene.arguments import session_for
from metalocus.intervene.pairs import Pairs, find_pairs
from metalocus.intervene.patch import ALPHAS, patch_with
from metalocus.intervene.patch_finding import CONTROLS
from metalocus.intervene.patch_result import PatchSweep, summarise
from metalocus.intervene.trace import MOST_WEIGHTS
from metalocus.intervene.trace_result import Trace
from metalocus.study.experiments import attempt
from metalocus.study.stages import Plan, Stage, Stages, read_stages
from metalocus.study.tracing import USUAL_TRACED, pack_trace, trace_heads, trace_stream, unpack_trace
from metalocus.views.attention import Folded
from metalocus.workers import Workers

NOT_TRACED = "No trace was made. It needs the model, and --trace-pairs above 0."


@dataclass(frozen=True)
class Replay:
    """Each stage's result, or the reason why there is none."""

    patch: PatchSweep | str = "No patching was stored here. `metalocus run` does it."
    heads: list[Folded] = field(default_factory=list)
    stream: Trace | str = NOT_TRACED
    carriers: Trace | str = NOT_TRACED

    @classmethod
    def load(cls, folder: Path) -> tuple["Replay", Plan | None]:
        results, plan = read_stages(folder, STAGES)
        return cls(**results), plan


def _pack_patch(patch: PatchSweep) -> tuple[pd.DataFrame, Any]:
    return patch.frame, {"pairs": patch.pairs.to_dict("list"), "notes": patch.notes}


def _unpack_patch(frame: pd.DataFrame, about: Any, seed: int) -> PatchSweep:
    return summarise(frame, pd.DataFrame(about["pairs"]), CONTROLS, NAMES, about["notes"], seed)


def _pack_heads(heads: list[Folded]) -> tuple[pd.DataFrame, Any]:
    weights = [side.patterns.round(4).ravel().astype(np.float32) for side in heads]
    return pd.DataFrame({"weights": weights}), [asdict(side) | {"patterns": None} for side in heads]


def _unpack_heads(frame: pd.DataFrame, about: Any, _seed: int) -> list[Folded]:
    return [
        Folded(side["question"], side["tokens"], side["heads"], np.reshape(weights, (-1, *[len(side["tokens"])] * 2)))
        for side, weights in zip(about, frame["weights"], strict=True)
    ]


STAGES = {
    "patch": Stage("replay.parquet", _pack_patch, _unpack_patch),
    "heads": Stage("heads.parquet", _pack_heads, _unpack_heads),
    "stream": Stage("trace-stream.parquet", pack_trace, unpack_trace),
    "carriers": Stage("trace-heads.parquet", pack_trace, unpack_trace),
}


def intervene(
    model: Any,
    cache: Cache,
    *,
    workers: Workers,
    pairs: Pairs | int,
    layers: object = None,
    n_traced: int = USUAL_TRACED,
    seed: int = 0,
    token_budget: int | None = None,
    folder: Path | None = None,
    plan: Plan | None = None,
) -> Replay:
    """Patch `pairs`, or up to that many from the cache, trace the first `n_traced`, and read one pair's attention.

    With a run's `folder` and `plan`, each stage is stored there, and one that is there already is not repeated.
    """
    given = [] if isinstance(pairs, int) else [pair.origin.manifest for pair in pairs if pair.origin]
    session = session_for(model, [cache.manifest, *given], None, token_budget)
    found = attempt(lambda: find_pairs(cache, pairs, seed)) if isinstance(pairs, int) else pairs

    def patch() -> PatchSweep | str:
        return found if isinstance(found, str) else patch_with(workers, session, found, layers, ALPHAS, CONTROLS, seed)

    def heads() -> list[Folded]:
        if not workers.leads:
            return []
        locality = attempt(lambda: head_locality(cache, seed=seed))
        shown = cache.questions[:1] if isinstance(found, str) else min(found, key=lambda p: sum(len(q.text) for q in p))
        n_heads = max(CHOSEN, most_heads(session, shown, MOST_WEIGHTS))
        chosen = None if isinstance(locality, str) else locality.by_difference[:n_heads]
        view = attempt(lambda: show_attention(model, shown, chosen, prompt=cache.prompt))
        if isinstance(view, str):
            warn(f"The report has no attention patterns. {view}")
            return []
        return view.folded()

    def traced(trace: Callable[[Workers, Session, Pairs, int], Trace]) -> Trace | str:
        if isinstance(found, str) or not n_traced:
            return found if isinstance(found, str) else NOT_TRACED
        return trace(workers, session, Pairs(found[:n_traced]), seed)

    stages = Stages(STAGES, workers, folder, plan)
    with session:
        return Replay(
            patch=stages.run("patch", patch, layers=layers),
            heads=stages.run("heads", heads),
            stream=stages.run("stream", partial(traced, trace_stream), pairs=n_traced),
            carriers=stages.run("carriers", partial(traced, trace_heads), pairs=n_traced),
        )
