"""Time and peak memory of one call. Memory on a CPU is read from Linux's /proc, and is NaN elsewhere."""

import ctypes
import gc
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch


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


def require(condition, problem):
    if not condition:
        raise SystemExit(f"The outputs do not agree: {problem}.")
