"""`metalocus run`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from metalocus.cli.options import Device, DeviceMap, Dtype, Revision, TokenBudget, no_loading_bar


def _column(holds: str) -> Any:
    return Option(help=f"The column, or dotted path, of {holds}.")


def run(
    model: Annotated[
        str, Option(help="A name on the Hugging Face Hub, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    questions: Annotated[str, Option(help="'facts' (built in), 'triviaqa' or a question file.")] = "facts",
    limit: Annotated[int | None, Option(help="Ask a random sample of this size.")] = None,
    out: Annotated[Path | None, Option(help="The folder to write. [default: runs/MODEL-QUESTIONS]")] = None,
    seed: Annotated[int, Option(help="The random seed of the sample, the split, the pairs and the tests.")] = 0,
    question_column: Annotated[str | None, _column("the questions")] = None,
    answers_column: Annotated[str | None, _column("the gold answers")] = None,
    category_column: Annotated[str | None, _column("the categories")] = None,
    group_column: Annotated[str | None, _column("groups of questions, such as rewordings, that count as one")] = None,
    context_column: Annotated[str | None, _column("the passages")] = None,
    history_column: Annotated[str | None, _column("the earlier turns")] = None,
    choices_column: Annotated[str | None, _column("the lists of choices")] = None,
    response_column: Annotated[
        str | None, _column("answers written elsewhere, to score in place of the model's")
    ] = None,
    known_column: Annotated[str | None, _column("ready labels, to use in place of a grader's")] = None,
    grader: Annotated[
        str | None,
        Option(help="How to mark answers: alias, meaning, exact, number or choice. [default: by the question]"),
    ] = None,
    judge: Annotated[
        str | None,
        Option(
            help="The URL of an OpenAI-compatible API that grades the answers. Its key goes in METALOCUS_JUDGE_KEY."
        ),
    ] = None,
    judge_model: Annotated[str | None, Option(help="The name of the judge's model at that URL.")] = None,
    prompt: Annotated[
        str | None,
        Option(help="'default', 'bare', 'thinking', a template with {question}, or a .json file of Prompt's fields."),
    ] = None,
    max_new_tokens: Annotated[
        int, Option(help="Longer answers are cut off. Step-by-step reasoning needs a few hundred.")
    ] = 16,
    hooks: Annotated[str | None, Option(help="More activations to keep, such as hook_mlp_out,hook_attn_out.")] = None,
    samples: Annotated[
        int | None,
        Option(help="Also draw this many answers to each question, at temperature 1. --seed does not change them."),
    ] = None,
    pairs: Annotated[
        str, Option(help="How many pairs of a known and an unknown question to patch, or a file of pairs.")
    ] = "100",
    layers: Annotated[str | None, Option(help="Blocks to patch, such as 19,20, or 'all'. [default: 20]")] = None,
    trace_pairs: Annotated[
        int | None, Option(help="How many of the pairs to patch at every block and head; 0 for none. [default: 30]")
    ] = None,
    coverage: Annotated[
        float | None, Option(help="Set the rules for abstaining to answer this share of questions.")
    ] = None,
    risk: Annotated[
        float | None, Option(help="Set the rules for abstaining to be wrong in at most this share of answers.")
    ] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    revision: Revision = None,
    token_budget: TokenBudget = None,
    open_report: Annotated[bool, Option("--open", help="Open the report in a browser at the end.")] = False,
) -> None:
    """Test the five claims of the paper "Knowing Before Speaking" on a model, and write a report.

    The same command resumes an interrupted run.
    """
    flags = {name: value for name, value in locals().items() if name not in ("out", "open_report")}
    from metalocus.study.run import Options, run_study

    out = out or Path("runs") / re.sub(r"[^\w.-]", "_", f"{Path(model).name}-{Path(questions).stem}")
    with no_loading_bar():
        study = run_study(Options(**flags), out, typer.echo)
    if study:
        typer.echo(f"\n{study.summary()}\n\nThe figures and all other findings are in {out / 'report.html'}")
        if open_report:
            typer.launch(str((out / "report.html").absolute()))
