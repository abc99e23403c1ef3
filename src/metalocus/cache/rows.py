"""Many shards, read as one table and one tensor for each name."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.cache.shard import DiskShard, Shard
from metalocus.cache.store import Manifest, key_of
from metalocus.questions.question import Question

Index = Int[np.ndarray, " question"]


class Rows:
    def __init__(self, manifest: Manifest, shards: Sequence[Shard | DiskShard]) -> None:
        self.manifest, self.shards = manifest, shards
        self.table = pa.concat_tables([shard.table for shard in shards]).combine_chunks() if shards else None
        keys = [] if self.table is None else self.table["key"].to_pylist()
        self.index = {key: row for row, key in enumerate(keys)}
        self._starts = np.cumsum([0] + [len(shard.table) for shard in shards])

    def locate(self, questions: Sequence[Question]) -> Index:
        return np.array([self.index[key_of(question.text)] for question in questions], dtype=np.int64)

    def answers(self, questions: Sequence[Question]) -> list[str]:
        return self.column("answer", self.locate(questions)).tolist()

    def column(self, name: str, index: Index) -> np.ndarray:
        values = self.table[name].take(index).to_numpy()  # type: ignore[index]
        return values.astype(np.float64) if values.dtype == np.float32 else values

    def answer_scores(self, name: str, index: Index) -> list[Float[np.ndarray, " token"]]:
        """A per-token column without the stop token, unless that is all there is."""
        counts = self.column("answer_tokens", index)
        return [row[: max(n, 1)].astype(np.float64) for row, n in zip(self.column(name, index), counts, strict=True)]

    def tensor(self, name: str, index: Index) -> Float[Tensor, "question ..."]:
        """In float32, reading one shard at a time and only those that `index` touches."""
        owner = np.searchsorted(self._starts, index, side="right") - 1
        order = np.argsort(owner, kind="stable")
        numbers, cuts = np.unique(owner[order], return_index=True)
        out = None
        for number, places in zip(numbers, np.split(order, cuts[1:]), strict=False):
            part = self.shards[number].tensor(name)
            if out is None:
                out = torch.empty(len(index), *part.shape[1:], dtype=torch.float32)
            out[places] = part[index[places] - self._starts[number]].float()
        return self.shards[0].tensor(name)[:0].float() if out is None else out
