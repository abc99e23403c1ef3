"""The study as one HTML page: what was found, then each experiment with its terms explained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from metalocus.abstain.evaluation import Evaluation
from metalocus.cache.cache import NAMES, Cache
from metalocus.study.experiments import Observations
from metalocus.study.replay import Replay
from metalocus.study.verdicts import Claim
from metalocus.views.abstention import METHOD_NAMES, abstention_figure, reliability_figure
from metalocus.views.attention import HeadPicker, last_token_figure
from metalocus.views.display import render
from metalocus.views.parts import Chart, Table, View
from metalocus.views.questions import question_table
from metalocus.views.result import Shown
from metalocus.views.tokens import DARKEST

N_COMPARED = 4  # heads in the figure of the last token's attention
NO_PATTERNS = "Patterns need the model, and a prompt within the limit of show_attention. Pass model= to report."
SECTIONS = {
    "entropy": (
        "1. Entropy",
        "Is the model less sure of its first token when it is about to be wrong? Entropy is the mean surprise of its "
        "prediction, and varentropy is the variance of that surprise.",
    ),
    "locality": (
        "2. How far back heads look",
        "Do attention heads look nearer or further back when the model knows? A head's locality is the share of its "
        "attention that stays within three tokens.",
    ),
    "attention": ("Attention heads", "The heads whose locality differs most, on one question of each group."),
    "variance": (
        "3. Variance of the residual stream",
        "In which blocks do the two groups look different? The residual stream is the vector that each block adds to. "
        "Its variance is taken across that vector's entries, at the prompt's last token.",
    ),
    "probes": (
        "Linear probes",
        "Can the group be read from the residual stream? A probe is a linear classifier of it, tested on questions "
        "that it never saw.",
    ),
    "tokens": ("Along the answer", "How many tokens of an answer does it take to tell the groups apart?"),
    "abstention": (
        "4. Abstention",
        "Can the model avoid wrong answers by declining to answer? Half of the questions set a rule for when to "
        "abstain, and the other half test it. Coverage is the share of questions answered. Precision is the share of "
        "withheld answers that were wrong, and recall is the share of wrong answers that were withheld.",
    ),
    "patching": (
        "5. Patching",
        "Does the state of a question from the first group make the model surer of one from the second? The question "
        "that lends its residual stream is the donor, and the one that gets it is the recipient. α is the share that "
        "is replaced. Control patches, such as noise, show what any change of the stream would do.",
    ),
    "stream": (
        "Where the effect travels",
        "Which blocks and tokens carry the answer? Each pair has a source, from the first group, and a target, from "
        "the second. One activation at a time is copied from source to target. The logit difference is how far the "
        "model prefers the source's gold answer to the target's, so it follows the answer, and not confidence alone. "
        "A patch that recovers 100% makes it as large on the target as on the source. --trace-pairs gives more pairs.",
    ),
    "carriers": (
        "The heads that carry it",
        "The same for each head's output at the last token. L4H2 is head 2 of block 4.",
    ),
}


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    about: str
    view: View
    numbers: Table | None


def report_html(
    cache: Cache, seen: Observations, replay: Replay, claims: Sequence[Claim], run: Mapping[str, str]
) -> str:
    sections = [
        _section("entropy", seen.entropy),
        _with_heads(_section("locality", seen.locality), replay),
        _attention(replay),
        _section("variance", seen.variance),
        _section("probes", seen.probes),
        _section("tokens", seen.tokens),
        _abstention(seen),
        _section("patching", replay.patch, "tests"),
        _section("stream", replay.stream, "cells"),
        _section("carriers", replay.carriers, "cells"),
    ]
    verdicts = [(claim.found, claim.standing, claim.reason, claim.claim, claim.paper) for claim in claims]
    return render(
        "report.html",
        title=f"Does {Path(cache.manifest.model).name} know when it does not know?",
        summary=str(cache),
        groups=_groups_in_words(cache.names),
        names=cache.names,
        claims=claims,
        verdicts=Table("verdicts", pd.DataFrame(verdicts, columns=["found", "standing", "evidence", "claim", "paper"])),
        sections=_each_caveat_once(sections),
        libraries=list(dict.fromkeys(name for section in sections for name in section.view.libraries)),
        questions=question_table(cache.frame, cache.tokens, cache.names),
        darkest=DARKEST,
        run=Table("run", pd.DataFrame(run.items(), columns=["setting", "value"])),
    )


def methods_table(results: Mapping[str, Evaluation]) -> pd.DataFrame:
    """The abstainers side by side, in words and numbers for a reader."""
    rows = [
        {
            "method": method,
            "AUROC": result.effect("auroc").interval,
            "over entropy": result.effect("auroc_over_entropy").interval,
            **{name: round(getattr(result, name), 3) for name in ("coverage", "accuracy", "precision", "recall")},
        }
        for method, result in results.items()
    ]
    return pd.DataFrame(rows)


def _groups_in_words(names: tuple[str, str]) -> str:
    if names == NAMES:
        return ""  # the cache's own summary says what they mean
    return f"The groups are your own: {names[0]} stands where the paper has Known, and {names[1]} for Unknown."


def _section(id: str, result: Shown | str, numbers: str = "frame") -> Section:
    if isinstance(result, str):
        return Section(id, *SECTIONS[id], View(f"Not testable. {result}"), None)
    return Section(id, *SECTIONS[id], result.view(), Table(result.name, getattr(result, numbers)))


def _each_caveat_once(sections: Sequence[Section]) -> list[Section]:
    """A result must stand alone in a notebook, so several explain the same things."""
    said: set[str] = set()
    shortened = []
    for section in sections:
        new = [caveat for caveat in section.view.caveats if caveat not in said]
        said.update(new)
        shortened.append(replace(section, view=replace(section.view, caveats=new)))
    return shortened


def _with_heads(locality: Section, replay: Replay) -> Section:
    """A click on the map of heads opens that head's pattern below it."""
    if not replay.heads:
        return locality
    charts = [replace(chart, picker=HeadPicker.of(replay.heads)) for chart in locality.view.charts]
    return replace(locality, view=replace(locality.view, charts=charts))


def _attention(replay: Replay) -> Section:
    if not replay.heads:
        return Section("attention", *SECTIONS["attention"], View(NO_PATTERNS), None)
    sides = [side.first(N_COMPARED) for side in replay.heads]
    chart = Chart.of("attention", last_token_figure(sides), HeadPicker.of(replay.heads))
    return Section("attention", *SECTIONS["attention"], View("", [chart]), None)


def _abstention(seen: Observations) -> Section:
    """It opens with the verdict's own sentence. Abstainers with a target of the user's stand apart from that."""
    results, paper = seen.evaluations, seen.papers_gate
    if isinstance(paper, str) or not results:
        return _section("abstention", paper if isinstance(paper, str) else paper.finding)
    curves = {score: rows for result in results.values() for score, rows in result.curves.groupby("score", sort=False)}
    frames = {method: result.frame for method, result in results.items()}
    charts = [Chart.of("abstention", abstention_figure(pd.concat(curves.values()), frames))]
    if bins := {method: result.reliability for method, result in results.items() if result.reliability is not None}:
        charts.append(Chart.of("reliability", reliability_figure(bins)))
    finding, aim = paper.finding, "the best F1, as in the paper"
    if seen.target:
        aim = f"your target, {seen.target}"
        finding = (
            f"The verdict is about the paper's rule, at the threshold with the best F1. {finding} "
            f"The figures and the table below are about other thresholds, which aim at {aim}."
        )
    rules = [
        f"{METHOD_NAMES[method].capitalize()}: {result if isinstance(result, str) else result.caveats[0]}"
        for method, result in seen.abstention.items()
    ]
    table = methods_table(results).replace({"method": METHOD_NAMES})
    view = View(finding, charts, [*rules, *paper.caveats[1:]], Table("abstainers", table, f"Each score at {aim}"))
    numbers = pd.concat(frames, names=["method"]).reset_index(level=0)
    return Section("abstention", *SECTIONS["abstention"], view, Table("abstention", numbers))
