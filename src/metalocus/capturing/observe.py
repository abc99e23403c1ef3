"""One batch of prompts in, one shard out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metalocus.cache.shard import OPTIONAL, SCHEMA, Shard
from metalocus.cache.store import key_of
from metalocus.engine.edits import Keep, Text
from metalocus.engine.generation import Answer
from metalocus.engine.metrics import Distribution
from metalocus.engine.session import Session
from metalocus.text.align import Subject
from metalocus.text.render import Tokens

TOP_TOKENS = 10
TOP_DIMENSIONS = 5


@dataclass(frozen=True)
class Observer:
    """What to keep of each question.

    Attributes:
        attention: Keep the locality scores.
        answer_states: Keep the sites at the answer's last token too.
        subjects: By its text, each question's subject, at whose last token the sites are kept too.
        gate: Sees the prompts' half of a shard, and says which rows to answer.
    """

    session: Session
    sites: Sequence[str]
    max_new_tokens: int
    attention: bool = True
    answer_states: bool = True
    subjects: Mapping[str, Subject] = field(default_factory=dict)
    gate: Callable[[Shard], Bool[np.ndarray, " question"]] | None = None

    @property
    def keep(self) -> Keep:
        return Keep(self.sites, attention=self.attention, room=self.max_new_tokens)

    def plan(self, prompts: dict[str, Tokens]) -> list[list[str]]:
        """Batches of texts, the same for any order of the same texts. Long ones go first, to fail early if at all."""
        texts = sorted(prompts, key=lambda text: (-len(prompts[text]), text))
        return self.session.batches(texts, [self.session.cost(Text(prompts[text]), self.keep) for text in texts])

    def __call__(self, texts: list[str], prompts: dict[str, Tokens]) -> Shard:
        session, tokens = self.session, [prompts[text] for text in texts]
        subjects = [self.subjects[text] for text in texts] if self.subjects else []
        kept = [(subject.stop - 1, -1) for subject in subjects] or [(-1,)] * len(texts)
        batch = session.run([Text(own, kept=at) for own, at in zip(tokens, kept, strict=True)], self.keep)
        logits = batch.logits()
        first = Distribution.of(logits, TOP_TOKENS)
        states = [batch.kept_of_each(site) for site in self.sites]
        tensors = {f"prompt/{site}": state for site, state in zip(self.sites, states, strict=True)} | _summaries(states)
        lengths, shared = list(map(len, tokens)), list(map(session.n_shared, tokens))
        if subjects:
            tensors |= {f"subject/{site}": batch.kept_of_each(site, 0) for site in self.sites}
        if self.attention:
            tensors |= _locality(batch.mass(), lengths, shared)
        session.backend.check_finite(first.entropy, *tensors.values())
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        columns = {
            "key": list(map(key_of, texts)),
            "prompt_ids": tokens,
            "prompt_tokens": lengths,
            "shared_tokens": shared,
            "entropy": first.entropy.tolist(),
            "varentropy": first.varentropy.tolist(),
            "first_token": session.text.show(first.top_ids[:, 0].tolist()),
            "top_ids": first.top_ids.tolist(),
            "top_logprob": first.top_logprob.tolist(),
        }

        if subjects:
            columns |= {"subject_start": [s.start for s in subjects], "subject_stop": [s.stop for s in subjects]}

        wanted = np.flatnonzero(self.gate(Shard(_table(columns), tensors))).tolist() if self.gate else range(len(texts))
        generation = session.generate(self.sites if self.answer_states else ())
        given = dict(zip(wanted, generation.add(batch, self.max_new_tokens, wanted, logits), strict=True))
        del batch, logits
        generation.finish()
        answers = [given.get(row) or Answer(0, stop="length") for row in range(len(texts))]
        columns |= {
            "answer": [session.text.answer(answer.token_ids) for answer in answers],
            "stop": [answer.stop for answer in answers],
            "answer_tokens": [answer.n_tokens for answer in answers],
            "token_ids": [answer.token_ids for answer in answers],
            "token_logprob": [answer.token_logprob for answer in answers],
            "token_entropy": [answer.token_entropy for answer in answers],
        }
        if generation.hooks:
            joined = torch.stack([answer.state for answer in answers if answer.state is not None])
            session.backend.check_finite(joined)
            by_site = joined.cpu().split([state.shape[1] for state in states], dim=1)
            tensors |= {f"answer/{site}": own.contiguous() for site, own in zip(self.sites, by_site, strict=True)}
        return Shard(_table(columns), tensors)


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
