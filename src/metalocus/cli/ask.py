"""`metalocus ask`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metalocus.cli.options import Device, DeviceMap


def ask(
    folder: Annotated[Path, Argument(help="What `metalocus run` wrote, or a saved abstainer.")],
    questions: Annotated[list[str], Argument(help="One question or more.")],
    method: Annotated[
        str | None, Option(help="entropy, kl_score, or_gate, probe or answer_probe. [default: the last]")
    ] = None,
    model: Annotated[str | None, Option(help="Where the model is now, if it has moved.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
) -> None:
    """Answer with a run's model, or abstain."""
    from metalocus.backends.load import load_model
    from metalocus.study.folder import open_abstainer

    abstainer = open_abstainer(folder, method)
    made = abstainer.manifest
    revision = None if model else made.revision
    loaded = load_model(model or made.model, device=device, dtype=made.dtype, revision=revision, device_map=device_map)
    for row in abstainer.answer(loaded, questions).itertuples():
        chance = f", chance of being right {row.probability:.0%}" if hasattr(row, "probability") else ""
        typer.echo(f"{row.question}\n  {'[abstains]' if row.abstained else row.answer}")
        typer.echo(f"  ({abstainer.method} score {row.score:.2f}, threshold {abstainer.threshold:.2f}{chance})")
