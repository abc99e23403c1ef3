"""`metalocus ask`."""

from typing import Annotated

import typer
from typer import Argument

from metalocus.cli.options import Device, DeviceMap, Method, MovedModel, RunFolder, model_for


def ask(
    folder: RunFolder,
    questions: Annotated[list[str], Argument(help="One question or more.")],
    method: Method = None,
    model: MovedModel = None,
    device: Device = None,
    device_map: DeviceMap = None,
) -> None:
    """Put questions to a run's model, which abstains where it is likely to be wrong."""
    from metalocus.study.folder import open_abstainer

    abstainer = open_abstainer(folder, method)
    loaded = model_for(abstainer, model, device, device_map)
    for row in abstainer.answer(loaded, questions).itertuples():
        chance = f", chance of being right {row.probability:.0%}" if hasattr(row, "probability") else ""
        typer.echo(f"{row.question}\n  {'[abstains]' if row.abstained else row.answer}")
        typer.echo(f"  ({abstainer.method} score {row.score:.2f}; abstains above {abstainer.threshold:.2f}{chance})")
