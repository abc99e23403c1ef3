"""Figures of abstention, for one method or several."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import (
    AMBER,
    BAR_LABELS,
    GREEN,
    GREY,
    INK,
    PURPLE,
    SKY,
    axes,
    error_bars,
    line,
    panels,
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
    line(figure, [0, 1], [0, 1], "chance", GREY, dash="dot", width=1)
    for col in (1, 2):
        line(
            figure,
            [0, 1],
            [1 - base["value"]["baseline_accuracy"]] * 2,
            "chance",
            GREY,
            dash="dot",
            width=1,
            row=2,
            col=col,
        )
    bars = {"answer all": (base.loc["baseline_accuracy"], "#CCCCCC")}
    for score, rows in curves.groupby("score", sort=False):
        score, colour = str(score), COLOURS[str(score)]
        auroc = metrics[score].loc["auroc"] if score in metrics else base.loc[f"auroc_{score}"]
        name = f"{METHOD_NAMES[score]} (AUROC {auroc['value']:.3f})"
        band = (rows["risk_low"], rows["risk_high"]) if score == list(metrics)[-1] else None
        line(figure, rows["false_alarms"], rows["recall"], name, colour)
        line(figure, rows["recall"], rows["precision"], name, colour, row=2)
        line(figure, rows["coverage"], rows["risk"], name, colour, band=band, row=2, col=2)
        if score in metrics:
            at = metrics[score]["value"]
            star: dict[str, Any] = {
                "mode": "markers",
                "marker": {"symbol": "star", "size": 14, "line": {"width": 0.8, "color": INK}},
            }
            line(figure, [at["recall"]], [at["precision"]], name, colour, row=2, **star)
            line(figure, [at["coverage"]], [1 - at["accuracy"]], name, colour, row=2, col=2, **star)
            bars[wrapped(METHOD_NAMES[score], 13)] = metrics[score].loc["accuracy"], colour
    line(figure, [None], [None], "the threshold in use", INK, mode="markers", marker={"symbol": "star", "size": 12})
    heights = 100 * pd.DataFrame([row for row, _ in bars.values()])
    figure.add_bar(
        y=list(bars),
        x=heights["value"],
        orientation="h",
        error_x=error_bars(heights["value"], heights["low"], heights["high"]) | {"color": "#555555"},
        marker_color=[colour for _, colour in bars.values()],
        showlegend=False,
        hovertemplate="%{x:.1f}%<extra></extra>",
        row=1,
        col=2,
    )
    axes(figure, "Share of right answers withheld", "Share of wrong answers caught")
    axes(figure, "Accuracy (%)", "", col=2)
    axes(figure, "Recall: share of wrong answers caught", "Precision: wrong among withheld", row=2)
    axes(figure, "Coverage: share of questions answered", "Risk: wrong among answered", row=2, col=2)
    return figure.update_xaxes(range=[0, 100], row=1, col=2).update_yaxes(**BAR_LABELS, row=1, col=2)


def reliability_figure(tables: Mapping[str, pd.DataFrame]) -> go.Figure:
    figure = panels(["Is the probability calibrated?"])
    line(figure, [0, 1], [0, 1], "perfect calibration", GREY, dash="dot", width=1)
    for method, bins in tables.items():
        bars = error_bars(bins["observed"], bins["low"], bins["high"])
        line(
            figure,
            bins["predicted"],
            bins["observed"],
            METHOD_NAMES[method],
            COLOURS[method],
            mode="lines+markers",
            error_y=bars,
        )
    axes(figure, "Predicted probability of a right answer", "Share of answers that were right")
    return figure
