"""Many edits of the last prompt token's residual, each read as a next-token distribution, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.engine.readout import distribution
from metalocus.engine.session import Session
from metalocus.sites import resid_post
from metalocus.text.render import Tokens


@dataclass(frozen=True)
class Edits:
    """Edit i adds `scale[i] * shifts[shift[i]]` to prompt `prompt[i]` after block `layer[i]`."""

    prompt: Int[np.ndarray, " edit"]
    layer: Int[np.ndarray, " edit"]
    shift: Int[np.ndarray, " edit"]
    scale: Float[np.ndarray, " edit"]
    shifts: Float[Tensor, "shift d_model"]
    watch: Int[np.ndarray, "edit watch"]
    """Tokens whose probabilities to read; -1 for none."""


class Bench:
    """Prompts that have been run once, ready to be edited at `layers` (ascending)."""

    def __init__(self, session: Session, prompts: Sequence[Tokens], layers: Sequence[int]) -> None:
        self.session, self.layers = session, layers
        sites = [resid_post(layer) for layer in layers]
        self._runs = list(session.start(prompts, sites))
        order = np.argsort(np.concatenate([members for members, _ in self._runs]))
        firsts = [run.first for _, run in self._runs]
        unedited = [distribution(first.logits) for first in firsts]
        entropy = torch.cat([part.entropy for part in unedited])[order]
        session.check_finite(entropy)
        self.entropy: Float[np.ndarray, " prompt"] = entropy.cpu().double().numpy()
        self.top: Int[np.ndarray, " prompt"] = torch.cat([part.top_ids[:, 0] for part in unedited])[order].cpu().numpy()
        states = [torch.stack([first.states[site] for site in sites], dim=1) for first in firsts if sites]
        self.states: Float[Tensor, "prompt layer d_model"] = torch.cat(states)[order].float() if sites else entropy[:0]

    def read(self, edits: Edits) -> tuple[pd.DataFrame, Float[np.ndarray, "edit watch"]]:
        """Each edit's `entropy`, `baseline_entropy`, `top_token_id` and `top_token`, and the watched probabilities."""
        device, size = self.session.backend.device, self.session.budget
        watch, scale = (torch.as_tensor(x, device=device) for x in (edits.watch, edits.scale.astype(np.float32)))
        shifts, depth = edits.shifts.to(device), np.searchsorted(self.layers, edits.layer)
        done, parts = [], []
        for members, run in self._runs:
            mine = np.flatnonzero(np.isin(edits.prompt, members))
            mine = mine[np.argsort(edits.layer[mine], kind="stable")]
            idle, active = mine[edits.scale[mine] == 0], mine[edits.scale[mine] != 0]
            for chunk in _pieces(idle, 64):  # adding nothing leaves the prompt's own logits
                logits = run.first.logits[np.searchsorted(members, edits.prompt[chunk])]
                parts.append(distribution(logits, watch=watch[chunk]))
            for chunk in _pieces(active, size):
                states = (
                    self.states[edits.prompt[chunk], depth[chunk]] + scale[chunk, None] * shifts[edits.shift[chunk]]
                )
                start, watched = 0, watch[chunk]
                for logits in run.branch(np.searchsorted(members, edits.prompt[chunk]), edits.layer[chunk], states):
                    parts.append(distribution(logits, watch=watched[start : start + len(logits)]))
                    start += len(logits)
            done += [idle, active]
        order = np.argsort(np.concatenate(done))
        entropy = torch.cat([part.entropy for part in parts])
        self.session.check_finite(entropy)
        top = torch.cat([part.top_ids[:, 0] for part in parts]).cpu().numpy()[order]
        words = {token: self.session.backend.tokenizer.decode([token]) for token in np.unique(top).tolist()}
        columns = {
            "entropy": entropy.cpu().double().numpy()[order],
            "baseline_entropy": self.entropy[edits.prompt],
            "top_token": [words[token] for token in top.tolist()],
            "top_token_id": top,
        }
        return pd.DataFrame(columns), torch.cat([part.watched for part in parts]).cpu().double().numpy()[order]


def _pieces(items: np.ndarray, size: int) -> list[np.ndarray]:
    return [items[start : start + size] for start in range(0, len(items), size)]
