"""A cache's folder: a manifest, the questions with their labels, and immutable shards.

See docs/reference/cache-format.md.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from metalocus.cache import upgrade
from metalocus.cache.labels import ABSENT, Labels, graded, is_custom, is_free, labels_from, name_of, warn_if_outdated
from metalocus.cache.manifest import Manifest
from metalocus.cache.rows import Rows
from metalocus.cache.shard import DiskShard, Shard
from metalocus.errors import InputError, StoreError, warn
from metalocus.files import DamagedError, checked_path, claimed, parquet_bytes, reading, write_atomically, writing
from metalocus.grading.graders import Grader
from metalocus.grading.verdicts import GRADING_RULES
from metalocus.questions.question import Question

_FIELDS = {
    "text": pa.string(),
    "aliases": pa.list_(pa.string()),
    "category": pa.string(),
    "id": pa.string(),
    "group": pa.string(),
    "context": pa.string(),
    "history": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
    "choices": pa.list_(pa.string()),
    "response": pa.string(),
}
_LABELS = {
    "known": pa.bool_(),
    "exact_match": pa.bool_(),
    "graded": pa.bool_(),
    "sample_known": pa.list_(pa.bool_()),
    "sample_groups": pa.list_(pa.int32()),
}
_QUESTIONS = pa.schema(_FIELDS | {"extra": pa.string(), "given_label": pa.bool_()} | _LABELS)


class Store:
    """The files of one cache."""

    def __init__(self, path: str | Path) -> None:
        self.path = checked_path(path).absolute()
        self._manifest = self.path / "manifest.json"
        self._questions = self.path / "questions.parquet"
        self._shards = self.path / "shards"

    def open(self) -> tuple[Rows, list[Question], Labels]:
        """The questions that have an answer, with the labels that they were given. Nothing is written."""
        rows, questions, labels = self._read()
        if not labels["graded"].any():
            rows.manifest = replace(rows.manifest, grading_rules=GRADING_RULES)
        grader, is_answered = rows.manifest.grader, [rows.has(question) for question in questions]
        if not all(is_answered):
            warn(
                f"The cache at {self.path} holds {sum(is_answered):,} of its {len(questions):,} questions. Long ones "
                "are asked first, so these are no fair sample. Run the same capture again to finish it."
            )
        questions = list(compress(questions, is_answered))
        labels = graded(rows, questions, grader if is_free(grader) else ABSENT, labels[is_answered])
        if waiting := (~labels["graded"]).sum():
            warn(
                f"The cache at {self.path} has no labels yet for {waiting:,} of its answers. Pass its grader "
                f"({grader}) to cache.relabel, or capture again."
            )
        warn_if_outdated(self.path, rows, questions, labels)
        rows.manifest = upgrade.with_witness(rows, questions)
        return rows, questions, labels

    def regrade(self, grader: str | Grader | None) -> None:
        """Replace every label by today's rules, and by the folder's own grader unless another is given."""
        stored = self.manifest().grader  # read first, so that no lock is left in what is not a cache
        if grader is None and is_custom(stored):
            raise InputError(
                f"The cache at {self.path} was graded by a function of yours. Pass it, or a name, as grader=."
            )
        with self.claimed():
            rows, questions, _ = self._read()
            labels = graded(rows, questions, grader or stored)
            manifest = replace(rows.manifest, grading_rules=GRADING_RULES, grader=name_of(grader) or stored)
            self.write_labelled(questions, labels, manifest)

    def write_labelled(self, questions: Sequence[Question], labels: Labels, manifest: Manifest) -> None:
        """The manifest goes first: if this is interrupted, the labels of another grader are not served under it."""
        self.write_manifest(manifest)
        self.write_questions(questions, labels, manifest)

    def _read(self) -> tuple[Rows, list[Question], Labels]:
        manifest = self.manifest()
        (questions, labels), rows = self.questions(manifest), self.rows(manifest)
        upgrade.check_for_mixing(self.path, rows, questions, labels["known"].tolist())
        is_answered = np.array([rows.has(question) for question in questions], dtype=bool)
        if not is_answered.any() or (labels["graded"] & ~is_answered).any():
            raise StoreError(
                f"The cache at {self.path} holds {is_answered.sum():,} of its {len(questions):,} questions: shards are "
                "missing. Run the same capture again to compute them."
            )
        return rows, questions, labels

    # The manifest

    def manifest(self) -> Manifest:
        """What `manifest.json` says, or its copy in the other files if it is lost, damaged or another cache's."""
        if (found := self.find_manifest()) is None:
            if self.has_shards():
                raise StoreError(
                    f"{self._manifest} is missing or damaged. Run the same capture again, which checks the finished "
                    "shards against the model and keeps them."
                )
            inner = self.path / "cache"
            hint = f"Did you mean {inner}?" if inner.is_dir() else "Give the path= that capture was called with."
            raise StoreError(f"{self.path} is not a cache: it has no manifest.json that can be read. {hint}")
        if found != self._written_manifest():
            warn(
                f"{self._manifest} is missing, damaged or another cache's, so the copy in this cache's other files "
                "is used. Run the same capture again to restore it."
            )
        return found

    def find_manifest(self) -> Manifest | None:
        """Where `manifest.json` and the questions' copy disagree, or both are lost, the shards decide."""
        written, copy = self._written_manifest(), self._manifest_of_questions()
        if written and copy and not written.conflict(copy):
            return written
        shards = self._readable_shards()
        if candidates := [manifest for manifest in (written, copy) if manifest]:
            return min(candidates, key=lambda manifest: len(foreign_shards(manifest, shards)))
        signed = [shard for shard in shards if shard.manifest_copy]
        counts = Counter(shard.manifest_copy for shard in signed)
        return max(signed, key=lambda shard: counts[shard.manifest_copy]).manifest if signed else None

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self._manifest, json.dumps(manifest.to_json(), indent=2).encode())

    def _written_manifest(self) -> Manifest | None:
        if self._manifest.is_file():
            with suppress(DamagedError), reading(self._manifest):
                return Manifest.from_json(json.loads(self._manifest.read_bytes()))
        return None

    def _manifest_of_questions(self) -> Manifest | None:
        with suppress(StoreError), reading(self._questions):
            return Manifest.from_json(json.loads(pq.read_schema(self._questions).metadata[b"manifest"]))
        return None

    # The questions and their labels

    def questions(self, manifest: Manifest) -> tuple[list[Question], Labels]:
        """The questions in order, with their labels if those were given as `manifest` says."""
        try:
            table = pq.read_table(self._questions, page_checksum_verification=True)
            columns = upgrade.upgrade_questions(table.to_pydict(), table.schema.metadata)
            questions = [
                Question(**{name: columns[name][row] for name in _FIELDS}, extra=json.loads(extra), known=given)
                for row, (extra, given) in enumerate(zip(columns["extra"], columns["given_label"], strict=True))
            ]
            labels = labels_from(len(questions), **{name: columns[name] for name in _LABELS})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self._questions} is missing or damaged. Run the same capture again.") from error
        then = self._manifest_of_questions()
        is_other_cache = then is not None and manifest.conflict(then)
        then = then or upgrade.assumed_manifest(manifest)
        if is_other_cache or (then.grader, then.grading_rules) != (manifest.grader, manifest.grading_rules):
            return questions, labels_from(len(questions))
        return questions, labels

    def questions_if_any(self, manifest: Manifest) -> tuple[list[Question], Labels]:
        """For a capture, which writes them again."""
        if self._questions.exists():
            with suppress(StoreError):
                return self.questions(manifest)
            warn(f"{self._questions} is damaged. It will be written again with this call's questions.")
        return [], labels_from(0)

    def write_questions(self, questions: Sequence[Question], labels: Labels | None, manifest: Manifest) -> None:
        labels = labels_from(len(questions)) if labels is None else labels
        columns: dict[str, Any] = {name: [getattr(q, name) for q in questions] for name in _FIELDS}
        columns["extra"] = [json.dumps(dict(q.extra), default=_jsonable) for q in questions]
        columns["given_label"] = [q.known for q in questions]
        columns |= {name: pa.array(labels[name], kind) for name, kind in _LABELS.items()}
        about = {"finished": json.dumps(bool(labels["graded"].all())), "manifest": json.dumps(manifest.to_json())}
        write_atomically(self._questions, parquet_bytes(pa.table(columns, schema=_QUESTIONS.with_metadata(about))))

    # The shards

    def has_shards(self) -> bool:
        return bool(self._tables())

    def rows(self, manifest: Manifest) -> Rows:
        """This cache's own shards."""
        shards = [DiskShard(file) for file in self._tables()]
        if foreign := foreign_shards(manifest, shards):
            warn(f"{self._describe(foreign)} They are not used. Run the same capture again to set them aside.")
        return Rows(manifest, [shard for shard in shards if shard not in foreign])

    def add(self, shard: Shard, manifest: Manifest) -> None:
        DiskShard.write(self._shards, shard, upgrade.for_new_shard(manifest))

    def repair(self) -> list[DiskShard]:
        """Check every byte, remove damaged shards and half-written ones, and return the shards that remain."""
        shards = []
        for file in self._tables():
            try:
                shard = DiskShard(file)
                shard.verify()
                shards.append(shard)
            except DamagedError:
                warn(f"The shard {file.with_suffix('')} is damaged. Its questions will be computed again.")
                file.unlink()
        for file in self._shards.glob("*.safetensors"):
            if not file.with_suffix(".parquet").exists():
                file.unlink()
        return shards

    def set_aside(self, foreign: Mapping[DiskShard, str]) -> None:
        """Move another cache's shards to `foreign/`. They may be its only copy."""
        if not foreign:
            return
        folder = self.path / "foreign"
        with writing(folder):
            folder.mkdir(exist_ok=True)
            for shard in foreign:
                for file in (shard.file, shard.file.with_suffix(".safetensors")):
                    file.replace(folder / file.name)
        warn(f"{self._describe(foreign)} They are now in {folder}.")

    def _describe(self, foreign: Mapping[DiskShard, str]) -> str:
        shard, reason = next(iter(foreign.items()))
        return f"{len(foreign):,} of the shards in {self.path} are another cache's, such as {shard.name}: {reason}."

    def _readable_shards(self) -> list[DiskShard]:
        shards = []
        for file in self._tables():
            with suppress(DamagedError):
                shards.append(DiskShard(file))
        return shards

    def _tables(self) -> list[Path]:
        return sorted(self._shards.glob("[!.]*.parquet"))

    # Starting to write

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, having checked that no file of the user's would be overwritten."""
        with claimed(self.path / "capture.lock", subfolders=[self._shards.name]):
            used = any(path.exists() for path in (self._manifest, self._questions, self._shards))
            if used and self.find_manifest() is None and not self._readable_shards():
                raise StoreError(
                    f"{self.path} holds other data, and no manifest.json of a cache that can be read. "
                    "Use an empty folder."
                )
            yield

    def begin(self, manifest: Manifest) -> None:
        """Bind a folder without shards to these settings. A capture that finished no batch leaves no trace."""
        earlier = self.find_manifest()
        with writing(self._questions):
            if earlier is None or earlier.differences(manifest):
                self._questions.unlink(missing_ok=True)
        self.write_manifest(manifest)
        with writing(self._shards):
            self._shards.mkdir(exist_ok=True)


def foreign_shards(manifest: Manifest, shards: Sequence[DiskShard]) -> dict[DiskShard, str]:
    """The shards that were not made as `manifest` says, each with the reason."""
    one_of_each = {shard.manifest_copy: shard for shard in shards if shard.manifest_copy}
    conflicts = {copy: manifest.conflict(shard.manifest) for copy, shard in one_of_each.items()}
    reasons = {s: conflicts[s.manifest_copy] if s.manifest_copy else upgrade.misfit(manifest, s) for s in shards}
    return {shard: reason for shard, reason in reasons.items() if reason}


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
