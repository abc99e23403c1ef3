"""Experiment 1: is the first token's entropy lower when the model knows?"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from metalocus.analysis.groups import RIVALS, Groups, effect_of
from metalocus.cache.cache import Cache
from metalocus.errors import warn
from metalocus.stats import Effect
from metalocus.views.observations import entropy_figure
from metalocus.views.result import Result

MEASURES = ["entropy", "varentropy"]
DOMINANT = 0.5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EntropyTest(Result):
    """`frame` has a row for entropy and one for varentropy; its `p` is one-sided, as the paper's is."""

    effect: Effect
    """Entropy's r within categories."""
    beyond: Effect
    """The same among questions that are alike in the `rivals`. The finding is worded from this."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding tell the groups apart, each alone."""
    auroc: float
    """Pooled, for telling the second group by its higher entropy."""
    first_tokens: pd.DataFrame
    questions: pd.DataFrame
    names: tuple[str, str]

    def plot(self) -> Figure:
        return entropy_figure(self.questions, self.names)


def entropy_test(cache: Cache, *, by_category: bool = True) -> EntropyTest:
    """Compare the entropy and varentropy of the first generated token, in nats, between the two groups.

    Args:
        by_category: Word the finding from comparisons within categories, so that a difference between topics
            does not pass for one of knowledge.

    Example:
        >>> result = ml.entropy_test(cache)
        >>> result.auroc > 0.6
        True
        >>> result.save(folder / "entropy.csv")
    """
    groups = Groups.of(cache, by_category=by_category)
    questions = cache.frame.dropna(subset="known")
    frame = groups.compare(questions[MEASURES].to_numpy(), alternative="less")
    frame.insert(0, "measure", MEASURES)
    frame["auroc"] = (1 + frame["r"]) / 2
    row = frame.iloc[0]
    effect, beyond = effect_of(row, "r_within", "p_within"), effect_of(row, "r_beyond", "p_beyond")
    finding = _finding(groups, row, beyond)

    tokens = (
        questions["first_token"].value_counts(normalize=True).head(10).rename_axis("token").reset_index(name="share")
    )
    commonest = ", ".join(f"{token!r} ({share:.0%})" for token, share in tokens.head(3).itertuples(index=False))
    caveats = [*groups.caveats, _without_controls(row, effect, beyond), f"The commonest first tokens are {commonest}."]
    if tokens["share"][0] > DOMINANT:
        dominance = (
            f"{tokens['share'][0]:.0%} of answers begin with {tokens['token'][0]!r}, so entropy measures phrasing "
            "more than knowledge. Use a prompt after which the answer comes first, such as the default."
        )
        if cache.prompt.thinking or cache.manifest.grader == "number":
            dominance = f"{dominance.partition(' Use a prompt')[0]} token_sweep reads the rest of the answer."
        warn(dominance)
        finding += f" {dominance}"
    if cut := int((questions["stop"] == "length").sum()):
        caveats.append(f"{cut:,} of {len(questions):,} answers were cut off, and may have gone on to the gold answer.")
    return EntropyTest(
        frame=frame,
        finding=finding,
        caveats=tuple(caveats),
        effect=effect,
        beyond=beyond,
        rivals=groups.rivals,
        auroc=float(row["auroc"]),
        first_tokens=tokens,
        questions=questions,
        names=groups.names,
    )


def _finding(groups: Groups, row: pd.Series, beyond: Effect) -> str:
    first, second = groups.names
    means = f"Mean entropy is {row['known_mean']:.2f} nats for {first} and {row['unknown_mean']:.2f} for {second}."
    if np.isnan(beyond.value):
        return f"{groups.untestable()} {means}"
    if beyond.is_significant:
        word = "lower" if beyond.value > 0 else "higher"
        opening = f"First-token entropy is {word} for {groups.first_in_words} than for {second} ones."
    else:
        opening = f"No difference in first-token entropy was detected between {groups.both_in_words}."
    return f"{opening} {means} The effect size is {beyond}. {groups.method_in_words}"


def _without_controls(row: pd.Series, effect: Effect, beyond: Effect) -> str:
    pooled = f"Over all questions at once, entropy tells the groups apart with an AUROC of {row['auroc']:.3f}."
    if np.isnan(effect.value) or effect == beyond:
        return pooled
    return f"Without controlling for {RIVALS}, {replace(effect, p=None)}. {pooled}"
