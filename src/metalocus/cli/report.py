"""`metalocus report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(help="What `metalocus run` wrote, or a cache.")],
    out: Annotated[Path | None, Option(help="The file to write. [default: FOLDER/report.html]")] = None,
) -> None:
    """Remake a run's report, without the model."""
    from metalocus.study.run import reopen_study
    from metalocus.views.export import file_kind

    out = out or folder / "report.html"
    file_kind(out, ["html"])
    reopen_study(folder).write_page(out)
    typer.echo(f"Wrote {out}.")
