"""Writing files whole or not at all, and reading back the versioned ones."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from filelock import FileLock, Timeout

from metalocus.errors import InputError, StoreError

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")


class DamagedError(StoreError):
    """A file is not as it was written. A newer format, or a file that may not be read, is no damage."""


def checked_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str):
        raise InputError(f"{name} must be text or a Path, not {type(path).__name__}.")
    if "\0" in os.fspath(path):
        raise InputError(f"{name} holds a null character: {path!r}. Remove it.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on a name such as "~cache")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Could not write {path}: {error.strerror or error}. Free some space or choose a folder that you can "
            "write to, then run the same call again; finished work is kept."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.parent / f"{path.name}.{os.getpid()}.partial"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def parquet_bytes(table: "pa.Table") -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Could not read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged or was not written by metalocus ({error!r}). Make it again.") from error


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise StoreError(
            f"{path} has format {found}, and this metalocus reads formats up to {newest}. Upgrade metalocus to open it."
        )


def read_versioned_json(path: Path, newest: int, build: Callable[[dict[str, Any]], T]) -> T:
    with reading(path):
        data = json.loads(path.read_bytes())
        check_format(path, data["format"], newest)
        return build(data)


@contextmanager
def claimed(lock_file: Path, *, active: bool = True) -> Iterator[None]:
    """Keep other runs out of the lock's folder. The system frees the lock if the process dies."""
    lock = FileLock(lock_file, timeout=0)
    with writing(lock_file.parent):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            if active:
                lock.acquire()
        except Timeout:
            raise StoreError(
                f"Another run is writing to {lock_file.parent}. Wait for it, or use another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()
