"""Each method's out-of-fold AUROC on a cache, the coverage that a certified risk leaves, and transfer to another set.

python -m benchmarks.abstention runs/1.7B/triviaqa/cache --transfer runs/1.7B/nq/cache
"""

import argparse
import warnings

import numpy as np
from sklearn.model_selection import StratifiedKFold

import metalocus as ml
from metalocus.abstain.scores import METHODS
from metalocus.stats import percentile_interval, resamples, weighted_r


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("--transfer", help="a cache of other questions, from the same model and prompt")
    parser.add_argument("--risk", type=float, nargs="*", default=[0.2, 0.3])
    args = parser.parse_args()
    cache = ml.Cache.open(args.cache)
    print(cache, "\n")
    scores = {method: out_of_fold(cache, method) for method in METHODS} | {
        "answer log-probability": -cache.frame.answer_logprob
    }
    print_aurocs(scores, cache)
    if args.transfer:
        other = ml.Cache.open(args.transfer)
        print("\nScored on:", other, "\n")
        moved = {"entropy": other.frame.entropy}
        for method in ("probe", "answer_probe"):
            moved[f"{method}, fitted on the first cache"] = ml.fit_abstainer(cache, method).score(other)
            moved[f"{method}, fitted out of fold on this one"] = out_of_fold(other, method)
        print_aurocs(moved, other)
    if args.risk:
        print("\n| Method | Risk asked | Certified | Coverage | Wrong among answered |\n|---|---|---|---|---|")
    known = cache.frame.known.to_numpy(bool)
    for method, risk in ((method, risk) for method in ("entropy", "probe", "answer_probe") for risk in args.risk):
        answered, certified = np.zeros(len(cache), bool), 0
        for train, test in folds(cache):
            with warnings.catch_warnings(action="ignore", category=ml.MetalocusWarning):
                abstainer = ml.fit_abstainer(cache[train], method, risk=risk)
            answered[test], certified = ~abstainer.abstains(cache[test]), certified + abstainer.certified
        wrong = f"{1 - known[answered].mean():.1%}" if answered.any() else "none answered"
        print(f"| `{method}` | {risk:.0%} | {certified} of 5 folds | {answered.mean():.1%} | {wrong} |", flush=True)


def folds(cache):
    return StratifiedKFold(5, shuffle=True, random_state=1).split(
        np.zeros(len(cache)), cache.frame.known.to_numpy(bool)
    )


def out_of_fold(cache, method):
    """Each question's score from an abstainer that was fitted, with all its choices, on the other folds."""
    scores = np.empty(len(cache))
    for train, test in folds(cache):
        scores[test] = ml.fit_abstainer(cache[train], method, coverage=0.5).score(cache[test])
    return scores


def print_aurocs(scores, cache, costs=None):
    """AUROC and its paired difference from entropy's, with bootstrap intervals."""
    known = cache.frame.known.to_numpy(bool)
    weights = np.concatenate([np.ones((1, len(known))), *resamples(len(known))])
    draws = {name: (1 + weighted_r(np.asarray(score, float), known, weights)) / 2 for name, score in scores.items()}
    print("| Score | AUROC | Above entropy |" + " Cost |" * bool(costs) + "\n|---|---|---|" + "---|" * bool(costs))
    for name, auroc in draws.items():
        cells = [
            "{:.3f} [{:.3f}, {:.3f}]".format(x[0], *percentile_interval(x[1:]))
            for x in (auroc, auroc - draws["entropy"])
        ]
        print("| " + " | ".join([name, *cells, *([costs[name]] if costs else [])]) + " |", flush=True)


if __name__ == "__main__":
    main()
