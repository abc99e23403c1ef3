"""The paper's five claims, each judged by its check. docs/concepts/methods.md gives the rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from metalocus.abstain.evaluation import Evaluation, shown_gain
from metalocus.analysis.entropy import EntropyTest
from metalocus.analysis.groups import checked_effect, strongest
from metalocus.analysis.locality import HeadLocality
from metalocus.analysis.variance import VarianceSweep
from metalocus.cache.cache import NAMES
from metalocus.intervene.metrics import ENTROPY
from metalocus.intervene.patch_finding import (
    MATCHED,
    PATCH,
    Movement,
    beaten,
    change_in_words,
    control_in_words,
    rows_of,
)
from metalocus.intervene.patch_result import PatchSweep
from metalocus.sites import Site
from metalocus.stats import Effect
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.study.experiments import Observations

HOLDS, REVERSED, NOT_DETECTED, NOT_TESTABLE = "holds", "reversed", "not detected", "not testable"
MEDIUM = 0.3  # the |r| that a null result must rule out before "no difference" holds
STANDINGS = {
    HOLDS: "agrees with the paper",
    REVERSED: "against the paper",
    NOT_DETECTED: "does not confirm the paper",
    NOT_TESTABLE: "no verdict",
}


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims with its verdict. `effect` is the one that `found` speaks of."""

    id: str
    claim: str
    verdict: str
    effect: Effect | None
    reason: str
    """The experiment's whole finding, or why there is none."""
    paper: str
    found: str
    """What was found, in one sentence that needs neither the claim nor the verdict."""
    evidence: str
    """The few numbers that `found` rests on, or why it could not be tested."""

    @property
    def standing(self) -> str:
        return STANDINGS[self.verdict]

    @property
    def sentence(self) -> str:
        """Whether the run agrees with the paper, and what it found."""
        return f"{self.standing.capitalize()}: {self.found[0].lower()}{self.found[1:]}"


class Judgement(NamedTuple):
    verdict: str
    effect: Effect | None
    found: str = ""
    evidence: str = ""
    """For what is not testable: the cause, unless the result's own finding gives it."""


def judge(seen: Observations, patch: PatchSweep | str, names: tuple[str, str] = NAMES) -> list[Claim]:
    def judged(id: str, result: Any, rule: Callable[..., Judgement], subject: str, claim: str, paper: str) -> Claim:
        """A `result` that is text is the reason why there is none."""
        untested = f"{subject} could not be tested."
        if isinstance(result, str):
            return Claim(id, claim, NOT_TESTABLE, None, result, paper, untested, result)
        verdict, effect, found, evidence = rule(result, names)
        finding = result.finding[:]
        if effect is not None and math.isnan(effect.value):
            return Claim(id, claim, NOT_TESTABLE, None, finding, paper, untested, finding)
        if verdict == NOT_TESTABLE:
            return Claim(id, claim, verdict, effect, f"{evidence} {finding}", paper, untested, evidence)
        return Claim(id, claim, verdict, effect, finding, paper, found, evidence)

    return [
        judged(
            "entropy",
            seen.entropy,
            _entropy,
            subject="A difference in entropy",
            claim="Entropy is lower when the model knows.",
            paper="r = 0.613, p = 6.56e-8",
        ),
        judged(
            "locality",
            seen.locality,
            _locality,
            subject="A difference in how far back heads look",
            claim="Attention heads look as far back when the model knows as when it does not.",
            paper="p = 0.92 (local heads), 0.86 (global)",
        ),
        judged(
            "variance",
            seen.variance,
            _variance,
            subject="A difference in the residual stream's variance",
            claim="Variance differs in some layers, and where it differs most, it is higher when the model knows.",
            paper="layers 9 and 20–27 (blocks 8 and 19–26), peak r = −0.46",
        ),
        judged(
            "abstention",
            seen.papers_gate,
            _abstention,
            subject="A gain from abstaining",
            claim="Abstaining on entropy or variance raises accuracy.",
            paper="accuracy gain 0.056; AUROC 0.804 (entropy), 0.633 (variance)",
        ),
        judged(
            "patching",
            patch,
            _patching,
            subject="The effect of patching",
            claim="Patching in activations from a known question lowers entropy, and not just as any patch would.",
            paper="−0.091 nats, ρ = −1.00; over 20 pairs, p = 0.165",
        ),
    ]


def _entropy(result: EntropyTest, names: tuple[str, str] = NAMES) -> Judgement:
    (first, second), effect, row = names, result.beyond, result.frame.iloc[0]
    evidence = (
        f"Mean entropy is {row['known_mean']:.2f} nats on {first} and {row['unknown_mean']:.2f} on {second} ({effect})."
    )
    if not effect.is_significant:
        found = f"No difference in first-token entropy was detected between {first} and {second} questions."
        return Judgement(NOT_DETECTED, effect, found, evidence)
    verdict, surer = (HOLDS, "surer") if effect.value > 0 else (REVERSED, "less sure")
    found = f"The model is {surer} of its first token on {first} questions than on {second}."
    return Judgement(verdict, effect, found, evidence)


def _locality(result: HeadLocality, names: tuple[str, str] = NAMES) -> Judgement:
    """The claim is a null, so it holds only where the head types' intervals rule out a medium effect."""
    types, (first, second) = result.types[result.types["rows"] != "whole prompt"], names
    effects = [checked_effect(row) for _, row in types.iterrows()]
    if result.differs:
        found = f"Some heads look nearer or further back on {first} questions than on {second}, where the paper found "
        found += "no difference."
        if len(heads := result.frame[result.frame["differs"]]):
            top, effect = strongest(heads), result.beyond
            which = f"{len(heads)} of {len(result.frame)} heads, most of all {Site('head', top['layer'], top['head'])}"
        else:
            top = types[types["differs"]].iloc[0]
            effect, end = checked_effect(top), "most" if top["type"] == "local" else "least"
            which = f"the {end} local quarter of heads"
        nearer = f"nearer on {second if effect.value > 0 else first} questions"
        return Judgement(REVERSED, effect, found, f"That is so for {which}, which looks {nearer} ({effect}).")
    widest = max(effects, key=lambda effect: max(-effect.low, effect.high))
    if max(-widest.low, widest.high) >= MEDIUM:
        cause = f"There are too few questions to rule out a difference of medium size (r = ±{MEDIUM})."
        return Judgement(NOT_TESTABLE, widest, evidence=cause)
    found = f"Attention heads look about as far back on {first} questions as on {second}."
    evidence = f"For the most and the least local heads, a medium difference is ruled out ({widest})."
    return Judgement(HOLDS, widest, found, evidence)


def _variance(result: VarianceSweep, names: tuple[str, str] = NAMES) -> Judgement:
    effect = result.beyond
    if not result.locus:
        found = f"No block was found where the residual stream's variance differs between {names[0]} and {names[1]}"
        found += " questions" + " by enough to count" * effect.is_significant
        evidence = f"The largest difference is at block {result.peak} ({effect})."
        return Judgement(NOT_DETECTED, effect, f"{found}.", evidence)
    verdict, higher = (HOLDS, "higher") if effect.value < 0 else (REVERSED, "lower")
    found = (
        f"The residual stream's variance differs between {names[0]} and {names[1]} questions, and where it differs "
        f"most, it is {higher} on {names[0]} ones."
    )
    blocks = result.frame[result.frame["kind"] == "resid_post"]
    n_higher = (blocks.loc[blocks["layer"].isin(result.locus), "r_beyond"] < 0).sum()
    evidence = (
        f"Of {len(blocks)} blocks, it is higher on {names[0]} ones at {n_higher or 'none'} and lower at "
        f"{len(result.locus) - n_higher or 'none'}. It differs most at block {result.peak} ({effect})."
    )
    return Judgement(verdict, effect, found, evidence)


def _abstention(result: Evaluation, _names: tuple[str, str] = NAMES) -> Judgement:
    gain, beyond, auroc = map(result.effect, ("accuracy_gain", "auroc_beyond", "auroc"))
    if result.coverage in (0, 1):
        found = f"The paper's rule {'answers' if result.coverage else 'abstains on'} every question, and gains nothing."
        return Judgement(NOT_DETECTED, auroc, found, f"Its score has {auroc}, where 0.5 is guessing.")
    abstaining = "Abstaining when entropy or variance signals doubt"
    evidence = (
        f"On held-out questions, answering only the surest {result.coverage:.0%} takes accuracy from "
        f"{result.effect('baseline_accuracy').value:.1%} to {result.accuracy:.1%} ({replace(gain, name='change')})."
    )
    if shown := shown_gain(gain, beyond):
        verdict, raises = (HOLDS, "raises") if shown > 0 else (REVERSED, "lowers")
        return Judgement(verdict, gain, f"{abstaining} {raises} accuracy.", evidence)
    if gain.low <= 0 <= gain.high:
        return Judgement(NOT_DETECTED, gain, f"{abstaining} makes no detectable difference to accuracy.", evidence)
    found = f"{abstaining} is not shown to do more than going by a question's category, length or the like."
    return Judgement(NOT_DETECTED, beyond, found, f"{evidence} Controlling for those, {beyond}; 0.5 is guessing.")


def _patching(result: PatchSweep, names: tuple[str, str] = NAMES) -> Judgement:
    effect, outcome, layer = result.effect, Movement.of(result.tests), result.layer
    if len(result.pairs) < FEWEST_PAIRS:
        return Judgement(NOT_TESTABLE, None, evidence=f"It needs at least {FEWEST_PAIRS} pairs of questions.")
    if result.tests["by_construction"].all():
        return Judgement(NOT_TESTABLE, effect, evidence="What a patch does at that block follows by construction.")
    if outcome.control is None and effect.is_significant:
        return Judgement(NOT_TESTABLE, effect, evidence=f"No patch from other {names[1]} questions ran as a control.")

    patching = f"Patching activations from {names[0]} questions into {names[1]} ones"
    evidence = f"At block {layer}, {change_in_words(rows_of(result.tests, PATCH).loc[layer], ENTROPY)}."
    if layer in outcome.rises:
        return Judgement(REVERSED, effect, f"{patching} raises entropy.", evidence)
    if not effect.is_significant:
        return Judgement(NOT_DETECTED, effect, f"{patching} makes no detectable change to entropy.", evidence)
    if layer not in outcome.falls:
        found = f"{patching} is not shown to move entropy more than a control patch does."
        return Judgement(NOT_DETECTED, effect, found, f"{evidence} {_beside(str(outcome.control), result, names)}")
    if unbeaten := [name for name, is_beaten in beaten(result.tests, layer).items() if not is_beaten]:
        found = f"{patching} lowers entropy, but a control patch may do as much."
        return Judgement(NOT_DETECTED, effect, found, f"{evidence} {_beside(unbeaten[0], result, names)}")
    if MATCHED in result.unavailable:
        cause = (
            f"Entropy falls, but patching from {control_in_words(MATCHED, names)} might do as much, and no pair has "
            "such a question as a control."
        )
        return Judgement(NOT_TESTABLE, effect, evidence=cause)
    return Judgement(HOLDS, effect, f"{patching} lowers entropy, and more than control patches do.", evidence)


def _beside(control: str, result: PatchSweep, names: tuple[str, str]) -> str:
    """How the patch compares with a control that it is not shown to beat."""
    row = rows_of(result.tests, control).loc[result.layer]
    difference = Effect.of("difference", row, ("beyond", "beyond_low", "beyond_high", "beyond_p_adjusted"))
    return f"That is not shown to beat patching from {control_in_words(control, names)} ({difference})."
