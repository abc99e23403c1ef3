"""The parts of a study that need the model, and their file, from which a report can be remade without it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from metalocus.analysis.locality import head_locality
from metalocus.cache.cache import NAMES, Cache
from metalocus.capturing.attention import show_attention
from metalocus.causal.options import session_for
from metalocus.causal.pairs import Pairs, find_pairs
from metalocus.causal.patch import ALPHAS, patch_with
from metalocus.causal.patch_result import CONTROLS, PatchSweep, summarise
from metalocus.files import check_format, parquet_bytes, reading, write_atomically
from metalocus.study.experiments import attempt
from metalocus.views.attention import Folded
from metalocus.workers import Workers

FORMAT = 1


@dataclass(frozen=True)
class Replay:
    patch: PatchSweep | str
    """The result, or the reason why there is none."""
    heads: list[Folded]

    def save(self, path: Path, settings: dict[str, Any], keys: list[str]) -> None:
        """The patch's rows are the table. The rest, with the run's settings and questions, is its metadata."""
        about = {
            "format": FORMAT,
            "settings": settings,
            "keys": keys,
            "heads": [asdict(side) | {"patterns": side.patterns.round(4).tolist()} for side in self.heads],
            "patch": self.patch
            if isinstance(self.patch, str)
            else {"pairs": self.patch.pairs.to_dict("list"), "notes": self.patch.notes},
        }
        table = pa.Table.from_pandas(pd.DataFrame() if isinstance(self.patch, str) else self.patch.frame)
        metadata = table.schema.metadata | {b"metalocus": json.dumps(about)}
        write_atomically(path, parquet_bytes(table.replace_schema_metadata(metadata)))

    @classmethod
    def load(cls, path: Path) -> tuple["Replay", dict[str, Any], list[str]]:
        with reading(path):
            table = pq.read_table(path, page_checksum_verification=True)
            about = json.loads(table.schema.metadata[b"metalocus"])
            check_format(path, about["format"], FORMAT)
            patch, settings = about["patch"], about["settings"]
            if not isinstance(patch, str):
                patch = summarise(
                    table.to_pandas(), pd.DataFrame(patch["pairs"]), CONTROLS, NAMES, patch["notes"], settings["seed"]
                )
            heads = [Folded(s["question"], s["tokens"], s["heads"], np.array(s["patterns"])) for s in about["heads"]]
            return cls(patch, heads), settings, about["keys"]


def intervene(
    model: Any,
    cache: Cache,
    *,
    workers: Workers,
    pairs: Pairs | int,
    layers: object = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> Replay:
    """Patch `pairs`, or up to that many from the cache, and read the attention of the first."""
    given = [] if isinstance(pairs, int) else [pair.origin.manifest for pair in pairs if pair.origin]
    session = session_for(model, [cache.manifest, *given], None, token_budget)
    found = attempt(lambda: find_pairs(cache, pairs, seed)) if isinstance(pairs, int) else pairs
    patch = found if isinstance(found, str) else patch_with(workers, session, found, layers, ALPHAS, CONTROLS, seed)
    if not workers.leads:
        return Replay(patch, [])
    locality = attempt(lambda: head_locality(cache, seed=seed))
    shown = (
        cache.questions[:1] if isinstance(found, str) else min(found, key=lambda pair: sum(len(q.text) for q in pair))
    )
    heads = None if isinstance(locality, str) else locality.most_different
    return Replay(patch, show_attention(model, shown, heads, prompt=cache.prompt).folded())
