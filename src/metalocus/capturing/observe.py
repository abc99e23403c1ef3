"""One batch of questions in, one shard out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metalocus.cache.shard import OPTIONAL, SCHEMA, Shard
from metalocus.capturing.course import Course
from metalocus.capturing.jobs import Job, plan
from metalocus.capturing.supplied import read_supplied, replay
from metalocus.engine.batch import Batch
from metalocus.engine.edits import Keep
from metalocus.engine.generation import Answer
from metalocus.engine.metrics import Distribution, Logits, log_probabilities
from metalocus.engine.session import Session
from metalocus.text.thoughts import Thought

TOP_TOKENS = 10
TOP_DIMENSIONS = 5
Columns = dict[str, Any]


@dataclass(frozen=True)
class Observer:
    """What to keep of each question.

    Attributes:
        attention: Keep the locality scores.
        answer_states: Keep the sites along the answer too.
        gate: Sees the prompts' half of a shard, and says which rows to answer.
    """

    session: Session
    sites: Sequence[str]
    max_new_tokens: int
    attention: bool = True
    answer_states: bool = True
    gate: Callable[[Shard], Bool[np.ndarray, " question"]] | None = None

    @property
    def keep(self) -> Keep:
        return Keep(self.sites, attention=self.attention, room=self.max_new_tokens)

    def plan(self, jobs: Sequence[Job]) -> list[list[Job]]:
        return plan(self.session, jobs, self.keep)

    def __call__(self, jobs: list[Job]) -> Shard:
        """The jobs all have a supplied reply, or none has."""
        session, is_supplied = self.session, jobs[0].reply is not None
        batch = session.run([job.text for job in jobs], replace(self.keep, room=0) if is_supplied else self.keep)
        answers, logits = read_supplied(session, batch, self.max_new_tokens) if is_supplied else ([], batch.logits())
        states, mass = self._prompt_states(batch, jobs), batch.mass() if self.attention else None
        columns = self._prompt_columns(jobs, logits)
        tensors = {f"{at}/{site}": state for at, own in states.items() for site, state in own.items()}
        tensors |= _summaries(list(states["prompt"].values()))
        tensors |= {} if mass is None else _locality(mass, columns["prompt_tokens"], columns["shared_tokens"])
        tensors = self._checked(tensors)
        wanted = np.flatnonzero(self.gate(Shard(_table(columns), tensors))).tolist() if self.gate else range(len(jobs))

        course = None
        if self.answer_states:
            course = Course(session, self.keep, torch.cat(list(states["prompt"].values()), dim=1))
        if is_supplied and course:
            replay(batch, answers, course, mass)
        elif not is_supplied:
            generation = session.generate(course)
            given = dict(zip(wanted, generation.add(batch, self.max_new_tokens, wanted, logits), strict=True))
            if course:
                course.follow(list(given.values()), wanted)
            del batch, logits
            generation.finish()
            answers = [given.get(row) or Answer(0, stop="length") for row in range(len(jobs))]
        columns |= self._answer_columns(jobs, answers)
        if course:
            widths = [state.shape[1] for state in states["prompt"].values()]
            for at, joined in self._checked(course.states()).items():
                by_site = zip(self.sites, joined.split(widths, dim=1), strict=True)
                tensors |= {f"{at}/{site}": state.contiguous() for site, state in by_site}
        if course and self.attention:
            tensors |= self._checked(course.attention())
            columns["token_locality"] = course.locality
        return Shard(_table(columns), tensors)

    def _prompt_states(self, batch: Batch, jobs: list[Job]) -> dict[str, dict[str, Float[Tensor, "question width"]]]:
        """By position and site. A job keeps its subject's last token first, if it has one."""
        first = int(jobs[0].subject is not None)
        spans = {
            "prompt": [range(first + job.n_pooled - 1, first + job.n_pooled) for job in jobs],
            "question_mean": [range(first, first + job.n_pooled) for job in jobs],
        } | ({"subject": [range(1)] * len(jobs)} if first else {})
        return {at: batch.kept_means(self.sites, dict(enumerate(own))) for at, own in spans.items()}

    def _prompt_columns(self, jobs: list[Job], logits: Logits) -> Columns:
        session, first = self.session, Distribution.of(logits, TOP_TOKENS)
        session.backend.check_finite(first.entropy)
        columns = {
            "key": [job.key for job in jobs],
            "prompt_ids": [job.prompt for job in jobs],
            "prompt_tokens": [len(job.prompt) for job in jobs],
            "shared_tokens": [session.n_shared(job.prompt) for job in jobs],
            "entropy": first.entropy.tolist(),
            "varentropy": first.varentropy.tolist(),
            "first_token": session.text.show(first.top_ids[:, 0].tolist()),
            "top_ids": first.top_ids.tolist(),
            "top_logprob": first.top_logprob.tolist(),
        }
        if subjects := [job.subject for job in jobs if job.subject]:
            columns |= {"subject_start": [s.start for s in subjects], "subject_stop": [s.stop for s in subjects]}
        counts = [len(session.text.prompt.shown(job.question).choices) for job in jobs]
        if any(counts) and not session.text.prompt.thinking:
            letters = session.text.letter_tokens(max(counts))
            logp = log_probabilities(logits)
            by_letter = torch.stack([logp[:, ids].logsumexp(-1) for ids in letters], dim=1).tolist()
            columns["option_logprob"] = [own[:count] or None for own, count in zip(by_letter, counts, strict=True)]
        return columns

    def _answer_columns(self, jobs: list[Job], answers: list[Answer]) -> Columns:
        text = self.session.text
        thoughts = [text.thought_in(answer.token_ids[: answer.n_tokens]) for answer in answers]
        columns = {
            "answer": list(map(self._answer_text, jobs, answers, thoughts)),
            "stop": [answer.stop for answer in answers],
            "answer_tokens": [answer.n_tokens for answer in answers],
            "token_ids": [answer.token_ids for answer in answers],
            "token_logprob": [answer.token_logprob for answer in answers],
            "token_entropy": [answer.token_entropy for answer in answers],
            "token_text": [text.show(answer.token_ids, running=True) for answer in answers],
        }
        if found := [thought for thought in thoughts if thought]:
            columns["thought"] = [thought.text for thought in found]
            columns["thought_tokens"] = [thought.n_tokens for thought in found]
            columns["thought_unfinished"] = [thought.is_unfinished for thought in found]
        return columns

    def _answer_text(self, job: Job, answer: Answer, thought: Thought | None) -> str:
        if job.question.response is not None and not (thought and thought.n_tokens):
            return job.question.response
        return self.session.text.answer(answer.token_ids, thought)

    def _checked(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if tensors:
            self.session.backend.check_finite(*tensors.values())
        return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def _table(columns: dict[str, list]) -> pa.Table:
    fields = [SCHEMA.field(name) if name in SCHEMA.names else OPTIONAL.field(name) for name in columns]
    return pa.table(columns, schema=pa.schema(fields))


def _summaries(states: list[Float[Tensor, "question width"]]) -> dict[str, Float[Tensor, "question site"]]:
    """Variance, norm and the largest dimensions' share of the variance, so that a sweep reads no residuals."""
    columns = []
    for state in (state.float() for state in states):
        squares = (state - state.mean(-1, keepdim=True)).square_()
        total, width = squares.sum(-1), state.shape[-1]
        share = squares.topk(min(TOP_DIMENSIONS, width)).values.sum(-1) / total.clamp(min=1e-30)
        columns.append(torch.stack([total / max(width - 1, 1), state.norm(dim=-1), share]))
    names = ("summary/variance", "summary/norm", "summary/top_share")
    return dict(zip(names, torch.stack(columns, dim=-1), strict=True)) if states else {}


def _locality(
    mass: Float[Tensor, "2 question layer head pos"], lengths: list[int], shared: list[int]
) -> dict[str, Float[Tensor, "question layer head"]]:
    position = torch.arange(mass.shape[-1], device=mass.device)
    real = position < position.new_tensor(lengths)[:, None]
    own = real & (position >= position.new_tensor(shared)[:, None])

    def mean(values: Tensor, rows: Tensor) -> Tensor:
        return (values * rows[:, None, None]).sum(-1) / rows.sum(-1)[:, None, None]

    return {
        "attention/locality": mean(mass[0], real),
        "attention/own_locality": mean(mass[0], own),
        "attention/sink": mean(mass[1], own),
    }
