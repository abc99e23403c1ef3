"""The words for a trace. A cell is named as mattering only if there is a gap to recover, and it passes the test."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from metalocus.intervene.controls import differs_from_zero, within_noise
from metalocus.intervene.metrics import PairMetric, left_out_note
from metalocus.intervene.trace_data import TraceData
from metalocus.sites import Component, Site, component_of, names_of
from metalocus.stats.paired import FEWEST_PAIRS, pairs_needed
from metalocus.views.result import blocks_in_words

MOST_ADVISED = 1000  # pairs; an effect that needs more is not worth the advice
NAMED = 5
LARGE, MOST = 0.1, 0.5  # shares of the gap
MORE_ALIKE = "the second prompt of a pair behave more like the first"
PLACES = {
    "last": "the last token",
    -1: "the last token",
    "all": "all tokens",
    "differing": "the tokens that differ",
    "subject": "the subject's last token",
    "subject_first": "the subject's first token",
    "subject_middle": "the subject's middle tokens",
}


def site_of(component: str | Component, cell: pd.Series) -> Site:
    return Site(component, cell["layer"], None if pd.isna(cell["unit"]) else cell["unit"], cell["position"])


def sites_in_words(sites: Sequence[Site]) -> list[str]:
    """Each one's name, and its position unless they all have the same."""
    if len({site.position for site in sites}) == 1:
        return names_of(sites)
    return [f"{name} at {place_in_words(site.position)}" for name, site in zip(names_of(sites), sites, strict=True)]


def agreement_of(cells: pd.DataFrame) -> float:
    """Pearson's r between the estimated and the exact mean change, over the cells that have both."""
    return correlation(*_checked(cells)) if "exact" in cells else float("nan")


def correlation(estimated: pd.Series, exact: pd.Series) -> float:
    return float(estimated.corr(exact)) if len(exact) > 2 and estimated.std() > 0 and exact.std() > 0 else float("nan")


def _checked(cells: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    both = cells.dropna(subset="exact")
    return both["value"] - both["target"], both["exact"] - both["target"]


def finding(data: TraceData, cells: pd.DataFrame, metric: PairMetric) -> str:
    source, target = np.mean([(pair.source, pair.target) for pair in data.pairs], axis=0)
    gap = on_the_gap(metric, len(data.pairs), source, target)
    opening, *details = _outcome(data, cells)
    if data.method == "attribution":
        details.append(checked_estimates(*_checked(cells)))
    return " ".join([opening, gap, *details, *left_out_note(data.n_left_out, data.n_left_out + len(data.pairs))])


def on_the_gap(metric: PairMetric, n_pairs: int, source: float, target: float) -> str:
    count, unit = f"{n_pairs} pair{'s' * (n_pairs > 1)}", f" {metric.unit}".rstrip()
    return (
        f"Over {count}, {metric.noun} is {_number(source)}{unit} on the first prompt (the source) and "
        f"{_number(target)} on the second (the target)."
    )


def _outcome(data: TraceData, cells: pd.DataFrame) -> list[str]:
    """What was found, in one sentence, and then the numbers behind it."""
    eligible = cells[~cells["by_construction"] & ~cells["few_pairs"]]
    no_gap = "No gap was detected between the two prompts of a pair, so a patch has nothing to recover."
    if cells["recovered"].isna().all():
        return ["There is no gap between the two prompts of a pair, so a patch has nothing to recover."]
    if not data.is_testable:
        shared = ", and those that share a prompt count as one" * bool(data.units.max() + 1 < len(data.pairs))
        words = [
            "There are too few pairs to show that anything matters.",
            f"A test needs at least {FEWEST_PAIRS} different pairs{shared}.",
        ]
        if len(eligible):
            words.append(f"The largest shares of the gap are at {_listed(data, eligible.nlargest(3, 'recovered'))}.")
        return words
    if not differs_from_zero(data.gap):
        return [no_gap, f"That may be chance ({data.gap}).", *_advice(data, data.gaps, 1, "If the gap is real")]
    if not data.has_gap:
        return [no_gap, f"That gap does not count, {within_noise(data.noise)}."]
    opening, *details = _what_matters(data, eligible, len(cells))
    stays = _stays(data, eligible)
    if stays and (block := _leaves_the_subject(eligible)) is not None:
        opening = _qualified(
            data,
            f"at block {block}, what tells a pair's two prompts apart moves from the subject (the tokens in which they "
            "differ) to the last token, which holds more of it from then on.",
        )
    return [opening, *details, *stays, *_on_few_pairs(data, cells[cells["few_pairs"]])]


def _what_matters(data: TraceData, cells: pd.DataFrame, n_tested: int) -> list[str]:
    """The cells that carry the effect come first, even where only smaller ones pass the test."""
    if cells.empty:
        return [
            "This trace can show nothing.",
            "What each of its patches does follows by construction, or rests on few pairs. Try other tokens, blocks "
            "or components.",
        ]
    passing = cells[cells["significant"]]
    helping, opposing = passing[passing["recovered"] > 0], passing[passing["recovered"] < 0]
    where = f", at {place_in_words(data.positions[0])}" if len(data.positions) == 1 else ""
    scope = f"Of {len(cells):,} patches from source to target (one {component_of(data.component).noun} each{where})"
    named = helping.nlargest(NAMED, "recovered")
    best, least = (named["recovered"].max(), named["recovered"].min()) if len(named) else (0.0, 0.0)

    outweighing = 2 * best if len(named) else LARGE
    unproven = cells[~cells["significant"] & (cells["recovered"] > min(outweighing, max(LARGE, least)))]
    unproven = unproven.nlargest(3, "recovered")
    if len(unproven) and unproven["recovered"].max() > outweighing:
        shown = f"the largest that passes the test is at {_listed(data, named.head(1))}"
        words = [
            "The patches with the largest effects cannot be told from chance on these pairs.",
            f"The largest shares of that gap are at {_listed(data, unproven)}.",
            *_advice(data, _changes_of(data, unproven.iloc[0]), n_tested, "If the first is real"),
            f"{scope}, {shown if len(named) else 'none passes the test'}.",
        ]
    elif len(named):
        words = [
            _qualified(data, f"patching {_name(data, named.iloc[0])} makes {MORE_ALIKE}."),
            f"{scope}, {len(helping):,} can recover part of that gap, most of all {_listed(data, named)}.",
        ]
        if len(unproven):
            words.append(f"Large effects that may be chance are at {_listed(data, unproven)}.")
            words += _advice(data, _changes_of(data, unproven.iloc[0]), n_tested, "If the first is real")
    else:
        words = [
            _qualified(data, f"no single patch is shown to make {MORE_ALIKE}."),
            f"{scope}, none is shown to recover any of that gap.",
        ]
    if len(opposing):
        most = _listed(data, opposing.nsmallest(2, "recovered"))
        count = "One widens the gap:" if len(opposing) == 1 else f"Another {len(opposing):,} widen the gap, most of all"
        words.append(f"{count} {most}.")
    return words + ["Each patch counts through its direct path to the logits alone."] * (data.method == "direct")


def _qualified(data: TraceData, clause: str) -> str:
    """The clause as a sentence, which says so if it does not rest on whole, exact patches."""
    how = {"attribution": "By an estimate from gradients", "direct": "By the direct path to the logits"}
    return f"{how[data.method]}, {clause}" if data.method in how else clause[0].upper() + clause[1:]


def _changes_of(data: TraceData, cell: pd.Series) -> Float[np.ndarray, " pair"]:
    unit = 0 if pd.isna(cell["unit"]) else cell["unit"]
    units = data.units_at[cell["position"]]
    return data.changes(cell["position"])[:, data.layers.index(cell["layer"]) * len(units) + units.searchsorted(unit)]


def _advice(data: TraceData, changes: Float[np.ndarray, " pair"], n_tests: int, condition: str) -> list[str]:
    by_unit = pd.Series(changes, dtype=float).groupby(data.units).mean().dropna().to_numpy()
    return more_pairs(by_unit, len(data.pairs), data.noise, n_tests, condition)


def more_pairs(
    by_unit: Float[np.ndarray, " unit"], n_pairs: int, noise: float, n_tests: int, condition: str
) -> list[str]:
    """About how many pairs would show an effect that these do not, in round figures."""
    needed = n_pairs * max(1.5, pairs_needed(by_unit, n_tests) / len(by_unit))
    if needed > max(MOST_ADVISED, 3 * n_pairs) or abs(by_unit.mean()) <= noise:
        return []
    step = 10 if needed < 200 else 100
    return [f"{condition}, about {step * math.ceil(needed / step):,} pairs would show it."]


def _stays(data: TraceData, cells: pd.DataFrame) -> list[str]:
    """For the residual stream: the blocks in which each token holds most of the effect."""
    holding = cells[cells["significant"] & (cells["recovered"] >= MOST)]
    if not component_of(data.component).is_stream or holding.empty:
        return []
    stays = [
        f"at {place_in_words(position, rows['token'].iloc[0])} in {blocks_in_words(rows['layer'])}"
        for position in data.positions
        if len(rows := holding[holding["position"] == position])
    ]
    return [f"One patch recovers at least half of the gap {', and '.join(stays)}."]


def _leaves_the_subject(cells: pd.DataFrame) -> int | None:
    """The block from which the last token leads, if it passes the test there and the subject passes before."""
    by_position = {position: rows.set_index("layer") for position, rows in cells.groupby("position", sort=False)}
    subject = by_position.get("differing", by_position.get("subject"))
    last = by_position.get("last", by_position.get(-1))
    if subject is None or last is None:
        return None
    leads = (last["recovered"] - subject["recovered"]).dropna() > 0
    for_good = leads.index[leads[::-1].cummin()[::-1]]
    if for_good.empty or not last["significant"][for_good[0]]:
        return None
    held_before = subject["significant"] & (subject["recovered"] > 0) & (subject.index < for_good[0])
    return int(for_good[0]) if held_before.any() and not leads.all() else None


def _on_few_pairs(data: TraceData, cells: pd.DataFrame) -> list[str]:
    counts = cells.groupby("position", sort=False)["pairs"].first()
    if counts.empty:
        return []
    places = [f"{place_in_words(position)} ({count} of {len(data.pairs)} pairs)" for position, count in counts.items()]
    return [f"That leaves out tokens that few pairs have: {', '.join(places[:3])}{', …' * (len(places) > 3)}."]


def checked_estimates(estimated: pd.Series, exact: pd.Series) -> str:
    """How well some estimated changes of the metric agree with the exact ones."""
    if exact.empty:
        return "These are estimates from gradients, and none was checked."
    words = f"These are estimates from gradients. Patched exactly, the {len(exact)} largest"
    r, error = correlation(estimated, exact), _error(estimated, exact)
    words += f" differ from their estimates by {error:.0%} of the estimates' size"
    words += "" if np.isnan(r) else f", with a correlation of {_number(r)}"
    return words + (": do not rely on the estimates, and use method='patch'." if are_poor(estimated, exact) else ".")


def are_poor(estimated: pd.Series, exact: pd.Series) -> bool:
    return not exact.empty and (correlation(estimated, exact) < 0.8 or _error(estimated, exact) > 0.75)


def _error(estimated: pd.Series, exact: pd.Series) -> float:
    return (estimated - exact).abs().sum() / estimated.abs().sum()


def _name(data: TraceData, cell: pd.Series) -> str:
    name = f"block {cell['layer']}" if pd.isna(cell["unit"]) else names_of([site_of(data.component, cell)])[0]
    return f"{name} at {place_in_words(cell['position'], cell['token'])}" if len(data.positions) > 1 else name


def _listed(data: TraceData, cells: pd.DataFrame) -> str:
    def one(cell: pd.Series) -> str:
        count = f", on {cell['pairs']} pairs" if cell["pairs"] < len(data.pairs) else ""
        return f"{_name(data, cell)} ({as_share(cell['recovered'])}{count})"

    return ", ".join(one(cell) for _, cell in cells.iterrows())


def as_share(share: float) -> str:
    return f"{share:.{0 if abs(share) >= 0.095 else 1}%}".replace("-", "−")


def place_in_words(position: Hashable, token: object = None) -> str:
    if position in PLACES:
        return PLACES[position]
    return f"token {_number(position, 0)}" + (f" {token!r}" if isinstance(token, str) else "")


def _number(value: object, digits: int = 2) -> str:
    return f"{value:.{digits}f}".replace("-", "−")
