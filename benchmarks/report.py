"""How long a report takes to analyse, write and draw, on synthetic caches of 6 blocks. Needs Chromium on PATH.

python -m benchmarks.report
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import metalocus as ml
from benchmarks.measure import measured
from tests import synthetic

REPEATS = 3
DRAWN = "document.querySelectorAll('.plot')[{}].querySelector('.cartesianlayer')"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[2000, 100_000])
    args = parser.parse_args()
    print(
        "| Questions | Analyse and write | File | First figure | Jump to the last | Every figure |\n" + "|---" * 6 + "|"
    )
    for n in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            run = measured(ml.report, synthetic.cache(synthetic.labels(n)), Path(folder, "report.html"))
            medians = np.median([opening(run.value) for _ in range(REPEATS)], axis=0)
            drawn = " | ".join(f"{seconds:.1f} s" for seconds in medians)
            print(f"| {n:,} | {run.seconds:.0f} s | {run.value.stat().st_size / 1e6:.1f} MB | {drawn} |", flush=True)


def opening(path):
    """Seconds until the first figure, from a jump to the last until that one, and until all."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_function(DRAWN.format(0))
        first, n_figures = time.perf_counter(), page.locator(".plot").count()
        page.evaluate(f"document.querySelectorAll('.plot')[{n_figures - 1}].scrollIntoView()")
        page.wait_for_function(DRAWN.format(n_figures - 1))
        last = time.perf_counter()
        page.wait_for_function(f"document.querySelectorAll('.cartesianlayer').length >= {n_figures}")
        return first - start, last - first, time.perf_counter() - start


if __name__ == "__main__":
    main()
