"""Changes to a user's modules that last for one `with` block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

_ABSENT = object()


@contextmanager
def replaced(attribute: str, values: Mapping[nn.Module, Any]) -> Iterator[None]:
    """Give modules another attribute for a while. A bridge's `setattr` would reach the module that it wraps."""
    before = {module: vars(module).get(attribute, _ABSENT) for module in values}
    try:
        for module, value in values.items():
            vars(module)[attribute] = value
        yield
    finally:
        for module, earlier in before.items():
            if earlier is _ABSENT:
                vars(module).pop(attribute, None)
            else:
                vars(module)[attribute] = earlier


def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> AbstractContextManager[None]:
    return replaced("forward", forwards)
