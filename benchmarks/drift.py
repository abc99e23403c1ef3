"""False alarms on calibration's own source, and how soon a switch of source rings, looking after every question.

python -m benchmarks.drift runs/360M/facts/cache runs/360M/triviaqa/cache
"""

import argparse

import numpy as np

import metalocus as ml
from metalocus.abstain.drift import WINDOW

STREAMS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("usual")
    parser.add_argument("other")
    args = parser.parse_args()
    usual, other = ml.Cache.open(args.usual), ml.Cache.open(args.other)
    n_false, delays = 0, []
    for seed in range(STREAMS):
        calibration, traffic = usual.split(0.5, seed=seed)
        drift, rng = ml.fit_abstainer(calibration, "entropy", coverage=0.5).drift(), np.random.default_rng(seed)
        n_false += first_alarm(drift, traffic[rng.permutation(len(traffic))]) is not None
        delays.append(first_alarm(drift, other[rng.permutation(len(other))[:WINDOW]]) or np.inf)
    print(f"{n_false} of {STREAMS} streams of {len(traffic)} questions rang falsely.")
    print(f"After the switch it rang within {np.median(delays):.0f} questions (median), and {max(delays)} at most.")


def first_alarm(drift, stream):
    for number, readings in enumerate(drift.readings(stream), 1):
        drift.record(readings[None])
        if drift.alarm:
            return number
    return None


if __name__ == "__main__":
    main()
