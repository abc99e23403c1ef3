"""Text that prints on any console. A redirected one on Windows takes only cp1252, which has no minus sign or α."""

import codecs
import html
import io
import sys
from collections.abc import Sequence

_SPELLED = {"−": "-", "–": "-", "α": "alpha", "ρ": "rho", "≤": "<=", "≥": ">=", "→": "->", "×": "x", "“": '"', "”": '"'}


def printable(text: str) -> str:
    """`text`, with the characters that standard output would refuse spelled out or escaped."""
    encoding, errors = getattr(sys.stdout, "encoding", None) or "utf-8", getattr(sys.stdout, "errors", None)

    def takes(part: str) -> bool:
        try:
            part.encode(encoding, errors or "strict")
        except UnicodeEncodeError:
            return False
        return True

    return text if takes(text) else "".join(c if takes(c) else _spelled(c) for c in text)


def in_a_list(items: Sequence[str], last: str = "and") -> str:
    """As in `a, b and c`."""
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


class Sentence(str):
    """A finding or a caveat: exact as a value and on a page, and `printable` when printed."""

    def __str__(self) -> str:
        return printable(self[:])

    def __html__(self) -> str:
        return html.escape(self)


def forgive_output() -> None:
    """For the command line, which owns its process: standard output spells out what it cannot take."""
    codecs.register_error("metalocus", _respell)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="metalocus")


def _respell(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "".join(map(_spelled, error.object[error.start : error.end])), error.end


def _spelled(character: str) -> str:
    return _SPELLED.get(character) or character.encode("ascii", "backslashreplace").decode()
