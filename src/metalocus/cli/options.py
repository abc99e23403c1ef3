"""The flags that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from metalocus.abstain.abstainer import Abstainer

Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: cuda if present, else cpu]")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads a large model over several GPUs.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. [default: bfloat16 on CUDA, else float32]")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model.")]
TokenBudget = Annotated[int | None, Option(help="Tokens in a batch; fewer need less memory. [default: by device]")]
RunFolder = Annotated[Path, Argument(help="What `metalocus run` wrote, or a saved abstainer.")]
Method = Annotated[
    str | None,
    Option(help="The score to abstain by: entropy, kl_score, or_gate, probe or answer_probe. [default: the last]"),
]
MovedModel = Annotated[str | None, Option(help="Where the model is now, if it has moved.")]


@contextmanager
def no_loading_bar() -> Iterator[None]:
    """Hide transformers' bar over the weights, which takes a second. A download keeps its own."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    if not logging.is_progress_bar_enabled() or are_progress_bars_disabled():
        yield
        return
    logging.disable_progress_bar()  # which turns off the Hub's too
    enable_progress_bars()
    try:
        yield
    finally:
        logging.enable_progress_bar()


def model_for(abstainer: "Abstainer", moved_to: str | None, device: str | None, device_map: str | None) -> Any:
    from metalocus.backends.load import load_model

    made = abstainer.manifest
    revision = None if moved_to else made.revision
    with no_loading_bar():
        name = moved_to or made.model
        return load_model(name, device=device, dtype=made.dtype, revision=revision, device_map=device_map)
