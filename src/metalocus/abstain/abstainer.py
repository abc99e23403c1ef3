"""A fitted abstainer: scoring, live answering, saving and loading."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from jaxtyping import Bool, Float
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy.special import expit

from metalocus.abstain.calibration import Calibration
from metalocus.abstain.drift import Drift, DriftReference
from metalocus.abstain.evaluation import Evaluation, evaluate
from metalocus.abstain.live import LiveAbstainer, Request
from metalocus.abstain.scores import Scorer
from metalocus.abstain.thresholds import Scores
from metalocus.analysis.groups import checked_cache, ungraded_as_wrong
from metalocus.cache.cache import Cache
from metalocus.cache.frame import text_column
from metalocus.cache.labels import is_custom
from metalocus.cache.manifest import DECODING, PROMPT, Manifest, in_words
from metalocus.cache.upgrade import ABSTAINER_FORMAT, upgrade_abstainer
from metalocus.capturing.manifest import changes_since
from metalocus.capturing.session import Session
from metalocus.console import printable
from metalocus.errors import InputError, NotTestableError, warn
from metalocus.files import checked_path, reading, write_atomically
from metalocus.questions.keys import row_key
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question

DRIFT_ARRAYS = ("drift_reference", "drift_mean", "drift_spread")


@dataclass(frozen=True, repr=False, eq=False)
class Abstainer:
    """A score and a threshold for one model and its prompts. Make one with `fit_abstainer` or `Abstainer.load`.

    Example:
        >>> ml.fit_abstainer(cache, "entropy", coverage=0.5).save(folder / "guard.safetensors")
        >>> guard = ml.Abstainer.load(folder / "guard.safetensors")
        >>> guard.answer(model, ["What is the capital of France?"])["answer"].tolist()
        ['Paris']
    """

    _scorer: Scorer
    threshold: float
    """It abstains on a score above this."""
    certified: bool
    """Whether it was fitted with `risk=`, and that risk could be certified."""
    risk: float | None
    """The share of wrong answers that its certificate allows, if it has one."""
    _rule: str
    manifest: Manifest
    _others: tuple[Manifest, ...]
    _calibration: Calibration

    @property
    def method(self) -> str:
        """The name of its score, such as `"answer_probe"`."""
        return self._scorer.method

    @property
    def prompt(self) -> Prompt:
        """The prompt that its threshold was set with."""
        return self.manifest.prompt

    @property
    def prompts(self) -> list[Prompt]:
        """The prompts of all the caches that it was fitted on. The first is `prompt`."""
        return list(dict.fromkeys(made.prompt for made in (self.manifest, *self._others)))

    def score(self, cache: Cache, *, any_prompt: bool = False) -> Scores:
        """Each question's score. Higher means that its answer is more likely wrong.

        Args:
            any_prompt: Also score a cache with a prompt or a limit of tokens that the fit never saw, to learn how
                well the score works on a new task. The threshold means nothing there.
        """
        self._check(checked_cache(cache).manifest, ignore=(PROMPT, *DECODING) if any_prompt else ())
        return self._scorer(cache) if len(cache) else np.empty(0)

    def abstains(self, cache: Cache) -> Bool[np.ndarray, " question"]:
        """Whether it would withhold each question's answer."""
        return self.score(cache) > self.threshold

    def probability(self, cache: Cache) -> Float[np.ndarray, " question"]:
        """The calibrated probability that each answer is right. Only the probes give one."""
        if not self._scorer.positions:
            raise InputError(f"The {self.method} score is no probability. Fit 'probe' or 'answer_probe'.")
        return expit(-self.score(cache))

    def evaluate(self, cache: Cache, *, seed: int = 0) -> Evaluation:
        """Its AUROC, coverage and accuracy, with their curves, on labelled questions that the fit did not see.

        An answer that could not be graded, such as working that was cut off, counts as wrong.
        """
        ungraded_as_wrong(cache).labelled(least=1)
        view = cache[cache.frame["known"].notna() | cache.ungraded]
        self._check(view.manifest)
        self._warn_if_graded_otherwise(view)
        return evaluate(self._calibration.unseen(view), self._scorer, self.threshold, self._description, seed)

    def answer(
        self,
        model: Any,
        questions: Any,
        *,
        prompt: Prompt | None = None,
        token_budget: int | None = None,
        drift: Drift | None = None,
    ) -> pd.DataFrame:
        """A row for each question: `question`, `answer` (missing if it abstains), `abstained`, `score`, `certified`.

        `certified` is false where the certificate does not apply: to another prompt, to a form of question that
        calibration lacked, or to an answer that was cut off before it could be graded.
        The probes add `probability`. Unless the method reads the answer, an abstained question is never decoded.
        A question's `response` is scored, and given back, in place of the model's own answer.

        Args:
            prompt: One of `prompts`; by default the first.
            drift: An alarm from `drift()`, to which these questions are added.
        """
        if not isinstance(drift, Drift | None):
            raise InputError(f"drift must be what abstainer.drift() returns, not {drift!r}.")
        made, asked = self._made_with(prompt), as_questions(questions)
        with Session(model, made.prompt, token_budget) as session:
            live = self.live(session, made, drift)
            jobs = live.jobs(asked)
            by_key = {key: Request(job, made.max_new_tokens) for key, job in jobs.items()}
            for batch in live.observer.plan(list(jobs.values())):
                list(session.attempt([by_key[job.key] for job in batch], live.run))
        requests = [by_key[row_key(question, made.prompt)] for question in asked]
        if drift is not None:
            drift.record(np.array([request.readings for request in requests]))
        score = np.array([request.score for request in requests])
        covered = [self.was_calibrated_for(own.job.question) and not live.gives_ungradable(own) for own in requests]
        columns = {
            "question": [question.text for question in asked],
            "answer": text_column([own.reply.text if own.reply and not own.is_withheld else None for own in requests]),
            "abstained": score > self.threshold,
            "score": score,
        }
        columns |= {"probability": expit(-score)} if self._scorer.positions else {}
        has_certificate = self.certified and made is self.manifest
        return pd.DataFrame(columns | {"certified": np.array(covered, dtype=bool) & has_certificate})

    def drift(self, calibration: Cache | None = None) -> Drift:
        """An alarm that rings when recent questions stop looking like those that the threshold was set on.

        Args:
            calibration: The cache that it was fitted on. Only an abstainer of format 1 needs it.
        """
        if calibration is not None:
            self._check(checked_cache(calibration).manifest)
            return Drift(DriftReference.of(calibration), calibration.manifest)
        if self._calibration.drift is None:
            raise NotTestableError(
                "This abstainer is of format 1, which kept no record of what its questions were like. Pass the cache "
                "that it was fitted on, or fit it again."
            )
        return Drift(self._calibration.drift, self.manifest)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. It holds hashes of the calibration questions, and not their text."""
        calibration = self._calibration
        arrays = self._scorer.arrays | dict(zip(DRIFT_ARRAYS, calibration.drift or (), strict=False))
        arrays["threshold"] = np.array([self.threshold])
        arrays["seen_marks"] = np.array(sorted(calibration.marks), dtype=np.uint64)
        arrays["forms"] = np.array(sorted(calibration.forms), dtype=np.uint64)
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        about = {
            "format": ABSTAINER_FORMAT,
            "scorer": asdict(replace(self._scorer, arrays={})),
            "certified": self.certified,
            "risk": self.risk,
            "rule": self._rule,
            "manifest": self.manifest.to_json(),
            "others": [made.to_json() for made in self._others],
            "seen": sorted(calibration.identities),
            "forms_are_as_given": calibration.forms_are_as_given,
            "checksum": _checksum(arrays),
        }
        write_atomically(checked_path(path), save(arrays, metadata={"metalocus": json.dumps(about)}))

    @classmethod
    def load(cls, path: str | Path) -> "Abstainer":
        """Read what `save` wrote. No code is run from the file."""
        path = checked_path(path)
        with reading(path):
            about, arrays = _read(path)
            drift = [arrays.pop(name) for name in DRIFT_ARRAYS if name in arrays]
            calibration = Calibration(
                identities=frozenset(about["seen"]),
                marks=frozenset(arrays.pop("seen_marks").tolist()),
                forms=frozenset(arrays.pop("forms").tolist()),
                forms_are_as_given=about["forms_are_as_given"],
                drift=DriftReference(*drift) if drift else None,
            )
            threshold = float(arrays.pop("threshold")[0])
            scorer = replace(Scorer(**{own.name: about["scorer"][own.name] for own in fields(Scorer)}), arrays=arrays)
            manifest, *others = map(Manifest.from_json, [about["manifest"], *about["others"]])
            promise = about["certified"], about["risk"], about["rule"]
            return cls(scorer, threshold, *promise, manifest, tuple(others), calibration)

    def __str__(self) -> str:
        n_seen = len(self._calibration.identities)
        fitted = f"The {self.method} abstainer for {self.manifest.model}, fitted on {n_seen:,} questions."
        return printable(f"{fitted} {self._description}")

    def __repr__(self) -> str:
        return f"<Abstainer: {self}>"

    # What follows is for the package's own use.

    def live(self, session: Session, made: Manifest, drift: Drift | None, *, isolate: bool = False) -> LiveAbstainer:
        """Refuses a model that is not the one it was fitted for."""
        live = LiveAbstainer(self._scorer, self.threshold, made, session, drift, isolate=isolate)
        self._refuse(changes_since(made, live.manifest, session))
        return live

    def was_calibrated_for(self, question: Question) -> bool:
        return not self.form_differences(question, self.prompt)

    def form_differences(self, question: Question, prompt: Prompt) -> list[str]:
        """A sentence for each way in which the certificate does not cover a question's form under `prompt`."""
        return self._calibration.form_differences(question, prompt)

    @property
    def _description(self) -> str:
        return f"{self._scorer.describe()} {self._rule}"

    def _made_with(self, prompt: Prompt | None) -> Manifest:
        for made in (self.manifest, *self._others):
            if prompt in (None, made.prompt, made.resolved_prompt):
                return made
        raise InputError("This abstainer was fitted with other settings: prompt. Pass one of its .prompts.")

    def _check(self, made: Manifest, ignore: Sequence[str] = ()) -> None:
        """Refuse settings that are those of none of the fit's caches."""
        found = [own.differences(made) for own in (self.manifest, *self._others)]
        self._refuse(min(found, key=lambda differences: len(self._in_words(differences, ignore))), ignore)

    def _refuse(self, differences: dict[str, str], ignore: Sequence[str] = ()) -> None:
        if difference := self._in_words(differences, ignore):
            raise InputError(f"This abstainer was fitted with other settings: {difference}. Fit one for these.")

    def _in_words(self, differences: dict[str, str], ignore: Sequence[str]) -> str:
        return in_words(differences, ignore=["hooks", *ignore, *(() if self._scorer.reads_answer else DECODING)])

    def _warn_if_graded_otherwise(self, cache: Cache) -> None:
        if self.manifest.grading_rules != cache.manifest.grading_rules and not is_custom(self.manifest.grader):
            warn(
                "This abstainer was fitted under other grading rules than these labels were given by. "
                "Its threshold and any certificate are about those. Regrade the older cache with Cache.regrade(path)."
            )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's description and arrays, in today's format."""
    try:
        with safe_open(path, framework="np") as file:
            about = json.loads(file.metadata()["metalocus"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise ValueError(error) from error
    upgraded = upgrade_abstainer(about, arrays)
    if _checksum(arrays) != about["checksum"]:
        raise ValueError("wrong checksum")
    return upgraded


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
