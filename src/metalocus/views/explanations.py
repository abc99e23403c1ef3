"""Figures of the logit lens, a circuit, confidence neurons, and an ablation or steered generation."""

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
    PURPLE,
    axes,
    error_bars,
    hover,
    line,
    literal,
    named_ticks,
    panels,
    rule,
)
from metalocus.views.traces import position_label

LONGEST_LABEL = 30  # characters, of the sites that are named in one cell of a circuit
MOST_POINTS = 2000


def lens_figure(curves: pd.DataFrame) -> go.Figure:
    figure = panels(["Entropy of each block's reading", "Rank of the gold answer's first token"])
    for (side, group), rows in curves.groupby(["side", "group"]):
        name, colour = literal(group), (*GROUPS, GREY)[int(str(side))]
        for col, measure in enumerate(("entropy", "gold_rank"), 1):
            band = rows[f"{measure}_low"], rows[f"{measure}_high"]
            line(
                figure,
                rows["layer"],
                rows[measure],
                name,
                colour,
                band=band,
                col=col,
                mode="lines+markers",
                marker_size=4,
            )
    axes(figure, "Block", "Mean entropy (nats)")
    axes(figure, "Block", "Median and quartiles (1 is on top)", col=2)
    if curves["gold_rank"].isna().all():
        figure.add_annotation(text="no gold answers", showarrow=False, row=1, col=2)
    return figure.update_yaxes(**LOG, autorange="reversed", col=2)


def circuit_figure(sites: pd.DataFrame, curve: pd.DataFrame, random_sets: np.ndarray, target: float) -> go.Figure:
    """The sites by block and token, and how much the first n of them recover."""
    n_rows = 0 if sites.empty else sites["layer"].max() - sites["layer"].min()
    figure = panels(
        ["The circuit", "Share of the gap, by size"],
        height=int(np.clip(240 + 18 * n_rows, 440, 760)),
        least_heights=[int(13 * n_rows), 0],
    )
    axes(figure, "Token of the target", "Block")
    axes(figure, "Sites patched together", "Share recovered", col=2)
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
    labels = [position_label(position, tokens[position]) for position in positions]
    figure.update_xaxes(
        **named_ticks(labels, tickangle=-30), range=[-0.4, len(labels)], showgrid=True, gridcolor="#EEEEEE", col=1
    )
    figure.update_yaxes(range=[cells["layer"].min() - 1, cells["layer"].max() + 1], dtick=1 + n_rows // 8, col=1)

    return _draw_curve(figure, curve, len(sites), random_sets, target, col=2)


def curve_figure(curve: pd.DataFrame, size: int, random_sets: np.ndarray, target: float) -> go.Figure:
    """How much the first n edges of a circuit of that `size` recover."""
    figure = panels(["Share of the gap, by size"], height=380)
    axes(figure, "Edges patched together", "Share recovered")
    return _draw_curve(figure, curve, size, random_sets, target, col=1)


def _draw_curve(
    figure: go.Figure, curve: pd.DataFrame, size: int, random_sets: np.ndarray, target: float, col: int
) -> go.Figure:
    band = curve["low"], curve["high"]
    line(figure, curve["size"], curve["choosing"], "pairs that chose it", GREY, dash="dot", col=col)
    line(figure, curve["size"], curve["recovered"], "held-out pairs", INK, band=band, col=col, mode="lines+markers")
    line(figure, [size] * len(random_sets), random_sets, "random sets", PURPLE, col=col, mode="markers", opacity=0.6)
    rule(figure, target, col=col, dash="dash")
    figure.add_vline(size, line={"color": GREY, "width": 1, "dash": "dash"}, opacity=1, row=1, col=col)
    figure.update_xaxes(type="log" if curve["size"].max() > 24 else "linear", tickformat="~r", col=col)
    return figure.update_yaxes(tickformat=".0%", col=col)


def neurons_figure(neurons: pd.DataFrame, tests: pd.DataFrame, k: int) -> go.Figure:
    titles = ["The last block's neurons", "Mean ablation, with the norm's scale free and frozen"]
    figure = panels(titles[: 1 if tests.empty else 2])
    names = "L" + neurons["layer"].astype(str) + "N" + neurons["unit"].astype(str)
    is_top = neurons.index < k
    for name, colour, size, chosen in (("others", GREY, 3, ~is_top), ("likeliest", GREEN, 9, is_top)):
        rows = neurons[chosen]
        line(
            figure,
            rows["length"],
            rows["logit_variance"],
            name,
            colour,
            mode="markers",
            marker_size=size,
            hovertext=names[chosen],
        )
    axes(figure, "Length of the output weight", "Variance of its cosines with the logits")
    figure.update_yaxes(**LOG, col=1)
    if tests.empty:
        return figure
    measures = ["effect", "frozen_effect"]
    bars = neurons[is_top].set_index(names[is_top])[measures]
    bars.loc["together"], bars.loc["random sets"] = tests[measures].iloc[0], tests[measures].iloc[1:].mean()
    figure.update_xaxes(**named_ticks(bars.index.tolist(), tickangle=-60), col=2)
    for measure, name, colour in zip(measures, ("scale free", "scale frozen"), (INK, PURPLE), strict=True):
        figure.add_bar(x=list(range(len(bars))), y=bars[measure], name=name, marker_color=colour, row=1, col=2)
    axes(figure, "", "Mean size of the change in entropy (nats)", col=2)
    return figure


def intervention_figure(questions: pd.DataFrame, effects: pd.DataFrame) -> go.Figure:
    """Each question's entropy before and after, and each measure beside the random edits'."""
    measures = {"entropy": "Entropy (nats)", "accuracy": "Accuracy", "changed": "Answers changed"}
    figure = panels(
        ["Each question", *measures.values()], column_widths=[0.46, 0.18, 0.18, 0.18], horizontal_spacing=0.08
    )
    shown = questions.sample(min(len(questions), MOST_POINTS), random_state=0)
    reach = [0, shown[["entropy", "baseline_entropy"]].to_numpy().max()]
    line(figure, reach, reach, "no change", GREY, dash="dot", width=1, showlegend=False)
    for changed, name, colour in ((False, "same answer", INK), (True, "answer changed", GREEN)):
        rows = shown[shown["changed"] == changed]
        text = [hover(Question=q.question, Before=q.baseline_answer, After=q.answer) for q in rows.itertuples()]
        before, after = rows["baseline_entropy"], rows["entropy"]
        line(figure, before, after, name, colour, mode="markers", opacity=0.7, hovertext=text, hoverinfo="text")
    axes(figure, "First-token entropy without the edits", "With the edits")
    for col, measure in enumerate(measures, 2):
        rows = effects[effects["measure"] == measure]
        own, others = rows[:1], rows[1:]
        spread = 1 + np.linspace(-0.2, 0.2, len(others))
        line(figure, spread, others["mean"], "random edits", PURPLE, col=col, mode="markers", opacity=0.6)
        bars = error_bars(own["mean"], own["low"], own["high"])
        line(
            figure,
            [0],
            own["mean"],
            "your edits",
            INK,
            col=col,
            mode="markers",
            marker={"size": 10, "symbol": "diamond"},
            error_y=bars,
        )
        rule(figure, 0, col)
        figure.update_xaxes(tickvals=[0, 1], ticktext=["yours", "random"], range=[-0.6, 1.6], col=col)
        figure.update_yaxes(tickformat={"entropy": "+.2~f", "accuracy": "+.1~%", "changed": ".1~%"}[measure], col=col)
    return figure


def _named(sites: pd.Series) -> str:
    count = min(3, max(1, LONGEST_LABEL // (len(str(sites.iloc[0])) + 2)))
    names = ", ".join(map(str, sites[:count]))
    return names if len(sites) <= count else f"{names} +{len(sites) - count}"
