"""`check`: is metalocus exact and fast with this model on this device? The judge is plain transformers."""

import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.behaviour import STRICT, TOLERANCE
from metalocus.backends.devices import release_freed_memory
from metalocus.backends.edited import EditedModel
from metalocus.backends.identity import library_versions
from metalocus.backends.reference import blocks_of, reference_model
from metalocus.cache.cache import Cache
from metalocus.capturing.capture import capture
from metalocus.capturing.session import Session
from metalocus.console import printable
from metalocus.engine.edits import Edit, Keep, Text, Tokens, Trial
from metalocus.engine.metrics import LOGITS, entropy_of, log_probabilities
from metalocus.questions.prompt import Prompt

# Unfinished prose, which a model goes on with. The texts share an opening, and branch twice, as real questions do.
PROMPT = Prompt("From a guide for travellers. {question}", chat=False)
_PLACES = ("Peru", "the Alps", "Japan", "New South Wales", "Egypt", "the far north", "Chad", "old Vienna")
_OPENINGS = ("A visitor to {} will find", "The history of {} begins", "Life in {} is", "To reach {} one must")
TEXTS = [opening.format(place) for place, opening in product(_PLACES, _OPENINGS)]
WORDS = " ".join([PROMPT.template, *TEXTS]).split()
N_COMPARED = 8  # texts, which is also how many a CPU is timed on
NEW_TOKENS = 16


@dataclass(frozen=True, repr=False, eq=False)
class Check:
    """What `check` found. Printed, it is plain text for a bug report."""

    route: str
    """`"tree"`, `"plain"` or `"uncached"`."""
    reason: str | None
    """Why the model does not get the tree."""
    frame: pd.DataFrame
    """A row for each `measure`, with its `value` and `unit`, a gap's `tolerance`, and the figure for `generate`."""
    setting: str
    """The model, the device and the libraries' versions."""
    caveats: tuple[str, ...] = ()

    @property
    def failed(self) -> list[str]:
        """The gaps that are beyond their tolerance, or are not a number."""
        gaps = self.frame.dropna(subset="tolerance")
        return gaps.measure[~(gaps.value <= gaps.tolerance)].tolist()

    @property
    def passed(self) -> bool:
        return not self.failed

    @property
    def finding(self) -> str:
        if self.passed:
            return "Passed: metalocus gives the same results as plain transformers, within the tolerance."
        return f"FAILED: results differ from plain transformers by more than the tolerance: {', '.join(self.failed)}."

    def __repr__(self) -> str:
        route = f"Route: {self.route}" + (f" ({self.reason})" if self.reason else "")
        table = self.frame.to_string(index=False, na_rep="", float_format=_rounded)
        return printable("\n".join([self.setting, route, "", table, "", self.finding, *self.caveats]))


def check(model: Any) -> Check:
    """Compare a capture, a patch and decoding with plain transformers, and time a capture beside `generate`.

    The plain model shares the weights, so a model that fits can be checked. A gap is the largest error as a share of
    the size of what is compared. It may be 0.001 in float32, 0.02 in float16 and 0.1 in bfloat16.

    Example:
        >>> checked = ml.check(model)
        >>> checked.route, checked.passed
        ('tree', True)
    """
    caveats = []
    if isinstance(model, EditedModel):
        model = model.unedited
        caveats.append("The model was checked without its edits, which plain transformers does not have.")
    with Session(model, PROMPT) as session:
        backend = session.backend
        reference = _Reference(backend)
        route, reason = session.router.explain()
        texts = TEXTS[:N_COMPARED] if backend.device.type == "cpu" else TEXTS
        prompts = session.text.encode(texts, room=NEW_TOKENS)
        run_capture = partial(capture, model, texts, prompt=PROMPT, max_new_tokens=NEW_TOKENS)
        cache = run_capture()  # which also warms up the timed one
        compared = prompts[:N_COMPARED]
        gaps = {
            "capture": _worst(_capture_gaps(cache, compared, reference)),
            "patch": _worst(_patch_gaps(session, compared, reference)),
            "decoding": _worst(_decoding_gaps(cache, compared, reference)),
        }
        noise = _null_edit_noise(session, compared)
        costs = _costs(run_capture, reference, prompts, cache)

    dtype = str(backend.dtype).removeprefix("torch.")
    tolerance = TOLERANCE.get(dtype, STRICT)
    rows = [
        {"measure": name, "value": gap, "unit": "relative gap", "tolerance": tolerance} for name, gap in gaps.items()
    ]
    rows += [{"measure": "null edit", "value": noise, "unit": "nats of entropy"}, *costs]
    if backend.runs_users_code:
        caveats.append("The plain model runs none of your hooks, so their effect counts as a gap.")
    return Check(str(route), reason, pd.DataFrame(rows), _setting(backend, dtype), tuple(caveats))


class _Reference:
    """The plain transformers model, run on one text at a time."""

    def __init__(self, backend: Backend) -> None:
        self.model, self.device = reference_model(backend), backend.device
        self.blocks = blocks_of(self.model, backend.n_layers)

    def run(
        self, tokens: Tokens, patch: Edit | None = None
    ) -> tuple[Float[Tensor, "pos vocab"], Float[Tensor, "layer pos d_model"]]:
        """The logits and each block's output, in float32 on the CPU."""
        outputs: list[Tensor] = []

        def record(_block: object, _inputs: object, output: Any) -> None:
            resid = output if isinstance(output, Tensor) else output[0]
            if patch is not None and patch.layer == len(outputs):
                resid[0, patch.tokens.start] = patch.value[0].to(resid)
            outputs.append(resid[0].float().cpu().clone())

        with ExitStack() as hooks, torch.no_grad():
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(record))
            logits = self.model(torch.tensor(tokens[None], device=self.device).long(), use_cache=False).logits
        return logits[0].float().cpu(), torch.stack(outputs)

    def generate(self, prompts: Sequence[Tokens], n_tokens: int) -> None:
        """All of the prompts in one batch, padded on the left."""
        longest = max(map(len, prompts))
        padded = np.stack([np.pad(tokens, (longest - len(tokens), 0), constant_values=-1) for tokens in prompts])
        ids = torch.tensor(padded, device=self.device).long()
        self.model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=n_tokens, pad_token_id=0)


def _capture_gaps(cache: Cache, prompts: Sequence[Tokens], reference: _Reference) -> Iterator[float]:
    """Each block's output at the prompt's last token, and the first token's entropy."""
    for row, tokens in enumerate(prompts):
        logits, outputs = reference.run(tokens)
        for layer, expected in enumerate(outputs[:, -1]):
            yield _gap(cache.resid(layer)[row], expected)
        entropy = entropy_of(log_probabilities(logits[-1:])).item()
        yield abs(cache.frame.entropy[row] - entropy) / logits[-1].std().item()


def _decoding_gaps(cache: Cache, prompts: Sequence[Tokens], reference: _Reference) -> Iterator[float]:
    """Each block's output after the answer, and whether each of its tokens was the likeliest, and as likely."""
    for row, tokens in enumerate(prompts):
        answer = cache.tokens[cache.tokens.row == row]
        logits, outputs = reference.run(np.concatenate([tokens, answer.token_id.to_numpy(tokens.dtype)]))
        for layer, expected in enumerate(outputs[:, -1]):
            yield _gap(cache.resid(layer, position="answer")[row], expected)
        if len(answer):
            logits = logits[len(tokens) - 1 : -1]
            logprobs, ours = log_probabilities(logits), torch.tensor(answer.logprob.tolist())
            for expected in (logprobs[range(len(answer)), answer.token_id.tolist()], logprobs.amax(-1)):
                yield ((ours - expected) / logits.std(-1)).square().mean().sqrt().item()


def _patch_gaps(session: Session, prompts: Sequence[Tokens], reference: _Reference) -> Iterator[float]:
    """The logits, when the last token but one has another text's residual after an early, middle or late block."""
    backend, layers = session.backend, _some_layers(session.backend)
    trials = []
    for text, tokens in enumerate(prompts[: len(layers)]):
        _, donor = reference.run(prompts[text - 1])
        value = donor[layers[text], -1:].to(backend.device, backend.dtype)
        trials.append(Trial(text, [Edit("resid_post", layers[text], range(len(tokens) - 2, len(tokens) - 1), value)]))
    batch = session.run([Text.kept_from(tokens, len(tokens) - 2) for tokens in prompts], Keep(editable_from=0))
    for trial, ours in zip(trials, batch.measure(trials, LOGITS).float().cpu(), strict=True):
        expected = reference.run(prompts[trial.text], trial.edits[0])[0][-1]
        yield _gap(ours - ours.mean(), expected - expected.mean())


def _null_edit_noise(session: Session, prompts: Sequence[Tokens]) -> float:
    """The most that the entropy moves when zeros are added at some last tokens, so that later blocks run again."""
    backend, counts = session.backend, (1, 5)
    batch = session.run(
        [Text.kept_from(tokens, len(tokens) - max(counts)) for tokens in prompts], Keep(editable_from=0)
    )
    zeros, trials = torch.zeros(1, backend.d_model, device=backend.device), []
    for (text, tokens), layer, count in product(enumerate(prompts), _some_layers(backend), counts):
        edit = Edit("resid_post", layer, range(len(tokens) - count, len(tokens)), zeros, adds=True)
        trials.append(Trial(text, [edit]))
    edited, unedited = (entropy_of(log_probabilities(x)).cpu() for x in (batch.measure(trials, LOGITS), batch.logits()))
    return (edited - unedited[[trial.text for trial in trials]]).abs().max().item()


def _costs(
    run_capture: Callable[[], object], reference: _Reference, prompts: Sequence[Tokens], cache: Cache
) -> list[dict[str, object]]:
    """Both write as many tokens as the longest answer needs, which is when a batch of `generate` would end."""
    n_tokens = min(int(cache.frame.answer_tokens.max()) + 1, NEW_TOKENS)
    reference.generate(prompts, 2)  # to warm up
    our_time, our_peak = _measured(run_capture, reference.device)
    their_time, their_peak = _measured(partial(reference.generate, prompts, n_tokens), reference.device)
    our_speed, their_speed = len(prompts) / our_time, len(prompts) / their_time
    return [
        {"measure": "speed", "value": our_speed, "unit": "answers a second", "generate": their_speed},
        {"measure": "peak memory", "value": our_peak, "unit": "MiB beyond the weights", "generate": their_peak},
    ]


def _measured(work: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The seconds that `work` takes, and the most MiB that it adds. Off CUDA, memory is read every 5 ms."""
    release_freed_memory()
    on_cuda, done = device.type == "cuda", threading.Event()
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    readings = [_memory_in_use(device)]

    def keep_reading() -> None:
        while not on_cuda and not done.wait(0.005):
            readings.append(_memory_in_use(device))

    threading.Thread(target=keep_reading, daemon=True).start()
    start = time.perf_counter()
    try:
        work()
        torch.zeros(1, device=device).item()  # waits for the device to finish
    finally:
        done.set()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated(device) if on_cuda else max(readings)
    return seconds, (peak - readings[0]) / 2**20


def _memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


def _some_layers(backend: Backend) -> list[int]:
    """The first block, a middle one, and the last whose output another block reads."""
    late = max(backend.n_layers - 2, 0)
    return sorted({0, late // 2, late})


def _gap(ours: Float[Tensor, " width"], expected: Float[Tensor, " width"]) -> float:
    return ((ours - expected).norm() / expected.norm()).item()


def _worst(gaps: Iterator[float]) -> float:
    return float(np.max(list(gaps)))  # unlike Python's max, this keeps a NaN


def _setting(backend: Backend, dtype: str) -> str:
    device = backend.device
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    return (
        f"{backend.name}: {backend.family}, {backend.n_layers} blocks, {dtype}\n"
        f"On {device} ({chip}), {platform.system()}, {torch.get_num_threads()} CPU threads\n"
        f"{versions}, Python {platform.python_version()}"
    )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.2g}"
