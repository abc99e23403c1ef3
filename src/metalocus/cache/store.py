"""A cache's folder: a manifest, the questions with their labels, and immutable shards. See docs/cache-format.md."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from metalocus.cache.shard import DiskShard, Shard
from metalocus.errors import StoreError, warn
from metalocus.files import checked_path, claimed, parquet_bytes, read_versioned_json, write_atomically, writing
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question

FORMAT = 1
Labels = dict[str, list[bool | None]]
_QUESTIONS = pa.schema(
    {
        "text": pa.string(),
        "aliases": pa.list_(pa.string()),
        "category": pa.string(),
        "id": pa.string(),
        "extra": pa.string(),
        "known": pa.bool_(),
        "exact_match": pa.bool_(),
    }
)


def key_of(text: str) -> str:
    """What ties a question to its row in a shard."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Manifest:
    """How a cache was made."""

    model: str
    fingerprint: str
    dtype: str
    prompt: Prompt
    chat: bool
    rendering: str
    max_new_tokens: int
    stop_ids: list[int]
    sites: list[str]
    user_hooks: list[str]
    n_layers: int
    n_heads: int
    d_model: int
    device: str
    revision: str | None
    versions: dict[str, str]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Manifest":
        prompt = Prompt(**{field.name: data["prompt"][field.name] for field in fields(Prompt)})
        return replace(cls(**{field.name: data[field.name] for field in fields(cls)}), prompt=prompt)

    def identity(self) -> dict[str, object]:
        """The settings that decide the numbers, under the names that a user knows them by."""
        return {
            "dtype": self.dtype,
            "model weights": self.fingerprint,
            "prompt": Prompt(self.prompt.template, self.prompt.system, self.prompt.examples, self.chat),
            "tokenizer or chat template": self.rendering,
            "max_new_tokens": self.max_new_tokens,
            "stop tokens": self.stop_ids,
            "hooks": self.sites[self.n_layers + 2 :],
            "hooks attached to the model": self.user_hooks,
        }

    def difference(self, other: "Manifest", *, ignore: Sequence[str] = ()) -> str | None:
        """The settings in which `other` departs from this one, in words."""
        ours, theirs = self.identity(), other.identity()
        changed = [name for name in ours if name not in ignore and ours[name] != theirs[name]]
        if "prompt" in changed and "tokenizer or chat template" in changed:
            changed.remove("tokenizer or chat template")
        ours["model weights"], theirs["model weights"] = (f"{m.model} {m.fingerprint[:8]}" for m in (self, other))
        return "; ".join(f"{name} ({ours[name]} then, {theirs[name]} now)" for name in changed) or None


class Store:
    def __init__(self, path: str | Path) -> None:
        self.path = checked_path(path).absolute()
        self._manifest = self.path / "manifest.json"
        self._questions = self.path / "questions.parquet"
        self._shards = self.path / "shards"

    def manifest(self) -> Manifest:
        if not self._manifest.is_file():
            inner = self.path / "cache"
            hint = f"Did you mean {inner}?" if inner.is_dir() else "Give the path= that capture was called with."
            raise StoreError(f"{self.path} is not a cache: it has no manifest.json. {hint}")
        return read_versioned_json(self._manifest, FORMAT, Manifest.from_json)

    def shards(self) -> list[DiskShard]:
        return [DiskShard(file) for file in self._tables()]

    def questions(self) -> tuple[list[Question], Labels | None]:
        """The questions in order, and their labels if the capture finished."""
        try:
            table = pq.read_table(self._questions, page_checksum_verification=True)
            columns = table.select(_QUESTIONS.names).to_pydict()
            finished = table.schema.metadata[b"finished"] == b"true"
            rows = zip(*(columns[name] for name in _QUESTIONS.names[:5]), strict=True)
            questions = [Question(text, gold, kind, id, json.loads(extra)) for text, gold, kind, id, extra in rows]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self._questions} is missing or damaged. Run the same capture again.") from error
        return questions, {name: columns[name] for name in ("known", "exact_match")} if finished else None

    def write_questions(self, questions: Sequence[Question], labels: Labels | None) -> None:
        columns: dict[str, Any] = {name: [getattr(q, name) for q in questions] for name in _QUESTIONS.names[:4]}
        columns["extra"] = [json.dumps(dict(q.extra), default=_jsonable) for q in questions]
        columns |= labels or dict.fromkeys(("known", "exact_match"), [None] * len(questions))
        schema = _QUESTIONS.with_metadata({"finished": json.dumps(labels is not None)})
        write_atomically(self._questions, parquet_bytes(pa.table(columns, schema=schema)))

    def add(self, shard: Shard) -> None:
        DiskShard.write(self._shards, shard)

    @contextmanager
    def claimed(self, manifest: Manifest) -> Iterator[None]:
        """Hold the folder for a capture with these settings."""
        with claimed(self.path / "capture.lock"):
            ours = self._manifest.exists()
            if not ours and (self._questions.exists() or self._shards.exists()):
                raise StoreError(f"{self.path} holds other data but no manifest.json. Use an empty folder.")
            difference = ours and self.manifest().difference(manifest)
            if difference and self._tables():
                raise StoreError(
                    f"The cache at {self.path} was made with other settings: {difference}. It is unchanged. "
                    "Use the same settings, or another path."
                )
            if difference or not ours:  # a capture that finished no batch does not bind the folder
                with writing(self._questions):
                    self._questions.unlink(missing_ok=True)
                write_atomically(self._manifest, json.dumps({"format": FORMAT} | asdict(manifest), indent=2).encode())
            with writing(self._shards):
                self._shards.mkdir(exist_ok=True)
            yield

    def repair(self) -> set[str]:
        """Check every byte, remove damaged shards and half-written files, and return the keys that remain."""
        keys: set[str] = set()
        for file in self._tables():
            try:
                shard = DiskShard(file)
                shard.verify()
                keys.update(shard.table["key"].to_pylist())
            except StoreError:
                warn(f"The shard {file.with_suffix('')} is damaged. Its questions will be computed again.")
                file.unlink()
        for file in self._shards.iterdir():
            if file.suffix in (".partial", ".safetensors") and not file.with_suffix(".parquet").exists():
                file.unlink()
        return keys

    def earlier_questions(self) -> list[Question]:
        if not self._questions.exists():
            return []
        try:
            return self.questions()[0]
        except StoreError:
            warn(f"{self._questions} is damaged. It will be written again with this call's questions.")
            return []

    def _tables(self) -> list[Path]:
        return sorted(self._shards.glob("[!.]*.parquet"))


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
