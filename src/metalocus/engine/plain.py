"""The plain path: the model's own attention and masks, on texts of one length, so that nothing is padded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend, Hook
from metalocus.engine.edits import Edit, Keep, Text, Trial
from metalocus.engine.metrics import Metric, Targets, in_pieces
from metalocus.engine.step import Step
from metalocus.engine.taps import Taps
from metalocus.engine.tiles import attention_mass
from metalocus.errors import ModelError
from metalocus.sites import FINAL_NORM

STRIDE = 256  # tokens of a long text that are run at once over a cache, which keeps memory linear in its length


class PlainPass:
    """Texts that have been run. Without `cached`, whatever follows runs each whole text again."""

    def __init__(
        self,
        backend: Backend,
        texts: Sequence[Text],
        keep: Keep,
        *,
        prefix: "PlainPass | None",
        shared: int,
        cached: bool,
    ) -> None:
        self.backend, self.texts = backend, texts
        self.tokens = torch.as_tensor(
            np.stack([text.tokens for text in texts]), dtype=torch.long, device=backend.device
        )
        n_rows, length = self.tokens.shape
        self.past = None
        if prefix is not None:
            self.past = backend.driver.fork_cache(prefix.past, self.tokens.new_zeros(n_rows), shared)
        elif cached:
            self.past = backend.driver.empty_cache(n_rows)
        self.kept_starts = np.cumsum([0, *(len(text.kept) for text in texts)])
        kept = np.concatenate([row * length + text.kept_tokens for row, text in enumerate(texts)])
        taps = _taps(backend, [text.edits for text in texts], length, keep.hooks, kept)

        self._masses = [prefix.mass()[..., :shared].expand(-1, n_rows, -1, -1, -1)] if prefix and keep.attention else []
        n_read, logits = max(text.n_read for text in texts), list[Tensor]()
        stride = STRIDE if cached else length
        for start in range(shared, length, stride):
            by_block: list[Tensor] = []

            def keep_mass(pattern: Tensor, into: list[Tensor] = by_block) -> None:
                into.append(attention_mass(pattern).to(backend.device))

            hooks = [(name, keep_mass) for name in pattern_hooks(backend)] if keep.attention else []
            so_far = self.tokens[:, : start + stride]
            logits = [*logits[-n_read:], forward(backend, so_far, taps, self.past, start, n_read, hooks)]
            self._masses += [rearrange(by_block, "layer two row head pos -> two row layer head pos")] if hooks else []
        self.kept, self._logits = taps.kept, torch.cat(logits, dim=1)[:, -n_read:]

    def mass(self) -> Float[Tensor, "2 text layer head pos"]:
        return torch.cat(self._masses, dim=-1)

    def cost(self, trial: Trial) -> int:
        return max(2, self.tokens.shape[1] // 4, self.tokens.shape[1] - self._start(trial))

    def read(self, trials: Sequence[Trial], metric: Metric, targets: Targets) -> Float[Tensor, "read ..."]:
        """The metric at each token that the trials read, in order."""
        together = defaultdict(list)
        for number, trial in enumerate(trials):
            alone = number if self.backend.runs_users_code else None
            together[bool(trial.edits), self._start(trial), self.texts[trial.text].n_read, alone].append(number)
        own_targets = targets.split([self.texts[trial.text].n_read for trial in trials])
        values: dict[int, Tensor] = {}
        for (edited, start, n_read, _), numbers in together.items():
            rows = self.tokens.new_tensor([trials[number].text for number in numbers])
            if edited:
                taps = _taps(self.backend, [trials[number].edits for number in numbers], self.tokens.shape[1])
                past = self.backend.driver.fork_cache(self.past, rows, start) if start else None
                logits = forward(self.backend, self.tokens[rows], taps, past, start, n_read).flatten(0, 1)
            else:
                logits = self._logits[rows, -n_read:].flatten(0, 1)
            about = torch.cat([own_targets[number] for number in numbers])
            read = in_pieces(metric.of_all_logits, logits, about)
            values.update(zip(numbers, read.split(n_read), strict=True))
        return torch.cat([values[number] for number in range(len(trials))])

    def _start(self, trial: Trial) -> int:
        text = self.texts[trial.text]
        return 0 if self.past is None else min([len(text) - text.n_read, *(edit.tokens.start for edit in trial.edits)])


class Cohort:
    """A `Decoder` for some texts of one pass, which no other can join."""

    def __init__(self, run: PlainPass, texts: Sequence[int], keep: Keep) -> None:
        self.backend, self.keep = run.backend, keep
        self.tokens, self.past, self.edits = run.tokens, run.past, [text.edits for text in run.texts]
        self.retain(texts)

    def retain(self, staying: Sequence[int]) -> list[int]:
        rows = self.tokens.new_tensor(staying)
        self.tokens, self.edits = self.tokens[rows], [self.edits[row] for row in staying]
        if self.past is not None:
            self.past = self.backend.driver.fork_cache(self.past, rows, self.tokens.shape[1])
        return list(staying)

    def step(self, tokens: Int[np.ndarray, " row"]) -> Step:
        self.tokens = torch.cat([self.tokens, self.tokens.new_tensor(tokens)[:, None]], dim=1)
        n_rows, length = self.tokens.shape
        taps = _taps(self.backend, self.edits, length, self.keep.hooks, np.arange(1, n_rows + 1) * length - 1)
        start = 0 if self.past is None else length - 1
        by_block: list[Tensor] = []

        def keep_mass(pattern: Tensor) -> None:
            by_block.append(attention_mass(pattern[..., -1:, :])[..., 0].to(self.backend.device))

        hooks = [(name, keep_mass) for name in pattern_hooks(self.backend)] if self.keep.attention else []
        logits = forward(self.backend, self.tokens, taps, self.past, start, hooks=hooks)[:, 0]
        return Step(logits, taps.kept, torch.stack(by_block, dim=2) if hooks else None)


def pattern_hooks(backend: Backend) -> list[str]:
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(backend.n_layers)]
    if not all(name in backend.points for name in names):
        raise ModelError(
            f"{backend.name} has blocks without attention patterns. Use a model with attention in every block."
        )
    return names


def forward(
    backend: Backend,
    tokens: Int[Tensor, "row pos"],
    taps: Taps | None = None,
    past: Any = None,
    start: int = 0,
    n_read: int = 1,
    hooks: Sequence[tuple[str, Hook]] = (),
) -> Float[Tensor, "row read vocab"]:
    """The last tokens' logits, from the model's own head. `past` holds the tokens before `start`."""
    hooks = list(hooks)
    if taps is not None:
        numbers = np.arange(taps.n_tokens).reshape(len(tokens), -1)
        hooks += taps.over(numbers[:, start : tokens.shape[1]].ravel()).hooks(taps.names)
    if not backend.runs_users_code:
        hooks.append((FINAL_NORM, lambda normed: normed[:, -n_read:]))
    with backend.hooked(hooks):
        return backend.driver.forward(tokens, past, start)[:, -n_read:].to(backend.device)


def _taps(
    backend: Backend, edits: Sequence[Sequence[Edit]], length: int, hooks: Sequence[str] = (), kept: Any = ()
) -> Taps:
    """Tokens are numbered row by row."""
    taps, positions = Taps(len(edits) * length, backend.device, hooks, kept), np.arange(length)
    for row, own in enumerate(edits):
        for edit in own:
            taps.write(edit, row * length + positions, positions)
    return taps
