"""What a scorer reads. A `Cache` has it, and so does a batch that is being answered."""

from typing import Protocol

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metalocus.cache.manifest import Manifest
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard


class Signals(Protocol):
    manifest: Manifest

    def column(self, name: str) -> np.ndarray: ...

    def answer_scores(self, name: str) -> list[Float[np.ndarray, " token"]]: ...

    def tensor(self, name: str) -> Float[Tensor, "question ..."]: ...


class ShardSignals:
    def __init__(self, manifest: Manifest, shard: Shard) -> None:
        self.manifest, self._shard = manifest, shard
        self._rows, self._all = Rows(manifest, [shard]), np.arange(len(shard.table))

    def column(self, name: str) -> np.ndarray:
        return self._rows.column(name, self._all)

    def answer_scores(self, name: str) -> list[Float[np.ndarray, " token"]]:
        return self._rows.answer_scores(name, self._all)

    def tensor(self, name: str) -> Float[Tensor, "question ..."]:
        return self._shard.tensor(name).float()
