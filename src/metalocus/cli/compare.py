"""`metalocus compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def compare(
    folders: Annotated[list[Path], Argument(help="Runs or caches. The first is the reference.")],
    out: Annotated[Path, Option(help="The file to write: a page, a figure or a table, by its ending.")] = Path(
        "comparison.html"
    ),
) -> None:
    """Compare several runs: where in each model right and wrong answers differ, and which answers changed."""
    from metalocus.study.compare import compare
    from metalocus.study.folder import open_run
    from metalocus.views.export import file_kind
    from metalocus.views.result import FILE_KINDS

    file_kind(out, FILE_KINDS)
    names = [path.parent.name if path.name == "cache" else path.name for path in map(Path.resolve, folders)]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    comparison = compare({name: open_run(folder)[0] for name, folder in zip(names, folders, strict=True)})
    comparison.save(out)
    typer.echo(f"{comparison}\n\nWrote {out}.")
