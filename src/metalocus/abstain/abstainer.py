"""A fitted abstainer: scoring, live answering, saving and loading."""

import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from jaxtyping import Bool, Float
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy.special import expit

from metalocus.abstain.evaluation import Evaluation, evaluate
from metalocus.abstain.scores import Scorer, Scores
from metalocus.abstain.seen import unseen
from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.cache.frame import text_column
from metalocus.cache.labels import count_changed
from metalocus.cache.manifest import Manifest, in_words
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from metalocus.cache.upgrade import upgrade_abstainer
from metalocus.capturing.jobs import jobs_for
from metalocus.capturing.manifest import changes_since, manifest_of
from metalocus.capturing.observe import Observer
from metalocus.console import printable
from metalocus.engine.session import Session
from metalocus.errors import InputError, warn
from metalocus.files import check_format, checked_path, reading, write_atomically
from metalocus.questions.keys import row_key
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.questions.slots import checked_slots

FORMAT = 2


@dataclass(frozen=True, repr=False, eq=False)
class Abstainer:
    """A score and a threshold for one model and one prompt. Make one with `fit_abstainer` or `Abstainer.load`."""

    _scorer: Scorer
    threshold: float
    """It abstains on a score above this."""
    certified: bool
    """Whether it was fitted with `risk=`, and that risk could be certified."""
    _rule: str
    manifest: Manifest
    _seen: frozenset[str]

    @property
    def method(self) -> str:
        return self._scorer.method

    @property
    def prompt(self) -> Prompt:
        return self.manifest.prompt

    def score(self, cache: Cache) -> Scores:
        """Higher means more likely wrong."""
        self._refuse(self.manifest.differences(checked_cache(cache).manifest))
        return self._scorer(cache) if len(cache) else np.empty(0)

    def abstains(self, cache: Cache) -> Bool[np.ndarray, " question"]:
        return self.score(cache) > self.threshold

    def probability(self, cache: Cache) -> Float[np.ndarray, " question"]:
        """The calibrated probability that each answer is right. Only the probes give one."""
        if not self._scorer.positions:
            raise InputError(f"The {self.method} score is no probability. Fit 'probe' or 'answer_probe'.")
        return expit(-self.score(cache))

    def evaluate(self, cache: Cache, *, seed: int = 0) -> Evaluation:
        """The paper's Table 3 and its curves, on labelled questions that the fit did not see."""
        view, _ = checked_cache(cache).labelled(least=1)
        self._refuse(self.manifest.differences(view.manifest))
        if seen := len(self._seen.intersection(view.identities)):
            raise InputError(
                f"{seen:,} of these questions were used to fit this abstainer, which would flatter it. "
                "Fit on one part of cache.split(), and evaluate on the other."
            )
        self._warn_if_graded_otherwise(view)
        view = unseen(self._scorer, view)
        scores = self.score(view)
        probability = expit(-scores) if self._scorer.positions else None
        signals = self._scorer.signals(view)
        return evaluate(view, self.method, scores, scores > self.threshold, signals, probability, str(self), seed)

    def answer(self, model: Any, questions: Any, *, token_budget: int | None = None) -> pd.DataFrame:
        """A row for each question: `question`, `answer` (missing if it abstains), `abstained` and `score`.

        The probes add `probability`. Unless the method reads the answer, an abstained question is never decoded.
        """
        with Session(model, self.prompt, token_budget) as session:
            return self._answer(session, as_questions(questions))

    def _answer(self, session: Session, questions: list[Question]) -> pd.DataFrame:
        limit = self.manifest.max_new_tokens
        live = manifest_of(session, self._scorer.sites, limit)
        self._refuse(changes_since(self.manifest, live, session))
        checked_slots(self.prompt, questions, required=self.manifest.slots)
        jobs = jobs_for(session, questions, limit)
        scores: dict[str, float] = {}

        def worth_answering(shard: Shard) -> np.ndarray:
            keys = shard.table["key"].to_pylist()
            unlabelled = dict.fromkeys(("known", "exact_match"), [None] * len(keys))
            found = self._scorer(Cache(Rows(live, [shard]), [jobs[key].question for key in keys], unlabelled))  # type: ignore[arg-type]
            scores.update(zip(keys, found, strict=True))
            return found <= self.threshold

        reads_answer = "answer" in self._scorer.positions
        observer = Observer(
            session,
            live.sites,
            limit,
            attention=False,
            answer_states=reads_answer,
            gate=None if reads_answer else worth_answering,
        )
        answers: dict[str, str] = {}
        for batch in observer.plan(list(jobs.values())):
            for shard in session.attempt(batch, observer):
                answers.update(zip(shard.table["key"].to_pylist(), shard.table["answer"].to_pylist(), strict=True))
                if reads_answer:
                    worth_answering(shard)

        keys, texts = [row_key(q, self.prompt) for q in questions], [q.text for q in questions]
        score = np.array([scores[key] for key in keys])
        abstained = score > self.threshold
        given = [None if withheld else answers[key] for key, withheld in zip(keys, abstained, strict=True)]
        columns = {"question": texts, "answer": text_column(given), "abstained": abstained, "score": score}
        return pd.DataFrame(columns | ({"probability": expit(-score)} if self._scorer.positions else {}))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. It holds hashes of the calibration questions, and not their text."""
        arrays = {name: np.ascontiguousarray(array) for name, array in self._scorer.arrays.items()}
        arrays["threshold"] = np.array([self.threshold])
        about = {
            "format": FORMAT,
            "scorer": asdict(replace(self._scorer, arrays={})),
            "certified": self.certified,
            "rule": self._rule,
            "manifest": self.manifest.to_json(),
            "seen": sorted(self._seen),
            "checksum": _checksum(arrays),
        }
        write_atomically(checked_path(path), save(arrays, metadata={"metalocus": json.dumps(about)}))

    @classmethod
    def load(cls, path: str | Path) -> "Abstainer":
        """Read what `save` wrote. No code is run from the file."""
        path = checked_path(path)
        with reading(path):
            try:
                with safe_open(path, framework="np") as file:
                    about = json.loads(file.metadata()["metalocus"])
                    check_format(path, about["format"], FORMAT)
                    about = upgrade_abstainer(about)
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            except SafetensorError as error:
                raise ValueError(error) from error
            if _checksum(arrays) != about["checksum"]:
                raise ValueError("wrong checksum")
            threshold = float(arrays.pop("threshold")[0])
            fitted = [about["scorer"][name] for name in ("method", "blocks", "signs", "locus_found", "probe_sites")]
            manifest = Manifest.from_json(about["manifest"])
            scorer = replace(Scorer(*fitted), arrays=arrays)
            return cls(scorer, threshold, about["certified"], about["rule"], manifest, frozenset(about["seen"]))

    def __str__(self) -> str:
        fitted = f"The {self.method} abstainer for {self.manifest.model}, fitted on {len(self._seen):,} questions."
        return printable(f"{fitted} {self._scorer.describe()} {self._rule}")

    def __repr__(self) -> str:
        return f"<Abstainer: {self}>"

    def _refuse(self, differences: dict[str, str]) -> None:
        decoding = [] if "answer" in self._scorer.positions else ["max_new_tokens", "stop tokens"]
        if difference := in_words(differences, ignore=["hooks", *decoding]):
            raise InputError(f"This abstainer was fitted with other settings: {difference}. Fit one for these.")

    def _warn_if_graded_otherwise(self, cache: Cache) -> None:
        ours, theirs = self.manifest.grading_rules, cache.manifest.grading_rules
        if ours == theirs:
            return
        changes_under = partial(count_changed, cache.questions, cache.column("answer").tolist(), cache.frame["known"])
        if not changes_under(theirs) and (changed := changes_under(ours)):  # a user's own labels follow neither
            warn(
                f"This abstainer was fitted under other grading rules, which would change {changed:,} of these labels. "
                "Its threshold and any certificate are about those. Regrade the older cache with relabel('alias')."
            )


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
