"""Saying, before a very large trace, how long it will take and what is quicker."""

import time
from collections.abc import Sequence

import torch

from metalocus.backends.backend import Backend
from metalocus.errors import warn
from metalocus.intervene.cells import Grid
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.token_pairs import TokenPair

LONG = 300  # seconds
MANY = 10_000  # cells of one pair
SMALL = 1e12  # floating-point operations, which no device needs minutes for
EFFICIENCY = 0.6  # the share of a trace's time that its matrix products take
MEASURED = 0.25  # seconds over which speed is measured: long enough to feel the machine's other work
OVERHEAD = 1e-4  # seconds that Python spends on a trial


def warn_if_long(backend: Backend, grid: Grid, pairs: Sequence[TokenPair], metric: PairMetric, method: str) -> None:
    groups = [(pair, group) for pair in pairs for group in grid.active(pair)]
    n_trials = len(grid.layers) * sum(len(grid.units(group)) for _, group in groups)
    tokens = sum((len(pair.target) - group.changeable[0]) * len(grid.units(group)) for pair, group in groups)
    blocks = sum(backend.n_layers - layer for layer in grid.layers) if method == "patch" else 0
    head_size = 0 if metric.name == "logit_diff" else backend.d_model * backend.d_vocab
    operations = 2 * (tokens * blocks * block_size(backend) + n_trials * head_size)
    many = n_trials > MANY * len(pairs)
    if operations < SMALL and not many:
        return
    seconds = operations / (EFFICIENCY * operations_a_second(backend)) + OVERHEAD * n_trials
    if seconds > LONG or (many and method == "patch"):
        warn(
            f"This trace makes {n_trials:,} patches, which will take about {time_in_words(seconds)} here. It is much "
            "quicker with method='attribution', which estimates them all at once and makes the largest exactly; "
            "or give fewer layers, positions or pairs."
        )


def block_size(backend: Backend) -> int:
    return sum(weight.numel() for weight in backend.model.blocks[0].parameters())


def operations_a_second(backend: Backend) -> float:
    """Measured now, on a matrix product of the model's width, dtype and device."""
    rows, width = 1024 if backend.device.type == "cpu" else 8192, backend.d_model
    x, weight = (torch.ones(n, width, dtype=backend.dtype, device=backend.device) for n in (rows, width))
    (x @ weight.T)[0, 0].item()  # the first product sets up the library
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < MEASURED:
        (x @ weight.T)[0, 0].item()
        count += 1
    return 2 * rows * width**2 * max(count, 1) / elapsed


def time_in_words(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
