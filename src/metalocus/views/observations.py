"""Figures of entropy and of head locality."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.sites import Site
from metalocus.views.style import DIVERGING, GROUPS, INK, SEQUENTIAL, axes, heatmap, hover, literal, panels, whole_ticks

MOST_POINTS = 2000
_SCALES = {
    "locality": {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": 1},
    "r_beyond": {"colorscale": DIVERGING, "cmid": 0},
}


def entropy_figure(questions: pd.DataFrame, names: tuple[str, str]) -> go.Figure:
    """The paper's figure 1: the two distributions, and each question as a point."""
    shown = questions.sample(min(len(questions), MOST_POINTS), random_state=0).sort_index()
    sample = "Each question" if len(shown) == len(questions) else f"{len(shown):,} random questions"
    figure = panels(["Entropy in each group", sample])
    edges = np.histogram_bin_edges(questions["entropy"], int(np.clip(np.sqrt(len(questions)), 8, 30)))
    for side, name, colour in zip((True, False), map(literal, names), GROUPS, strict=True):
        entropy, points = questions["entropy"][questions["known"] == side], shown[shown["known"] == side]
        figure.add_bar(
            x=(edges[1:] + edges[:-1]) / 2,
            y=100 * np.histogram(entropy, edges)[0] / len(entropy),
            name=f"{name} (n = {len(entropy):,})",
            legendgroup=name,
            hovertemplate="%{y:.1f}% at about %{x:.1f} nats",
            marker={"color": colour, "opacity": 0.6, "line_width": 0},
        )
        text = [
            hover(Row=q.Index, Question=q.question, Answer=q.answer, Gold=q.gold, Category=q.category)
            for q in points.itertuples()
        ]
        figure.add_scatter(
            x=points["entropy"],
            y=points["varentropy"],
            mode="markers",
            name=name,
            legendgroup=name,
            showlegend=False,
            marker={"color": colour, "size": 5, "opacity": 0.6, "symbol": "circle" if side else "diamond"},
            hovertext=text,
            hoverinfo="text",
            row=1,
            col=2,
        )
    axes(figure, "First-token entropy (nats)", "Share of the group (%)")
    axes(figure, "First-token entropy (nats)", "Varentropy (nats²)", col=2)
    return figure.update_layout(barmode="overlay", bargap=0)


def locality_figure(heads: pd.DataFrame, names: tuple[str, str]) -> go.Figure:
    """Block by head: locality with the head types, and the difference between the groups.

    A block without attention has no row.
    """
    row_of_head, blocks = pd.factorize(heads["layer"])
    first, second = map(literal, names)
    titles = [
        "Locality: share of attention within 3 tokens",
        f"Effect size r (above 0: more local for {second})",
    ]
    figure = panels(titles, height=560, least_heights=[9 * len(blocks)], horizontal_spacing=0.18)
    sites = [Site("head", layer, head) for layer, head in zip(heads["layer"], heads["head"], strict=True)]
    text = [
        f"{site} ({h.type})<br>locality {h.locality:.3f}; on the question's rows {h.own_locality:.3f}"
        f"<br>on the first token {h.sink:.3f}<br>{first} − {second}: {h.difference:+.4f}"
        + (
            f"<br>r = {h.r_beyond:.2f} [{h.r_beyond_low_adjusted:.2f}, {h.r_beyond_high_adjusted:.2f}]"
            f", adjusted p = {h.p_beyond_adjusted:.2g}"
        )
        * pd.notna(h.r_beyond)
        for h, site in zip(heads.itertuples(), sites, strict=True)
    ]
    shape = len(blocks), heads["head"].nunique()
    names_of_heads = heads["layer"].astype(str) + "." + heads["head"].astype(str)
    grids = {
        "hovertext": np.reshape(text, shape).tolist(),
        "customdata": np.reshape(names_of_heads.tolist(), shape).tolist(),
    }
    for col, (column, scale) in enumerate(_SCALES.items(), 1):
        heatmap(figure, scale, col=col, z=heads[column].to_numpy().reshape(shape), hoverinfo="text", **grids)
    marks = [
        ("most local quarter of heads", heads["type"] == "local", "circle", "white", 1),
        ("least local quarter", heads["type"] == "global", "line-ew", INK, 1),
        ("significant", heads["differs"], "circle", INK, 2),
    ]
    for name, chosen, symbol, colour, col in marks:
        marker = {"symbol": symbol, "color": colour, "size": 6, "line": {"color": INK, "width": 1}}
        where = {"x": heads["head"][chosen], "y": row_of_head[chosen], "row": 1, "col": col}
        figure.add_scatter(**where, mode="markers", name=name, marker=marker, hoverinfo="skip")
    has_gaps = blocks[-1] >= len(blocks)
    for col in (1, 2):
        axes(figure, "Head", "Block with attention" if has_gaps else "Block", col)
    if has_gaps:
        figure.update_yaxes(tickvals=list(range(len(blocks))), ticktext=blocks.tolist())
    else:
        figure.update_yaxes(**whole_ticks(blocks))
    figure.update_xaxes(range=[-0.5, heads["head"].max() + 0.5], **whole_ticks(heads["head"]))
    return figure.update_yaxes(range=[-0.5, len(blocks) - 0.5])
