"""Figures of patching and steering."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import (
    AMBER,
    DIVERGING,
    GREEN,
    GREY,
    INK,
    KNOWN,
    POINTS,
    PURPLE,
    ROW_LABELS,
    SKY,
    UNKNOWN,
    axes,
    error_bars,
    heatmap,
    hover,
    interval_row,
    line,
    literal,
    named_ticks,
    panels,
    rule,
    whole_ticks,
    wrapped,
)

CHANGE = "Change in entropy (nats)"
ALPHA = "α, the share taken from the donor"
MOST_PAIRS = 100
COLOURS = (KNOWN, GREY, UNKNOWN, AMBER, PURPLE, SKY, GREEN)


class Style(NamedTuple):
    """How a condition is drawn."""

    label: str
    colour: str


def styled(labels: Mapping[str, str]) -> dict[str, Style]:
    """A style for each condition. The figures take the first to be the patch itself, and the others its controls."""
    return {name: Style(literal(labels[name]), colour) for name, colour in zip(labels, COLOURS, strict=True)}


def patch_curves_figure(
    rows: pd.DataFrame,
    curves: pd.DataFrame,
    tests: pd.DataFrame,
    pairs: pd.DataFrame,
    change: str,
    styles: Mapping[str, Style],
) -> go.Figure:
    """The paper's figure 5, for one block: the curve over single pairs, and the conditions side by side."""
    titles = [
        f"Patching block {tests['layer'].iloc[0]}",
        f"Patch and controls at α = {curves['alpha'].max():g}",
        "Mean curves" + " (noise is left out)" * bool((tests["condition"] == "noise").any()),
        "Whose answer wins",
    ]
    figure = panels(titles, rows=2, height=720, least_heights=[0, 27 * len(tests), 0, 0], horizontal_spacing=0.2)
    main = next(iter(styles))
    _single_pairs(figure, rows[(rows["condition"] == main) & (rows["pair"] < MOST_PAIRS)], pairs)
    patch = curves[curves["condition"] == main]
    band = _band(patch, "change")
    line(figure, patch["alpha"], patch["change"], *styles[main], band=band, width=3, mode="lines+markers")
    for test in tests.itertuples():
        (name, colour), curve = styles[str(test.condition)], curves[curves["condition"] == test.condition]
        if test.condition != "noise":
            own_band = band if test.condition == main else None  # more would hide each other
            line(figure, curve["alpha"], curve["change"], name, colour, band=own_band, row=2)
        label = wrapped(name if test.pairs == tests["pairs"].max() else f"{name} ({test.pairs} pairs)", 20)
        interval_row(figure, label, test.change, test.low, test.high, colour, name=name, legendgroup=name)
    figure.add_vline(0, line={"color": GREY, "width": 1}, opacity=1, row=1, col=2)
    for column, name, dash in (("p_donor", "donor's answer", "solid"), ("p_recipient", "recipient's answer", "dash")):
        line(figure, patch["alpha"], patch[column], name, INK, band=_band(patch, column), dash=dash, row=2, col=2)
    for row in (1, 2):
        axes(figure, ALPHA, change, row=row)
    axes(figure, change, "", col=2)
    axes(figure, ALPHA, "Probability of first token", row=2, col=2)
    return figure.update_yaxes(**ROW_LABELS, row=1, col=2).update_yaxes(rangemode="tozero", row=2, col=2)


def patch_map_figure(curves: pd.DataFrame, tests: pd.DataFrame, change: str, styles: Mapping[str, Style]) -> go.Figure:
    """Several blocks: the layer × alpha map, each condition by layer, and where the donor's answer takes over."""
    alpha, main = curves["alpha"].max(), next(iter(styles))
    titles = [change, f"Patch and controls at α = {alpha:g}", "Whose answer wins"]
    figure = panels(titles, height=480, horizontal_spacing=0.18, column_widths=[0.22, 0.5, 0.28])
    blocks = np.sort(curves["layer"].unique())
    has_gaps = (np.diff(blocks) > 1).any()

    grid = curves[curves["condition"] == main].pivot(index="layer", columns="alpha", values="change")
    cells = {"x": list(range(grid.shape[1])), "y": grid.index, "z": grid.to_numpy()}
    heatmap(
        figure, {"colorscale": DIVERGING, "cmid": 0}, **cells, hovertemplate="block %{y}, α = %{x}: %{z}<extra></extra>"
    )
    figure.update_xaxes(**named_ticks([f"{alpha:.3g}" for alpha in grid.columns], tickangle=0), col=1)

    def by_block(rows: pd.DataFrame, column: str, interval: Any, style: Style, col: int, dash: str = "solid") -> None:
        """A line would claim the blocks in a gap, so there each block has a group of points with error bars."""
        look: dict[str, Any] = {"band": interval, "dash": dash, **POINTS}
        if has_gaps:
            marker = {"size": 6, "symbol": "circle" if dash == "solid" else "square-open"}
            bars = error_bars(rows[column], *interval) | {"width": 0}
            look = {"mode": "markers", "marker": marker, "error_y": bars, "offsetgroup": style.label}
        line(figure, rows["layer"], rows[column], *style, col=col, width=3 if style == styles[main] else 1.5, **look)

    tests = tests.sort_values("layer", kind="stable")
    for condition, rows in tests.groupby("condition", sort=False):
        by_block(rows, "change", (rows["low"], rows["high"]), styles[str(condition)], col=2)
    patch = tests[tests["condition"] == main]
    for whose, dash in (("donor", "solid"), ("recipient", "dash")):
        by_block(patch, f"{whose}_wins", _band(patch, f"{whose}_wins"), Style(f"{whose}'s answer", INK), 3, dash)
    rule(figure, 0, col=2)
    axes(figure, "α", "Block")
    axes(figure, "Block", change, col=2)
    axes(figure, "Block", "Share of pairs whose answers differ", col=3)
    ticks = {"type": "category"} if has_gaps else whole_ticks(blocks)
    figure.update_yaxes(**ticks, col=1).update_xaxes(**ticks, col=2).update_xaxes(**ticks, col=3)
    if has_gaps:
        figure.update_layout(scattermode="group", scattergap=0.3)
    return figure.update_yaxes(range=[-0.03, 1.03], col=3)


def steer_figure(curves: pd.DataFrame, layer: int) -> go.Figure:
    """Entropy, the gold answer and the top token against strength, with the random directions behind."""
    measures = {"change": CHANGE, "p_gold": "Mean probability", "top_changed": "Share of questions"}
    figure = panels(
        [f"Steering block {layer}", "Gold answer's first token", "The top token changes"], horizontal_spacing=0.09
    )
    for col, (measure, title) in enumerate(measures.items(), 1):
        for _, rows in curves[curves["draw"] > 0].groupby("draw"):
            line(figure, rows["strength"], rows[measure], "random directions", GREY, width=1, opacity=0.6, col=col)
        own = curves[curves["draw"] == 0]
        band = _band(own, measure)
        line(figure, own["strength"], own[measure], "the direction", INK, band=band, width=3, col=col, **POINTS)
        axes(figure, "Multiple of the direction added", title, col)
        if np.isnan(own[measure].to_numpy(dtype=float)).all():
            figure.add_annotation(text="no gold answers", showarrow=False, row=1, col=col)
    return figure


def _band(rows: pd.DataFrame, measure: str) -> tuple[pd.Series, pd.Series]:
    least, most = (None, None) if measure == "change" else (0, 1)  # the others are probabilities
    return rows[f"{measure}_low"].clip(lower=least), rows[f"{measure}_high"].clip(upper=most)


def _single_pairs(figure: go.Figure, rows: pd.DataFrame, pairs: pd.DataFrame) -> None:
    """As one series, with a gap after each pair."""
    points: list[tuple[float, float, str]] = []
    for number, own in rows.groupby("pair"):
        pair = pairs.iloc[number]
        about = hover(Pair=number, Donor=pair["known"], Recipient=pair["unknown"], Gold=pair["unknown_answer"])
        text = [f"{about}<br>{hover(Answer=token + '…')}" for token in own["top_token"]]
        points += [*zip(own["alpha"], own["change"], text, strict=True), (np.nan, np.nan, "")]
    alphas, changes, texts = zip(*points, strict=True) if points else ((), (), ())
    line(figure, alphas, changes, "single pairs", GREY, width=1, opacity=0.35, hovertext=texts, hoverinfo="text")
