"""Figures of the logit lens, a circuit, confidence neurons, and an ablation or steered generation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.sites import position_order
from metalocus.views.style import (
    GREEN,
    GREY,
    GROUPS,
    INK,
    LOG,
    POINTS,
    PURPLE,
    axes,
    error_bars,
    every_tick,
    hover,
    line,
    literal,
    panels,
    reference,
    rule,
    whole_ticks,
)
from metalocus.views.traces import position_label

LONGEST_LABEL = 30  # characters, of the sites that are named in one cell of a circuit
MOST_POINTS = 2000


def lens_figure(curves: pd.DataFrame) -> go.Figure:
    figure = panels(["Entropy of each block's prediction", "Rank of the gold answer's first token"])
    for (side, group), rows in curves.groupby(["side", "group"]):
        name, colour = literal(group), (*GROUPS, GREY)[int(str(side))]
        for col, measure in enumerate(("entropy", "gold_rank"), 1):
            band = rows[f"{measure}_low"].clip(lower=0), rows[f"{measure}_high"]
            line(figure, rows["layer"], rows[measure], name, colour, band=band, col=col, **POINTS)
    axes(figure, "Block", "Mean entropy (nats)")
    axes(figure, "Block", "Median rank, with quartiles", col=2)
    if curves["gold_rank"].isna().all():
        figure.add_annotation(text="no gold answers", showarrow=False, row=1, col=2)
    return figure.update_xaxes(**whole_ticks(curves["layer"])).update_yaxes(**LOG, autorange="reversed", col=2)


def circuit_figure(
    sites: pd.DataFrame, curve: pd.DataFrame, random_sets: np.ndarray, target: float, roles: Mapping[int | str, str]
) -> go.Figure:
    """The sites by block and token, and how much the first n of them recover."""
    n_rows = 0 if sites.empty else sites["layer"].max() - sites["layer"].min()
    figure = panels(
        ["The circuit", "What its strongest sites recover"],
        height=int(np.clip(240 + 18 * n_rows, 440, 760)),
        least_heights=[int(13 * n_rows), 0],
    )
    axes(figure, "Token", "Block")
    axes(figure, "Sites patched together", "Share of the gap recovered", col=2)
    if sites.empty:
        return figure.add_annotation(text="no circuit was found", showarrow=False, xref="paper", yref="paper")

    positions = sorted(set(sites["position"]), key=position_order)
    tokens = sites.groupby("position", sort=False)["token"].first()
    cells = (
        sites.groupby(["layer", "position"], sort=False)
        .agg(names=("site", _named), alone=("alone", "sum"))
        .reset_index()
    )
    figure.add_scatter(
        x=[positions.index(position) for position in cells["position"]],
        y=cells["layer"],
        mode="markers+text",
        text=cells["names"],
        textposition="middle right",
        textfont_size=11,
        marker={"color": GREEN, "size": 6 + 16 * np.sqrt(cells["alone"] / cells["alone"].max())},
        hovertext=[f"{cell.names}<br>one at a time, they recover {cell.alone:.1%}" for cell in cells.itertuples()],
        hoverinfo="text",
        name="sites, sized by their effect",
        cliponaxis=False,
    )
    labels = [position_label(position, tokens[position], roles.get(position)) for position in positions]
    figure.update_xaxes(
        **every_tick(labels, tickangle=-60 * (len(labels) > 2)),
        range=[-0.4, len(labels)],
        showgrid=True,
        gridcolor="#EEEEEE",
        col=1,
    )
    figure.update_yaxes(
        range=[cells["layer"].min() - 1, cells["layer"].max() + 1], **whole_ticks(cells["layer"]), col=1
    )

    return _draw_curve(figure, curve, len(sites), random_sets, target, col=2)


def curve_figure(curve: pd.DataFrame, size: int, random_sets: np.ndarray, target: float) -> go.Figure:
    """How much the first n edges of a circuit of that `size` recover."""
    figure = panels(["What the strongest edges recover"], height=380)
    axes(figure, "Edges patched together", "Share of the gap recovered")
    return _draw_curve(figure, curve, size, random_sets, target, col=1)


def _draw_curve(
    figure: go.Figure, curve: pd.DataFrame, size: int, random_sets: np.ndarray, target: float, col: int
) -> go.Figure:
    band = curve["low"], curve["high"]
    line(figure, curve["size"], curve["choosing"], "pairs that chose it", GREY, dash="dot", col=col)
    line(figure, curve["size"], curve["recovered"], "held-out pairs", INK, band=band, col=col, mode="lines+markers")
    line(figure, [size] * len(random_sets), random_sets, "random sets", PURPLE, col=col, mode="markers", opacity=0.6)
    line(figure, curve["size"].agg(["min", "max"]), [target] * 2, "target", GREY, dash="dash", width=1, col=col)
    figure.add_vline(size, line={"color": GREEN, "width": 1}, opacity=1, row=1, col=col)
    scale = {"type": "log"} if curve["size"].max() > 24 else whole_ticks(curve["size"])
    figure.update_xaxes(**scale, tickformat="~r", col=col)
    return figure.update_yaxes(tickformat=".0%", hoverformat=".1%", col=col)


def neurons_figure(neurons: pd.DataFrame, tests: pd.DataFrame, k: int) -> go.Figure:
    titles = ["The last block's neurons", "Setting each to its mean"]
    figure = panels(titles[: 1 if tests.empty else 2])
    names = "L" + neurons["layer"].astype(str) + "N" + neurons["unit"].astype(str)
    is_top = neurons.index < k
    for name, colour, size, chosen in (
        ("other neurons", GREY, 3, ~is_top),
        ("likeliest confidence neurons", GREEN, 9, is_top),
    ):
        length, effect = neurons["length"][chosen], neurons["logit_variance"][chosen]
        line(figure, length, effect, name, colour, mode="markers", marker_size=size, hovertext=names[chosen])
    axes(figure, "Length of the output weight", "Direct effect on logits (variance)")
    figure.update_yaxes(**LOG, hoverformat=".2e", col=1)
    if tests.empty:
        return figure
    measures = ["effect", "frozen_effect"]
    bars = neurons[is_top].set_index(names[is_top])[measures]
    bars.loc["together"], bars.loc["random sets"] = tests[measures].iloc[0], tests[measures].iloc[1:].mean()
    figure.update_xaxes(**every_tick(bars.index.tolist(), tickangle=-60), col=2)
    for measure, name, colour in zip(
        measures, ("final norm's scale free", "final norm's scale frozen"), (INK, PURPLE), strict=True
    ):
        figure.add_bar(x=list(range(len(bars))), y=bars[measure], name=name, marker_color=colour, row=1, col=2)
    axes(figure, "", "Mean |change in entropy| (nats)", col=2)
    return figure


def intervention_figure(questions: pd.DataFrame, effects: pd.DataFrame) -> go.Figure:
    """Each question's entropy before and after, and each measure beside the random edits'."""
    measures = {"entropy": "Change in entropy (nats)", "accuracy": "Change in accuracy", "changed": "Answers changed"}
    figure = panels(
        ["Each question", *measures.values()], column_widths=[0.46, 0.18, 0.18, 0.18], horizontal_spacing=0.08
    )
    shown = questions.sample(min(len(questions), MOST_POINTS), random_state=0)
    reach = [0, shown[["entropy", "baseline_entropy"]].to_numpy().max()]
    reference(figure, reach, reach, "no change", showlegend=False)
    for changed, name, colour in ((False, "same answer", INK), (True, "answer changed", GREEN)):
        rows = shown[shown["changed"] == changed]
        text = [hover(Question=q.question, Before=q.baseline_answer, After=q.answer) for q in rows.itertuples()]
        before, after = rows["baseline_entropy"], rows["entropy"]
        line(figure, before, after, name, colour, mode="markers", opacity=0.7, hovertext=text, hoverinfo="text")
    axes(figure, "First-token entropy before (nats)", "First-token entropy after (nats)")
    for col, measure in enumerate(measures, 2):
        rows = effects[effects["measure"] == measure]
        own, others = rows[:1], rows[1:]
        spread = 1 + np.linspace(-0.2, 0.2, len(others))
        dots: dict[str, Any] = {"mode": "markers", "col": col}
        line(figure, spread, others["mean"], "random edits", PURPLE, opacity=0.6, hoverinfo="y+name", **dots)
        bars, diamond = error_bars(own["mean"], own["low"], own["high"]), {"size": 10, "symbol": "diamond"}
        line(figure, [0], own["mean"], "the edits", INK, marker=diamond, error_y=bars, **dots)
        rule(figure, 0, col)
        figure.update_xaxes(tickvals=[0, 1], ticktext=["edits", "random"], range=[-0.6, 1.6], col=col)
        if measure != "entropy":
            figure.update_yaxes(tickformat=".1~%", hoverformat=".1~%", col=col)
    return figure


def _named(sites: pd.Series) -> str:
    count = min(3, max(1, LONGEST_LABEL // (len(str(sites.iloc[0])) + 2)))
    names = ", ".join(map(str, sites[:count]))
    return names if len(sites) <= count else f"{names} +{len(sites) - count}"
