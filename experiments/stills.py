"""Draw the pictures that the notebooks show, from `make demo`'s run and its model. Needs Chrome or Chromium.

python experiments/stills.py runs/demo
"""

import argparse
import json
from pathlib import Path

from figures import save

import metalocus as ml
from metalocus.study.folder import open_run

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
STEERED_BLOCK = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=NOTEBOOKS / "figures")
    args = parser.parse_args()
    for name, figure in stills(args.run).items():
        save(figure, args.out / f"{name}.png")


def stills(run):
    cache, replay, _ = open_run(run)
    model, locality, pairs = ml.load_model(cache.manifest.model), ml.head_locality(cache), ml.make_pairs(cache)
    calibration, test = cache.split(0.5)
    evaluation = ml.fit_abstainer(calibration, "answer_probe", coverage=0.4).evaluate(test)
    fit, held_out = cache.split(0.8)
    steering = ml.steer_sweep(model, held_out[:30], fit.direction(STEERED_BLOCK), STEERED_BLOCK, strengths=[-2, 0, 2])
    cells = json.loads((NOTEBOOKS / "4-your-own-groups.ipynb").read_bytes())["cells"]
    notebook = {"ml": ml, "model": model}
    exec(next(source for cell in cells if "cache.relabel" in (source := "".join(cell["source"]))), notebook)
    return {
        "entropy": ml.entropy_test(cache).plot(),
        "locality": locality.plot(),
        "variance": ml.variance_sweep(cache).plot(),
        "probes": ml.probe_sweep(cache).plot(),
        "abstention": evaluation.plot(),
        "reliability": evaluation.plot_reliability(),
        "attention": ml.show_attention(model, pairs[0], heads=locality.most_different).plot(),
        "patching": replay.patch.plot(),
        "patching-map": ml.patch_sweep(
            model, pairs[:20], layers="all", alphas=[0, 0.5, 1], controls=["unknown_donor"]
        ).plot(),
        "steering": steering.plot(),
        "own-groups": ml.entropy_test(notebook["groups"]).plot(),
    }


if __name__ == "__main__":
    main()
