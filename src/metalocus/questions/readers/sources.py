"""Opening whatever a user passed as a table: a name, a file, a DataFrame, a Dataset or records."""

import os
import re
import reprlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from metalocus.errors import InputError, warn
from metalocus.progress import text_progress_bars
from metalocus.questions.readers.grids import read_delimited, read_workbook
from metalocus.questions.readers.records import from_dataset, from_document, from_frame, read_json, read_parquet
from metalocus.questions.readers.roles import Roles
from metalocus.questions.readers.table import MAX_BYTES, InputTable, check_size

BUILT_IN = ("facts", "triviaqa")
FORMATS = "CSV, TSV, xlsx, Parquet, JSON, JSON Lines or plain text"
_STARTS_JSON = re.compile(r"""\s*+(?:\{\s*+"|\[\s*+[{\["])""")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")


def read_table(source: Any, roles: Roles, *, encoding: str | None = None, sheet: str | None = None) -> InputTable:
    if isinstance(source, str) and source == "triviaqa":
        return from_dataset("TriviaQA", _download_triviaqa(), roles)
    if isinstance(source, str) and source == "facts":
        source, encoding = Path(__file__).parents[1] / "facts.jsonl", "utf-8"
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser fails on "~draft.csv")
        try:
            return _read_file(path, roles, encoding, sheet)
        except FileNotFoundError:
            raise InputError(
                f"There is no file {str(path)!r}. Give the path of a {FORMATS} file, or one of {BUILT_IN}."
            ) from None
        except OSError as error:
            reason = error.strerror or error
            raise InputError(
                f"{str(path)[:300]} cannot be read ({reason}). Give the path of a {FORMATS} file."
            ) from None
    if is_instance(source, "pandas", "DataFrame"):
        return from_frame(source, roles)
    if is_instance(source, "datasets", "Dataset"):
        return from_dataset("The Dataset", source, roles)
    if is_instance(source, "datasets", "DatasetDict"):
        raise InputError(f"The DatasetDict has the splits {list(source)}. Pass one of them: dataset['its name'].")
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise InputError(f"Cannot read questions from {reprlib.repr(source)}. Pass a path, a DataFrame or a list.")
    return from_document("The input", source, roles)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing a slow library: its objects exist only once it has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _read_file(path: Path, roles: Roles, encoding: str | None, sheet: str | None) -> InputTable:
    name, suffix = str(path), path.suffix.lower()
    if "\0" in name:
        raise FileNotFoundError
    check_size(name, path.stat().st_size, MAX_BYTES, "bytes")
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, roles, sheet)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, roles)
    with path.open("rb") as file:
        data = file.read(path.stat().st_size or MAX_BYTES)  # a pipe has no size
    if data.startswith(b"PK\x03\x04") and b"xl/" in data:
        return read_workbook(path, roles, sheet)
    if data.startswith(b"PAR1"):
        return read_parquet(path, roles)
    text = _decode(name, data, encoding).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL):  # as pasted from a chat
        text = fenced[1]
    del data
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_JSON.match(text):
        return read_json(name, text, roles)
    return read_delimited(name, text, roles, may_be_lines=suffix not in (".csv", ".tsv"))


def _decode(name: str, data: bytes, encoding: str | None) -> str:
    if encoding is not None or not data:
        try:
            return data.decode(encoding or "utf-8")
        except (LookupError, UnicodeError, TypeError) as error:
            raise InputError(f"{name} cannot be read as {encoding!r} ({error}). Save it as UTF-8.") from None
    from bs4 import UnicodeDammit

    # Goes by the byte-order mark, then tries these in order. Statistical detectors misread short files.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, used = decoded.unicode_markup or "", decoded.original_encoding or ""
    if (
        decoded.contains_replacement_characters
        or not used.startswith(("utf-", "windows-1252"))
        or _CONTROL.search(text[:4096])
    ):
        raise InputError(
            f"{name} is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark. "
            f"Save it as {FORMATS} in UTF-8, or pass encoding=."
        )
    if used == "windows-1252" and (match := re.search(r"[^\x00-\x7f]", text)):
        example = text[max(match.start() - 15, 0) : match.end() + 15]
        warn(
            f"{name} is not UTF-8, so it was read as Windows-1252: {example!r}. "
            "If that looks wrong, save it as UTF-8 or pass encoding=."
        )
    return text


def _download_triviaqa() -> Any:
    import datasets

    try:
        with text_progress_bars():
            return datasets.load_dataset("mandarjoshi/trivia_qa", "rc.nocontext", split="validation")
    except Exception as error:  # datasets passes on the errors of several network libraries
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(
            f"TriviaQA (mandarjoshi/trivia_qa) could not be downloaded from the Hugging Face Hub: {reason}. "
            'Check the connection, or pass a file of questions, or "facts", which needs no download.'
        ) from error
