"""What is kept along a batch's answers, whether they are being generated or were supplied."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.engine.edits import Keep
from metalocus.engine.generation import Answer
from metalocus.engine.session import Session


class Course:
    """A `Watch`. Its activations hold every site, end to end, and start as the `prompt`'s last token's."""

    def __init__(self, session: Session, keep: Keep, prompt: Float[Tensor, "row width"], *, sees_end: bool) -> None:
        backend, n_rows = session.backend, len(prompt)
        self.keep, self.sees_end = keep, sees_end
        self.thoughts = [session.text.thought_in(()) for _ in range(n_rows)]
        self.locality: list[list[float]] = [[] for _ in range(n_rows)]
        """At each token, the mean over all heads."""
        self._last = prompt.clone()
        self._at: dict[str, dict[int, Tensor]] = {"thought": {}, "after_answer": {}}
        self._total = torch.zeros_like(prompt, dtype=torch.float32)
        self._mass = torch.zeros(n_rows, 2, backend.n_layers, backend.n_heads, device=prompt.device)
        self._count = [0] * n_rows

    def see(self, answers: Sequence[Answer], kept: dict[str, Tensor], mass: Tensor | None) -> None:
        states = torch.cat([kept[hook] for hook in self.keep.hooks], dim=1)
        within = []
        for place, answer in enumerate(answers):
            row = answer.text
            if answer.n_run < answer.n_tokens:
                self._follow_thought(row, answer)
                self._count[row] += 1
                within.append(place)
                continue
            self._at["after_answer"][row] = states[place].clone()
            if mass is not None and not self._count[row]:  # an empty answer has only its end token
                self._mass[row] = mass[:, place]
        rows = torch.as_tensor([answers[place].text for place in within], dtype=torch.long, device=states.device)
        states = states if len(within) == len(answers) else states[within]
        self._last.index_copy_(0, rows, states)
        self._total.index_add_(0, rows, states.float())
        if mass is not None:
            self._mass.index_add_(0, rows, mass[:, within].transpose(0, 1))
            for row, value in zip(rows.tolist(), mass[0, within].mean((1, 2)).tolist(), strict=True):
                self.locality[row].append(value)

    def states(self, rows: list[int]) -> dict[str, Float[Tensor, "row width"]]:
        """By position. Where a reply lacks one, as when it is empty or cut off, its last token stands in."""
        counts, last = self._total.new_tensor(self._count)[rows, None], self._last[rows]
        found = {"answer": last, "answer_mean": torch.where(counts > 0, self._total[rows] / counts, last)}
        for position in ["after_answer"] * self.sees_end + ["thought"] * bool(self.thoughts[0]):
            found[position] = torch.stack([self._at[position].get(row, self._last[row]) for row in rows])
        return {position: state.to(last.dtype) for position, state in found.items()}

    def attention(self, rows: list[int]) -> dict[str, Float[Tensor, "row layer head"]]:
        means = self._mass[rows] / self._mass.new_tensor(self._count)[rows, None, None, None].clamp(min=1)
        return {"attention/answer_locality": means[:, 0], "attention/answer_sink": means[:, 1]}

    def _follow_thought(self, row: int, answer: Answer) -> None:
        """At an answer's first token, what came before is the thought, and is left out of the means."""
        if (thought := self.thoughts[row]) is None:
            return
        thought.see(answer.token_ids[answer.n_run])
        if thought.answer_start == answer.n_run:
            self._at["thought"][row] = self._last[row].clone()
            self._total[row], self._mass[row], self._count[row] = 0, 0, 0
