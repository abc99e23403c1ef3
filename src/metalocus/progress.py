"""Progress bars made of text. In a notebook tqdm's own are widgets, which reopen as "model not found"."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tqdm


class ProgressBar(tqdm.tqdm):
    """tqdm's text bar, in a terminal and in a notebook alike."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if _in_a_notebook():
            # A cell shows standard error in red, and cannot move its cursor up to another bar's line.
            options |= {"file": sys.stdout, "position": 0}
            if options.get("disable", False) is None:  # which would mean "unless this is a terminal"
                options["disable"] = False
        super().__init__(*args, **options)


@contextmanager
def text_progress_bars() -> Iterator[None]:
    """Around a call of transformers, datasets or the Hub's client, whose bars all derive from `tqdm.auto`'s."""
    from tqdm.auto import tqdm as their_base  # noqa: TID251

    bases = their_base.__bases__
    if bases[0].__module__ != "tqdm.notebook":
        yield
        return

    class TextBar(ProgressBar):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            afterwards.callback(self.close)  # an interrupted download leaves its bar open

    with ExitStack() as afterwards:
        afterwards.callback(setattr, their_base, "__bases__", bases)
        their_base.__bases__ = (TextBar, *bases[1:])
        yield


def _in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
