"""The table of results by task, from the caches that tasks.py makes."""

import warnings

import numpy as np
from formatting import by_column

import metalocus as ml
from benchmarks.abstention import out_of_fold
from metalocus.analysis.groups import ungraded_as_wrong
from metalocus.stats import percentile_interval, resamples, weighted_r
from metalocus.views.result import blocks_in_words


def task_table(caches):
    """A column for each task. A probe is scored out of fold on the task, and then fitted on all the others."""
    with warnings.catch_warnings(action="ignore", category=ml.MetalocusWarning):
        columns = [column(own, [other for other in caches.values() if other is not own]) for own in caches.values()]
    return by_column(dict(zip(caches, columns, strict=True)))


def column(whole, others):
    cache, known = ungraded_as_wrong(whole).labelled(least=1)
    weights = np.concatenate([np.ones((1, len(known))), *resamples(len(known), units=cache.units)])

    def auroc(scores):
        draws = (1 + weighted_r(np.asarray(scores, dtype=float), known, weights)) / 2
        return "{:.3f} [{:.2f}, {:.2f}]".format(draws[0], *percentile_interval(draws[1:]))

    frame, sweep = cache.frame, ml.variance_sweep(cache)
    rows = {
        "Questions": f"{len(cache):,}" + f" ({whole.ungraded.sum():,} cut off)" * bool(whole.ungraded.any()),
        "Accuracy": f"{known.mean():.0%}",
        "First-token entropy": auroc(frame.entropy),
        "Mean answer log-probability": auroc(-frame.answer_logprob),
    }
    for method in ("probe", "answer_probe"):
        rows[f"`{method}`, on the task"] = auroc(out_of_fold(cache, method))
        rows[f"`{method}`, task left out"] = auroc(ml.fit_abstainer(others, method).score(cache, any_prompt=True))
    rows |= {row.rival.capitalize(): f"{row.auroc:.3f}" for row in sweep.rivals.itertuples()}
    return rows | {"Locus": blocks_in_words(sweep.locus), "Peak block": f"{sweep.peak}: {sweep.beyond.interval}"}
