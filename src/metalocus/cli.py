"""The command line. Commands import what they need themselves, which keeps `--help` quick."""

import re
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metalocus.errors import MetalocusError

app = typer.Typer(
    help="Does a language model know, before it speaks, that it does not know, and where?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: the best present]")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads a large model over several GPUs.")]


@app.command()
def run(
    model: Annotated[
        str, Option(help="A name on the Hugging Face Hub, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    questions: Annotated[str, Option(help="'facts', 'triviaqa' or a question file.")] = "facts",
    limit: Annotated[int | None, Option(help="Ask a random sample of this size.")] = None,
    out: Annotated[Path | None, Option(help="The folder to write. [default: runs/MODEL-QUESTIONS]")] = None,
    seed: Annotated[int, Option(help="Of the sample, the split, the pairs and the tests.")] = 0,
    question_column: Annotated[str | None, Option(help="If the file's name for it is unusual.")] = None,
    answers_column: Annotated[str | None, Option(help="Likewise.")] = None,
    category_column: Annotated[str | None, Option(help="Likewise.")] = None,
    prompt: Annotated[
        str | None, Option(help="'default', 'bare', a template with {question}, or a .json file of Prompt's fields.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="Longer answers are cut off.")] = 16,
    hooks: Annotated[str | None, Option(help="More sites to keep, such as hook_mlp_out,hook_attn_out.")] = None,
    pairs: Annotated[str, Option(help="How many pairs to patch, or a file of pairs.")] = "100",
    layers: Annotated[str | None, Option(help="Blocks to patch, such as 19,20, or 'all'. [default: 20]")] = None,
    coverage: Annotated[float | None, Option(help="Fit abstainers to answer this share of questions.")] = None,
    risk: Annotated[float | None, Option(help="Fit abstainers to be wrong in at most this share of answers.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. [default: bfloat16 on CUDA, else float32]")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model.")] = None,
    token_budget: Annotated[int | None, Option(help="Tokens in a batch. [default: by device]")] = None,
) -> None:
    """Run the five experiments and judge the paper's claims. The same command resumes an interrupted run."""
    flags = {name: value for name, value in locals().items() if name != "out"}
    from metalocus.study.run import Options, run_study

    out = out or Path("runs") / re.sub(r"[^\w.-]", "_", f"{Path(model).name}-{Path(questions).stem}")
    if study := run_study(Options(**flags), out):
        typer.echo("\n\n".join(map(str, ["", study.cache, *study.claims])))
        if len(methods := study.methods):
            typer.echo(f"\nAbstainers, fitted on one half and tested on the other:\n{methods.to_string(index=False)}")
        typer.echo(f"\nWrote {out / 'report.html'}, with results.json and cache/ beside it.")


@app.command()
def report(
    folder: Annotated[Path, Argument(help="What `metalocus run` wrote, or a cache.")],
    out: Annotated[Path | None, Option(help="The file to write. [default: FOLDER/report.html]")] = None,
) -> None:
    """Remake a run's report, without the model."""
    from metalocus.study.run import reopen_study

    out = out or folder / "report.html"
    reopen_study(folder).write_page(out)
    typer.echo(f"Wrote {out}.")


@app.command()
def compare(
    folders: Annotated[list[Path], Argument(help="Runs or caches. The first is the reference.")],
    out: Annotated[Path, Option(help="The file to write.")] = Path("comparison.html"),
) -> None:
    """Set several runs on one axis of relative depth."""
    from metalocus.files import write_atomically
    from metalocus.study.compare import compare
    from metalocus.study.run import open_run
    from metalocus.views.display import page_html

    names = [path.parent.name if path.name == "cache" else path.name for path in map(Path.resolve, folders)]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    comparison = compare({name: open_run(folder)[0] for name, folder in zip(names, folders, strict=True)})
    write_atomically(out, page_html(", ".join(names), comparison._repr_html_()).encode())
    typer.echo(f"{comparison}\n\nWrote {out}.")


@app.command()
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
    from metalocus.model.load import load_model
    from metalocus.study.run import open_abstainer

    abstainer = open_abstainer(folder, method)
    made = abstainer._manifest
    revision = None if model else made.revision
    loaded = load_model(model or made.model, device=device, dtype=made.dtype, revision=revision, device_map=device_map)
    for row in abstainer.answer(loaded, questions).itertuples():
        chance = f", chance of being right {row.probability:.0%}" if hasattr(row, "probability") else ""
        typer.echo(f"{row.question}\n  {'[abstains]' if row.abstained else row.answer}")
        typer.echo(f"  ({abstainer.method} score {row.score:.2f}, threshold {abstainer.threshold:.2f}{chance})")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="metalocus")
    except MetalocusError as error:
        sys.exit(f"Error: {error}")
