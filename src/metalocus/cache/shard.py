"""One batch's results: a table with a row for each question, and tensors whose first axis matches it."""

import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from metalocus.errors import StoreError
from metalocus.files import parquet_bytes, write_atomically

SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "prompt_ids": pa.list_(pa.int32()),
        "prompt_tokens": pa.int32(),
        "shared_tokens": pa.int32(),
        "entropy": pa.float32(),
        "varentropy": pa.float32(),
        "first_token": pa.string(),
        "top_ids": pa.list_(pa.int32()),
        "top_logprob": pa.list_(pa.float32()),
        "answer": pa.string(),
        "stop": pa.string(),
        "answer_tokens": pa.int32(),
        "token_ids": pa.list_(pa.int32()),
        "token_logprob": pa.list_(pa.float32()),
        "token_entropy": pa.list_(pa.float32()),
    }
)


@dataclass(frozen=True)
class Shard:
    table: pa.Table
    tensors: dict[str, Float[Tensor, "question ..."]]

    def tensor(self, name: str) -> Float[Tensor, "question ..."]:
        return self.tensors[name]


class DiskShard:
    """A shard's two files. The table holds a hash of each tensor, and the files are named by the table's hash."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            data = file.read_bytes()
        except OSError as error:
            raise self._damaged(file) from error
        if xxhash.xxh3_64_hexdigest(data) != file.stem:
            raise self._damaged(file)
        reader = pq.ParquetFile(pa.BufferReader(data))
        self._hashes: dict[str, str] = json.loads(reader.schema_arrow.metadata[b"tensors"])
        self.table = reader.read([name for name in SCHEMA.names if name != "prompt_ids"], use_threads=False)
        if not file.with_suffix(".safetensors").is_file():
            raise self._damaged(file.with_suffix(".safetensors"))

    @staticmethod
    def write(folder: Path, shard: Shard) -> None:
        """The table goes last: a shard exists once its table does."""
        hashes = {name: _hash(tensor) for name, tensor in shard.tensors.items()}
        data = parquet_bytes(shard.table.replace_schema_metadata({"tensors": json.dumps(hashes)}))
        name = xxhash.xxh3_64_hexdigest(data)
        write_atomically(folder / f"{name}.safetensors", save(shard.tensors))
        write_atomically(folder / f"{name}.parquet", data)

    def tensor(self, name: str) -> Float[Tensor, "question ..."]:
        file = self.file.with_suffix(".safetensors")
        try:
            with safe_open(file, framework="pt") as tensors:
                tensor = tensors.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise self._damaged(file) from error
        if _hash(tensor) != self._hashes[name]:
            raise self._damaged(file)
        return tensor

    def verify(self) -> None:
        for name in self._hashes:
            self.tensor(name)

    @staticmethod
    def _damaged(file: Path) -> StoreError:
        return StoreError(f"The shard {file} is missing or damaged. Run the same capture again to recompute it.")


def _hash(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)
