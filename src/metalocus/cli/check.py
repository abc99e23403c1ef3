"""`metalocus check`."""

from typing import Annotated

import typer
from typer import Argument, Option

from metalocus.cli.options import Device, DeviceMap, Dtype, Revision, no_loading_bar
from metalocus.errors import InputError


def check(
    model: Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")],
    random_weights: Annotated[
        bool, Option("--random-weights", help="Build the model from its config.json alone, and read no weights.")
    ] = False,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    revision: Revision = None,
) -> None:
    """Compare results, speed and memory with plain transformers. Exits with 1 if the results differ too much."""
    if random_weights and device_map is not None:
        raise InputError("--random-weights builds the model on one device. Use --device in place of --device-map.")
    from metalocus.backends.load import load_model, random_model
    from metalocus.study import check as checking

    if random_weights:
        loaded = random_model(model, checking.WORDS, device=device, dtype=dtype, revision=revision)
    else:
        with no_loading_bar():
            loaded = load_model(model, device=device, dtype=dtype, revision=revision, device_map=device_map)
    checked = checking.check(loaded)
    typer.echo(f"With random weights\n{checked}" if random_weights else str(checked))
    if not checked.passed:
        raise typer.Exit(1)
