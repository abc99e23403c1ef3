"""What an ablation or a steered generation did, beside its random controls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from metalocus.cache.labels import is_custom
from metalocus.features.features import features_of
from metalocus.grading.judge import Judge
from metalocus.intervene.controls import RANDOM_DRAWS, ControlTest, Standing, few_alternatives
from metalocus.intervene.trace_finding import place_in_words, sites_in_words
from metalocus.questions.question import Question
from metalocus.sites import Site
from metalocus.stats import Effect, Units, paired_means, proportion_interval
from metalocus.stats.recovery import without_noise
from metalocus.views.explanations import intervention_figure
from metalocus.views.parts import Table, View
from metalocus.views.result import Result

READINGS = ["entropy", "answer", "known"]
BASELINE = -1  # the `draw` of the answers without edits
NAMED = 4
SHOWN = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Intervention(Result):
    """`frame` has a row for each question: first-token `entropy`, `answer` and `known`, and each one's baseline."""

    random: pd.DataFrame
    """The same for each `draw` of random sites or directions."""
    effects: pd.DataFrame
    """By `draw`, of which 0 is yours: the mean change in entropy and in accuracy, and the share of changed answers."""
    effect: Effect
    """Your edits' mean change in entropy, in nats."""
    p_random: float
    """The chance that random edits change entropy as much, either way; NaN if there were none."""

    def plot(self) -> Figure:
        return intervention_figure(self.frame, self.effects)

    def view(self) -> View:
        shown = self.frame.sort_values("changed", ascending=False, kind="stable").head(SHOWN)
        table = shown[["question", "baseline_answer", "answer", "baseline_entropy", "entropy"]]
        headings = ["question", "answer before", "answer after", "entropy before", "entropy after"]
        return replace(super().view(), table=Table("answers", table.set_axis(headings, axis=1)))


@dataclass(frozen=True)
class Edits:
    """What was done to the model, and how many random controls were asked for."""

    ablated: Sequence[Site] = ()
    how: str = "mean"
    steered: Sequence[Site] = ()
    edited: Sequence[Site] = ()
    """The sites of a user's own functions."""
    n_random: int = RANDOM_DRAWS

    @property
    def in_words(self) -> str:
        kinds = {f"{self.how}-ablating": self.ablated, "steering": self.steered, "editing": self.edited}
        return " and ".join(f"{verb} {_listed(sites)}" for verb, sites in kinds.items() if sites)

    @property
    def controls(self) -> str:
        kinds = [_kind_of_control(site, "sets of sites") for site in self.ablated]
        kinds += [_kind_of_control(site, "directions") for site in self.steered]
        return " and ".join(dict.fromkeys(kinds))


def _kind_of_control(site: Site, otherwise: str) -> str:
    features = features_of(site)
    return otherwise if features is None else "directions" if features.are_directions else "features"


def summarise(
    rows: pd.DataFrame,
    questions: Sequence[Question],
    edits: Edits,
    units: Units,
    seed: int,
    *,
    noise: float = 0.0,
    grader: object = None,
) -> Intervention:
    """The result for a row of each question and `draw`."""
    by_question = {name: rows.pivot(index="row", columns="draw", values=name) for name in READINGS}
    is_graded = not is_custom(grader)  # a cache keeps only the name of a function
    expects_verdict = [isinstance(grader, Judge) or (is_graded and bool(q.aliases)) for q in questions]
    right = _counted_as_right(by_question["known"], expects_verdict)
    is_changed = by_question["answer"].drop(columns=BASELINE).ne(by_question["answer"][BASELINE], axis=0)
    by_measure = {
        "entropy": _tests(_less_baseline(by_question["entropy"]).apply(without_noise), units, seed),
        "accuracy": _tests(_less_baseline(right), units, seed).clip(-1, 1),
        "changed": _shares(is_changed, units),
    }
    tests = pd.concat(by_measure, names=["measure"])
    effects = tests.swaplevel().reset_index().sort_values("draw", kind="stable", ignore_index=True)

    effect = Effect.of("change in nats", tests.loc["entropy"].loc[0])
    test = ControlTest(effect, tests.loc["entropy"]["mean"].to_numpy()[1:], int(units.max()) + 1, noise)

    baseline = rows[rows["draw"] == BASELINE].set_index("row")[READINGS].add_prefix("baseline_")
    edited = rows[rows["draw"] != BASELINE].join(baseline, on="row").sort_values(["draw", "row"])
    edited["question"] = [questions[row].text for row in edited["row"]]
    edited["changed"] = edited["answer"] != edited["baseline_answer"]
    columns = ["question", *READINGS, *baseline.columns, "changed"]
    frame = edited[edited["draw"] == 0][columns].reset_index(drop=True)

    lead = f"On {len(frame):,} question{'s' * (len(frame) > 1)}"
    if edits.in_words:
        n_ungraded = int((frame["known"].isna() & right[0].notna().to_numpy()).sum())
        accuracy = right[[BASELINE, 0]].groupby(units).mean().mean()
        on_answers = [_on_answers(tests, accuracy, n_ungraded, test), *_on_cut_off(rows)]
        finding = " ".join([f"{lead}, {edits.in_words} {_on_entropy(test, edits)}", *on_answers])
    else:
        finding = f"{lead}, nothing was edited. Mean first-token entropy is {frame['entropy'].mean():.2f} nats."
    caveats = ["The test is fair only if the edits were chosen on other questions than these."]
    if not is_graded:
        caveats.append("The cache was graded by a function, which it does not keep. Pass it as grader= for accuracy.")
    return Intervention(
        frame=frame,
        finding=finding,
        caveats=tuple(caveats),
        random=edited[edited["draw"] > 0][["draw", *columns]].reset_index(drop=True),
        effects=effects,
        effect=effect,
        p_random=test.p,
    )


def _counted_as_right(known: pd.DataFrame, expects_verdict: Sequence[bool]) -> pd.DataFrame:
    """1 or 0 for each answer. One with no verdict is wrong, unless its question has no way to be graded at all."""
    can_be_graded = known.notna().any(axis=1) | np.array(expects_verdict)
    return known.astype(float).fillna(0).where(can_be_graded, axis=0)


def _less_baseline(by_draw: pd.DataFrame) -> pd.DataFrame:
    return by_draw.drop(columns=BASELINE).sub(by_draw[BASELINE], axis=0)


def _tests(by_draw: pd.DataFrame, units: Units, seed: int) -> pd.DataFrame:
    """A row for each draw. A question's repeats and rewordings count as one."""
    by_unit = by_draw.astype(float).groupby(units).mean().dropna().to_numpy()
    tests = paired_means(by_unit, seed=seed) if len(by_unit) else pd.DataFrame(index=by_draw.columns, dtype=float)
    return tests.reindex(columns=["mean", "low", "high", "p"]).rename_axis("draw")


def _shares(by_draw: pd.DataFrame, units: Units) -> pd.DataFrame:
    """As `_tests`, for a share of the questions. It has no p, since a single case shows that a share is not zero."""
    by_unit = by_draw.astype(float).groupby(units).mean()
    low, high = proportion_interval(by_unit.sum().to_numpy(), len(by_unit))
    return pd.DataFrame({"mean": by_unit.mean(), "low": low, "high": high, "p": np.nan}).rename_axis("draw")


def _on_entropy(test: ControlTest, edits: Edits) -> str:
    if edits.edited:
        has_moved = test.standing is Standing.TOO_FEW_CONTROLS
        verb = "lowers" if test.effect.value < 0 else "raises"
        change = f"{verb} entropy. The {test.effect.name} is {test.effect.interval}, p = {test.effect.p:.2g}."
        change = change if has_moved else test.on_entropy("edits")
        return f"{change} There is no random control for a function of your own, so another edit might do as much."
    if len(test.controls) < min(edits.n_random, RANDOM_DRAWS):
        return test.on_entropy(edits.controls, few_alternatives(len(test.controls)))
    return test.on_entropy(edits.controls)


def _on_answers(tests: pd.DataFrame, accuracy: pd.Series, n_ungraded: int, test: ControlTest) -> str:
    changed = tests.loc["changed"]["mean"]
    words = f"Of the answers, {changed[0]:.0%} change"
    words += f" (under random edits, {changed[1:].mean():.0%})" if len(test.controls) else ""
    if accuracy.isna().any():
        return words + "."
    low, high = tests.loc["accuracy"].loc[0, ["low", "high"]]
    words += f", and accuracy goes from {accuracy[BASELINE]:.0%} to {accuracy[0]:.0%}"
    if test.standing is not Standing.TOO_FEW_QUESTIONS and low < high:
        words += f" (by {100 * low:+z.0f} to {100 * high:+z.0f} points)".replace("-", "−")
    if n_ungraded:
        words += f", counting as wrong {n_ungraded:,} that could not be graded after the edit"
    return words + "."


def _on_cut_off(rows: pd.DataFrame) -> list[str]:
    """An answer that was wrong when it met the limit of tokens might have gone on to be right."""
    cut_short = rows["draw"][rows["is_cut_off"] & ~rows["known"].fillna(True)]
    before, after = (cut_short == BASELINE).sum(), (cut_short == 0).sum()
    if not before + after:
        return []
    return [
        f"Accuracy may be too low, since max_new_tokens cut off {before:,} of the wrong answers before the edit and "
        f"{after:,} after it."
    ]


def _listed(sites: Sequence[Site]) -> str:
    """A position that they all share is said once, unless it is the usual one."""
    names = ", ".join(sites_in_words(sites)) if len(sites) <= NAMED else f"{len(sites):,} sites"
    position, *others = {site.position for site in sites}
    return names if others or position == "last" else f"{names} at {place_in_words(position)}"
