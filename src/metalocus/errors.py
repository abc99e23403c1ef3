"""The errors and the warning that metalocus raises. Each message names the cause and the remedy."""

import inspect
import warnings
from numbers import Integral, Real
from pathlib import Path


class MetalocusError(Exception):
    """Base class of every error that metalocus raises on purpose."""


class InputError(MetalocusError, ValueError):
    """An argument, a question or a file cannot be used as given."""


class NotTestableError(InputError):
    """The data cannot support the analysis, for example because one label is too rare."""


class ModelError(MetalocusError):
    """The model cannot be loaded, is of an unsupported kind, or gave non-finite values."""


class StoreError(MetalocusError):
    """Something on disk is missing, damaged, in use, or was made with other settings."""


class MetalocusWarning(UserWarning):
    """The work went on, but the user should know something about the result."""


def warn(message: str) -> None:
    """Issue a `MetalocusWarning`, attributed to the user's own line."""
    package = str(Path(__file__).parent)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MetalocusWarning, stacklevel=level)


def checked_count(value: object, name: str, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def checked_fraction(value: object, name: str, *, closed: bool = False) -> float:
    """A number between 0 and 1, which with `closed` may also be 0 or 1."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else float("nan")
    if not (0 <= number <= 1 if closed else 0 < number < 1):
        raise InputError(f"{name} must be a fraction between 0 and 1, such as 0.2, not {value!r}.")
    return number
