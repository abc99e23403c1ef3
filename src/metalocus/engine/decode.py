"""Greedy decoding: pure argmax, whatever the model's generation config says."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metalocus.engine.readout import Distribution, Pass, distribution
from metalocus.engine.session import Session

# Finding the finished rows makes the host wait for an accelerator, so there they ride along for a few steps.
DROP_EVERY = {"cpu": 1}


@dataclass(frozen=True)
class Answers:
    """A row for each prompt of a pass. The token lists end with the stop token, where there was one."""

    text: list[str]
    stop: list[str]
    n_tokens: list[int]
    token_ids: list[list[int]]
    token_logprob: list[list[float]]
    token_entropy: list[list[float]]
    states: dict[str, Float[Tensor, "row width"]]
    """At the answer's last token; for an empty answer, at the prompt's."""


def decode(
    session: Session,
    run: Pass,
    first: Distribution,
    max_new_tokens: int,
    *,
    wanted: Bool[np.ndarray, " row"] | None = None,
    keep_states: bool = True,
) -> Answers:
    """Answer the `wanted` rows; the others cost nothing and get no tokens."""
    device, n = session.backend.device, len(first.entropy)
    ends_turn, has_break, ends_line, has_text = session.text.stop_tables(run.first.logits.shape[-1]).to(device)
    rows = torch.as_tensor(np.arange(n) if wanted is None else np.flatnonzero(wanted), device=device)
    ids = torch.full((n, max_new_tokens), -1, device=device)
    scores = torch.zeros(2, n, max_new_tokens, device=device)
    states = {site: state.clone() for site, state in run.first.states.items()} if keep_states else {}
    going, started, stopped = torch.ones(n, dtype=torch.bool, device=device), ids[:, 0] > 0, ids[:, 0] > 0
    token, logprob, entropy = first.top_ids[rows, 0], first.top_logprob[rows, 0], first.entropy[rows]
    drop_every = DROP_EVERY.get(device.type, 4)

    for step in range(max_new_tokens):
        live = going[rows]
        ids[rows, step] = torch.where(live, token, -1)
        scores[:, rows, step] = torch.where(live, torch.stack([logprob, entropy]), 0)
        stops = ends_turn[token] | ends_line[token] | (has_break[token] & started[rows])
        started[rows] |= has_text[token]
        stopped[rows] |= stops & live
        going[rows] = live & ~stops
        if step % drop_every == 0:
            rows, token = rows[going[rows]], token[going[rows]]
        if not len(rows) or (step == max_new_tokens - 1 and not states):
            break
        after = run.advance(rows, token)
        for site, state in states.items():
            state[rows] = torch.where(going[rows, None], after.states[site], state[rows])
        now = distribution(after.logits)
        token, logprob, entropy = now.top_ids[:, 0], now.top_logprob[:, 0], now.entropy

    session.check_finite(scores, *states.values())
    tokens = [[token for token in row if token >= 0] for row in ids.tolist()]
    logprobs, entropies = ([row[: len(t)] for row, t in zip(part, tokens, strict=True)] for part in scores.tolist())
    ended = stopped.tolist()
    stop = [
        "length" if not done else "end_of_turn" if row[-1] in session.text.stop_ids else "line_end"
        for row, done in zip(tokens, ended, strict=True)
    ]
    counts = [len(row) - done for row, done in zip(tokens, ended, strict=True)]
    return Answers([session.text.answer(row) for row in tokens], stop, counts, tokens, logprobs, entropies, states)
