"""One batch of prompts in, one shard out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metalocus.cache.shard import SCHEMA, Shard
from metalocus.cache.store import key_of
from metalocus.engine.decode import decode
from metalocus.engine.readout import distribution
from metalocus.engine.session import Session
from metalocus.text.render import Tokens

TOP_TOKENS = 10
TOP_DIMENSIONS = 5


@dataclass(frozen=True)
class Observer:
    """What to keep of each question.

    Attributes:
        attention: Keep the locality scores.
        answer_states: Keep the sites at the answer's last token too.
        gate: Sees the prompts' half of a shard, and says which rows to answer.
    """

    session: Session
    sites: Sequence[str]
    max_new_tokens: int
    attention: bool = True
    answer_states: bool = True
    gate: Callable[[Shard], Bool[np.ndarray, " question"]] | None = None

    def plan(self, prompts: dict[str, Tokens]) -> list[list[str]]:
        """Batches of texts, the same for any order of the same texts. Long ones go first, to fail early if at all."""
        texts = sorted(prompts, key=lambda text: (-len(prompts[text]), text))
        return self.session.batches(
            texts, [self.session.cost(prompts[t], self.sites, self.max_new_tokens) for t in texts]
        )

    def __call__(self, texts: list[str], prompts: dict[str, Tokens]) -> Shard:
        session, parts = self.session, []
        tokens = [prompts[text] for text in texts]
        for members, run in session.start(tokens, self.sites, room=self.max_new_tokens, attention=self.attention):
            first = distribution(run.first.logits, top=TOP_TOKENS)
            tensors = {f"prompt/{site}": state for site, state in run.first.states.items()}
            tensors |= _summaries([run.first.states[site] for site in self.sites])
            lengths, shared = [len(tokens[i]) for i in members], [session.n_shared(tokens[i]) for i in members]
            if run.mass is not None:
                tensors |= _locality(run.mass, lengths, shared)
            session.check_finite(first.entropy, *tensors.values())
            tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
            columns = {
                "key": [key_of(texts[i]) for i in members],
                "prompt_ids": [tokens[i] for i in members],
                "prompt_tokens": lengths,
                "shared_tokens": shared,
                "entropy": first.entropy.tolist(),
                "varentropy": first.varentropy.tolist(),
                "first_token": session.backend.tokenizer.batch_decode(first.top_ids[:, :1].tolist()),
                "top_ids": first.top_ids.tolist(),
                "top_logprob": first.top_logprob.tolist(),
            }
            wanted = self.gate(Shard(_table(columns), tensors)) if self.gate else None
            answers = decode(session, run, first, self.max_new_tokens, wanted=wanted, keep_states=self.answer_states)
            columns |= {
                "answer": answers.text,
                "stop": answers.stop,
                "answer_tokens": answers.n_tokens,
                "token_ids": answers.token_ids,
                "token_logprob": answers.token_logprob,
                "token_entropy": answers.token_entropy,
            }
            tensors |= {f"answer/{site}": state.cpu() for site, state in answers.states.items()}
            parts.append(Shard(_table(columns), tensors))
        joined = {name: torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors}
        return Shard(pa.concat_tables([part.table for part in parts]), joined)


def _table(columns: dict[str, list]) -> pa.Table:
    return pa.table(columns, schema=pa.schema([SCHEMA.field(name) for name in columns]))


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
