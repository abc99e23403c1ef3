"""The paper's five claims, each judged by its check. docs/concepts/methods.md gives the rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from metalocus.abstain.evaluation import Evaluation, shown_gain
from metalocus.analysis.entropy import EntropyTest
from metalocus.analysis.groups import RIVALS, checked_effect
from metalocus.analysis.locality import HeadLocality
from metalocus.analysis.variance import VarianceSweep
from metalocus.cache.cache import NAMES
from metalocus.intervene.patch_result import MATCHED, Movement, PatchSweep, beaten
from metalocus.stats import Effect
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.study.experiments import Observations

HOLDS, REVERSED, NOT_DETECTED, NOT_TESTABLE = "holds", "reversed", "not detected", "not testable"
MEDIUM = 0.3  # the |r| that a null result must rule out before "no difference" holds
STANDINGS = {HOLDS: "as the paper claims", REVERSED: "against the paper's claim"}


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims with its verdict. `effect` is the one that `found` speaks of."""

    id: str
    claim: str
    verdict: str
    effect: Effect | None
    reason: str
    paper: str
    found: str = ""
    """What was found, in words that need neither the claim nor the verdict."""

    @property
    def standing(self) -> str:
        return STANDINGS.get(self.verdict, self.verdict)

    def __str__(self) -> str:
        opening = f"{self.standing.capitalize()}: " if self.verdict in STANDINGS else ""
        return f"{opening}{self.found}\n  {self.reason}\n  The paper: {self.claim} Its evidence: {self.paper}"


class Judgement(NamedTuple):
    verdict: str
    effect: Effect | None
    found: str = ""
    """With `{0}` and `{1}` for the groups' names. By default, that nothing was detected or could be tested."""
    caution: str = ""
    """What goes before the result's own finding."""


def judge(seen: Observations, patch: PatchSweep | str, names: tuple[str, str] = NAMES) -> list[Claim]:
    def judged(id: str, result: Any, rule: Callable[[Any], Judgement], subject: str, claim: str, paper: str) -> Claim:
        """A `result` that is text is the reason why there is none."""
        verdict, effect, found, caution = Judgement(NOT_TESTABLE, None) if isinstance(result, str) else rule(result)
        if effect is not None and math.isnan(effect.value):
            verdict, effect = NOT_TESTABLE, None
        if verdict == NOT_TESTABLE or not found:
            found = f"{subject} {'could not be tested' if verdict == NOT_TESTABLE else 'was not detected'}."
        reason = result if isinstance(result, str) else f"{caution} {result.finding}".strip()
        return Claim(id, claim, verdict, effect, reason, paper, found.format(*names))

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
            subject="A difference in attention's locality",
            claim="Attention locality does not differ.",
            paper="p = 0.92 (local heads), 0.86 (global)",
        ),
        judged(
            "variance",
            seen.variance,
            _variance,
            subject="A difference in variance",
            claim="Variance has a locus, and Known is higher at its peak.",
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
            subject="An effect of patching beyond the controls",
            claim="Patching in a Known state lowers entropy, and not as any patch would.",
            paper="−0.091 nats, ρ = −1.00; over 20 pairs, p = 0.165",
        ),
    ]


def _entropy(result: EntropyTest) -> Judgement:
    effect = result.beyond
    if not effect.is_significant:
        return Judgement(NOT_DETECTED, effect)
    if effect.value > 0:
        return Judgement(HOLDS, effect, "Entropy is lower for {0} questions.")
    return Judgement(REVERSED, effect, "Entropy is higher for {0} questions.")


def _locality(result: HeadLocality) -> Judgement:
    """The claim is a null, so it holds only where the head types' intervals rule out a medium effect."""
    types = result.types[result.types["rows"] != "whole prompt"]
    effects = [checked_effect(row) for _, row in types.iterrows()]
    if result.differs:
        differing = [effect for effect, differs in zip(effects, types["differs"], strict=True) if differs]
        effect = result.beyond if result.frame["differs"].any() else differing[0]
        return Judgement(REVERSED, effect, "Some heads attend more locally in one group.")
    widest = max(effects, key=lambda effect: max(-effect.low, effect.high))
    if max(-widest.low, widest.high) >= MEDIUM:
        return Judgement(NOT_TESTABLE, widest, caution=f"There are too few questions to rule out |r| = {MEDIUM}.")
    return Judgement(HOLDS, widest, "Attention is about as local in both groups.")


def _variance(result: VarianceSweep) -> Judgement:
    effect = result.beyond
    if not result.locus:
        return Judgement(NOT_DETECTED, effect, "Variance differs too little to make a locus." * effect.is_significant)
    if effect.value < 0:
        return Judgement(HOLDS, effect, "Variance differs between the groups, and at its peak is higher for {0}.")
    return Judgement(REVERSED, effect, "Variance differs between the groups, but at its peak is higher for {1}.")


def _abstention(result: Evaluation) -> Judgement:
    gain, beyond = result.effect("accuracy_gain"), result.effect("auroc_beyond")
    if result.coverage in (0, 1):
        found = f"The paper's rule {'answers' if result.coverage else 'abstains on'} every question, and gains nothing."
        return Judgement(NOT_DETECTED, result.effect("auroc"), found)
    if shown_gain(gain, beyond) > 0:
        return Judgement(HOLDS, gain, "Abstaining raises accuracy.")
    if shown_gain(gain, beyond) < 0:
        return Judgement(REVERSED, gain, "Abstaining lowers accuracy.")
    if gain.low <= 0 <= gain.high:
        return Judgement(NOT_DETECTED, gain)
    return Judgement(NOT_DETECTED, beyond, f"A gain from abstaining was not detected beyond category, {RIVALS}.")


def _patching(result: PatchSweep) -> Judgement:
    effect, outcome = result.effect, Movement.of(result.tests)
    if len(result.pairs) < FEWEST_PAIRS:
        return Judgement(NOT_TESTABLE, None)
    if result.tests["by_construction"].all() or (outcome.control is None and effect.is_significant):
        return Judgement(NOT_TESTABLE, effect)
    if result.layer in outcome.rises:
        return Judgement(REVERSED, effect, "Patching from {0} questions raises entropy.")
    if not (result.layer in outcome.falls and all(beaten(result.tests, result.layer).values())):
        moves = "Patching from {0} questions moves entropy, but is not shown to do more than the controls."
        return Judgement(NOT_DETECTED, effect, moves * effect.is_significant)
    if MATCHED in result.unavailable:
        return Judgement(
            NOT_TESTABLE, effect, caution="No pair has an entropy-matched donor, so a fall may be by construction."
        )
    return Judgement(HOLDS, effect, "Patching from {0} questions lowers entropy, beyond the controls.")
