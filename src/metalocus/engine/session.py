"""Running prompts in batches: the token budget, the shared prefix and the choice of path."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.families import Path, choose_path
from metalocus.backends.linear import fast_linear
from metalocus.engine.plain import PlainPass
from metalocus.engine.readout import Pass
from metalocus.engine.tree import TreePass
from metalocus.errors import ModelError, checked_count
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.text.render import Renderer, Tokens, shared_length

T = TypeVar("T")
R = TypeVar("R")


class Session:
    """One model and one prompt, for the length of one call."""

    def __init__(self, model: Any, prompt: Prompt | None, token_budget: int | None = None) -> None:
        self.backend = Backend(model)
        self.text = Renderer(self.backend.text_model, prompt)
        self.budget = _budget(self.backend) if token_budget is None else checked_count(token_budget, "token_budget")
        self._prefixes: dict[tuple[Path, bool], Any] = {}
        self._shrunk = 1.0  # the share of a planned batch that memory allows

    def n_shared(self, prompt: Tokens) -> int:
        """How many of the prompt's tokens are the prefix's. The last never is."""
        return shared_length(prompt[:-1], self.text.prefix)

    def cost(self, prompt: Tokens, sites: Sequence[str], room: int) -> int:
        """The tokens whose keys and values a batch must hold for this prompt."""
        on_tree = choose_path(self.backend, sites, len(prompt) + room) is Path.TREE
        return len(prompt) + room - (self.n_shared(prompt) if on_tree else 0)

    def batches(self, items: Sequence[T], costs: Sequence[int]) -> list[list[T]]:
        """Consecutive runs of `items` whose number times their largest cost fits the budget."""
        batches, start = [], 0
        while start < len(items):
            stop, widest = start + 1, costs[start]
            while stop < len(items) and (stop + 1 - start) * (widest := max(widest, costs[stop])) <= self.budget:
                stop += 1
            batches.append(list(items[start:stop]))
            start = stop
        return batches

    def attempt(self, batch: list[T], work: Callable[[list[T]], R]) -> Iterator[R]:
        """`work(batch)`, or `work` on smaller parts of it once memory has run out."""
        parts = [batch]
        while parts:
            part = parts.pop()
            if len(part) > 1 and len(part) > len(batch) * self._shrunk:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
                continue
            try:
                with self.backend.evaluating(), fast_linear(self.backend):
                    result = work(part)
            except (RuntimeError, MemoryError) as error:
                if not _out_of_memory(error):
                    raise
                if self.budget == 1:
                    raise ModelError(
                        "There is not enough memory for a single question. Use dtype='bfloat16', device_map='auto' "
                        "or a shorter prompt."
                    ) from error
            else:
                yield result
                continue
            gc.collect()
            torch.cuda.empty_cache()
            self.budget = max(1, self.budget // 2)
            self._shrunk = min(self._shrunk, len(part) / len(batch)) / 2
            parts.append(part)

    def start(
        self, prompts: Sequence[Tokens], sites: Sequence[str], *, room: int = 0, attention: bool = False
    ) -> Iterator[tuple[list[int], Pass]]:
        """Run `prompts`, in as few groups as their paths allow. Yields each group's indices and its pass."""
        groups: dict[tuple[Path, int], list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            path = choose_path(self.backend, sites, len(prompt) + room)
            groups[path, index if self.backend.foreign_hooks else 0 if path is Path.TREE else len(prompt)].append(index)
        for (path, _), members in groups.items():
            group = [prompts[index] for index in members]
            shared = 0 if path is Path.UNCACHED else min(map(self.n_shared, group))
            prefix = self._prefix(path, attention) if shared else None
            run = self._pass(path, group, room, prefix=prefix, shared=shared, sites=sites, attention=attention)
            if prefix is not None and run.mass is not None:
                run.mass = torch.cat([prefix.mass[..., :shared].expand(-1, len(group), -1, -1, -1), run.mass], dim=-1)
            yield members, run

    def _prefix(self, path: Path, attention: bool) -> Any:
        if (path, attention) not in self._prefixes:
            self._prefixes[path, attention] = self._pass(
                path, [self.text.prefix], 0, prefix=None, shared=0, sites=(), attention=attention
            )
        return self._prefixes[path, attention]

    def _pass(self, path: Path, prompts: list[Tokens], room: int, **options: Any) -> Pass:
        if path is Path.TREE:
            return TreePass(self.backend, prompts, room=room, budget=self.budget, **options)
        return PlainPass(self.backend, prompts, cached=path is Path.CACHED, budget=self.budget, **options)

    def check_finite(self, *tensors: Float[Tensor, "..."]) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise ModelError(
                f"{self.backend.name} gave NaN or infinite values in {self.backend.dtype}, so nothing from this batch was "
                "kept. Load it with dtype='float32' (or 'bfloat16' in place of float16), and check its weights and "
                "any hooks."
            )


def to_tokens(model: Any, question: str | Question, prompt: Prompt | None = None) -> Int[Tensor, "1 pos"]:
    """The exact input that metalocus gives `model` for `question`."""
    backend = Backend(model)
    (tokens,) = Renderer(backend.text_model, prompt).encode([q.text for q in as_questions([question])])
    return torch.from_numpy(tokens).long()[None].to(backend.device)


def _budget(backend: Backend) -> int:
    """Tokens in a batch. It depends on the device's size, not on what is free, so a resumed run repeats its batches."""
    if backend.device.type != "cuda":
        return 4096
    per_token = (
        backend.dtype.itemsize * backend.d_model * (2 * backend.n_layers + 40)
    )  # keys, values and one block's work
    return int(min(32768, max(1024, torch.cuda.get_device_properties(backend.device).total_memory / 8 // per_token)))


def _out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
