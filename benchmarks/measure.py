"""What the benchmarks share: a call's time and peak memory, and checks of their peers.

Memory on a CPU is read from Linux's /proc, and is NaN elsewhere.
"""

import ctypes
import gc
import importlib.util
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from metalocus.backends.backend import Backend


@dataclass(frozen=True)
class Measured:
    value: object
    seconds: float
    megabytes: float
    """The peak, above what the process held before the call."""


def measured(call, *args, **kwargs):
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = peak_megabytes(), time.perf_counter()
    value = call(*args, **kwargs)
    return Measured(value, time.perf_counter() - start, peak_megabytes() - before)


def peak_megabytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e6
    if sys.platform != "linux":
        return float("nan")
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def matmul_rate(model):
    """The best rate of the model's own MLP products, on 512 tokens, through the kernel that we use."""
    backend, times = Backend(model), []
    layers = [m for block in model.blocks for m in block.mlp.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    widths = [layer.in_features if isinstance(layer, torch.nn.Linear) else layer.nx for layer in layers]
    inputs = [torch.randn(512, width, dtype=backend.dtype, device=backend.device) for width in widths]
    with backend.evaluating():
        for _ in range(3):
            start = time.perf_counter()
            sum(layer(x)[0, 0] for layer, x in zip(layers, inputs, strict=True)).item()
            times.append(time.perf_counter() - start)
    return 2 * 512 * sum(layer.weight.numel() for layer in layers) / min(times)


def is_installed(peer):
    """A peer that is missing is left out, so that the rest can be measured."""
    if importlib.util.find_spec(peer) is None:
        print(f"Leaving out {peer}. To add it: pip install --no-deps -r benchmarks/requirements.txt", file=sys.stderr)
        return False
    return True


def require(condition, problem):
    if not condition:
        raise SystemExit(f"The outputs do not agree: {problem}.")
