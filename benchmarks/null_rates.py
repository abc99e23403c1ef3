"""How often each finding claims an effect in simulated data that has none, and how often it finds a planted one.

python -m benchmarks.null_rates --seeds 200
"""

import argparse

import numpy as np
import pandas as pd

import metalocus as ml
from tests import worlds


def observations(seeds):
    for kind, effect in [
        *((kind, 0) for kind in worlds.NULLS),
        ("plain", 1.5),
        ("rewordings", 1.5),
        ("prompt length", 1.5),
    ]:
        name = f"{kind}, planted" if effect else kind
        yield name, [worlds.observed_claims(worlds.observed(kind, seed, effect=effect), seed) for seed in seeds]


def strong_rival(seeds):
    for name, effect in {"names": 0, "names, planted": 3}.items():
        sweeps = (ml.probe_sweep(worlds.names(seed, effect), seed=seed) for seed in seeds)
        yield name, [{"probes": sweep.frame.passes.any()} for sweep in sweeps]


def features(seeds):
    for kind in ("plain", "categories", "rewordings", "prompt length"):
        yield kind, [worlds.feature_claims(worlds.observed(kind, seed), seed) for seed in seeds]

    axes = ml.Features(np.eye(worlds.MADE.d_model), "resid_post", 1)

    def planted(seed):
        """The effect lies along the stream's first axis."""
        cache = worlds.observed("plain", seed, effect=1.5)
        best = ml.feature_sweep(cache, axes, seed=seed).frame.iloc[0]
        return worlds.feature_claims(cache, seed) | {"the planted axis": best.feature == 0 and best.passes}

    yield "plain, planted", list(map(planted, seeds))


def levels(seeds):
    """The entropy test's own level, more exactly: 100 draws of entropy for each draw of labels and rivals."""
    for kind in ("plain", "categories", *worlds.RIVALS):
        yield kind, [{"entropy": worlds.entropy_claims(kind, seed, draws=100)} for seed in seeds]


def interventions(seeds):
    for name, options in {
        "patching": {},
        "patching, any patch raises": {"any_patch": 1},
        "patching, any patch lowers": {"any_patch": -1},
        "patching, planted": {"effect": -1.5},
    }.items():
        yield name, [{"claimed": worlds.patching_claims(seed, **options)} for seed in seeds]
    for name, effect in {"steering": 0, "steering, planted": 5}.items():
        yield name, [{"claimed": worlds.steering_claims(seed, effect)} for seed in seeds]


def certificates(seeds):
    for kind in ("distinct", "rewordings", "popular", "zipf"):
        yield kind, [worlds.certificate(*worlds.traffic(kind, seed), seed) for seed in seeds]
    yield "cut off", [worlds.certificate(*worlds.cut_off_traffic(seed), seed) for seed in seeds]


def main():
    every_part = observations, strong_rival, features, levels, interventions, certificates
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for part in [parts[args.only]] if args.only else parts.values():
        for name, outcomes in part(range(args.seeds)):
            rates = pd.DataFrame(outcomes).mean()
            print(f"{name:28}", "  ".join(f"{what} {rate:.1%}" for what, rate in rates.items()), flush=True)


if __name__ == "__main__":
    main()
