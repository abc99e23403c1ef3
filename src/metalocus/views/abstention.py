"""Figures of abstention, for one method or several."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import (
    AMBER,
    GREEN,
    GREY,
    INK,
    PURPLE,
    ROW_LABELS,
    SKY,
    axes,
    error_bars,
    interval_row,
    line,
    panels,
    reference,
    wrapped,
)

COLOURS = {"entropy": INK, "variance": GREY, "kl_score": AMBER, "or_gate": SKY, "probe": PURPLE, "answer_probe": GREEN}
METHOD_NAMES = {
    "entropy": "entropy",
    "variance": "variance",
    "kl_score": "entropy plus variance",
    "or_gate": "entropy or variance",
    "probe": "probe before the answer",
    "answer_probe": "probe after the answer",
}
STAR: dict[str, Any] = {
    "mode": "markers",
    "marker": {"symbol": "star", "size": 14, "line": {"width": 0.8, "color": INK}},
}


def abstention_figure(curves: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> go.Figure:
    """The paper's figures 3 and 4, and risk against coverage. A star is a method's operating point."""
    titles = [
        "Catching wrong answers (ROC)",
        "Accuracy of the answers given",
        "Precision and recall",
        "Risk and coverage",
    ]
    figure = panels(
        titles, rows=2, height=760, least_heights=[0, 28 * (1 + len(tables)), 0, 0], horizontal_spacing=0.17
    )
    metrics = {method: table.set_index("metric") for method, table in tables.items()}
    base = next(iter(metrics.values()))
    reference(figure, [0, 1], [0, 1], "chance")
    for col in (1, 2):
        reference(figure, [0, 1], [1 - base["value"]["baseline_accuracy"]] * 2, "chance", row=2, col=col)
    _accuracy(figure, "answer all", base.loc["baseline_accuracy"], GREY)
    for key, rows in curves.groupby("score", sort=False):
        score = str(key)
        auroc = metrics[score].loc["auroc"] if score in metrics else base.loc[f"auroc_{score}"]
        name, colour = f"{METHOD_NAMES[score]} (AUROC {auroc['value']:.3f})", COLOURS[score]
        dash = "dash" if score == "or_gate" else "solid"  # it often lies on entropy's curve
        band = (rows["risk_low"], rows["risk_high"]) if score == list(metrics)[-1] else None
        line(figure, rows["false_alarms"], rows["recall"], name, colour, dash=dash)
        line(figure, rows["recall"], rows["precision"], name, colour, dash=dash, row=2)
        line(figure, rows["coverage"], rows["risk"], name, colour, dash=dash, band=band, row=2, col=2)
        if score in metrics:
            at = metrics[score]["value"]
            line(figure, [at["recall"]], [at["precision"]], name, colour, row=2, **STAR)
            line(figure, [at["coverage"]], [1 - at["accuracy"]], name, colour, row=2, col=2, **STAR)
            _accuracy(figure, METHOD_NAMES[score], metrics[score].loc["accuracy"], colour)
    line(figure, [None], [None], "the threshold in use", INK, **STAR)
    axes(figure, "Share of right answers withheld", "Share of wrong answers caught")
    axes(figure, "Accuracy (%)", "", col=2)
    axes(figure, "Recall: share of wrong answers caught", "Precision: wrong among withheld", row=2)
    axes(figure, "Coverage: share of questions answered", "Risk: wrong among answered", row=2, col=2)
    return figure.update_xaxes(range=[0, 100], row=1, col=2).update_yaxes(**ROW_LABELS, row=1, col=2)


def _accuracy(figure: go.Figure, name: str, accuracy: Any, colour: str) -> None:
    value, low, high = (100 * accuracy[part] for part in ("value", "low", "high"))
    interval_row(figure, wrapped(name, 13), value, low, high, colour, hovertemplate="%{x:.1f}%<extra></extra>")


def reliability_figure(tables: Mapping[str, pd.DataFrame]) -> go.Figure:
    figure = panels(["Is the probability calibrated?"])
    reference(figure, [0, 1], [0, 1], "perfect calibration")
    for method, bins in tables.items():
        bars = error_bars(bins["observed"], bins["low"], bins["high"])
        name, colour = METHOD_NAMES[method], COLOURS[method]
        line(figure, bins["predicted"], bins["observed"], name, colour, mode="lines+markers", error_y=bars)
    axes(figure, "Predicted probability of a right answer", "Share of answers that were right")
    return figure
