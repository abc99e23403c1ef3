"""Figures of entropy and of head locality."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import DIVERGING, GROUPS, INK, SEQUENTIAL, axes, hover, literal, panels

MOST_POINTS = 2000


def entropy_figure(questions: pd.DataFrame, tests: pd.DataFrame, names: tuple[str, str]) -> go.Figure:
    """The paper's figure 1: the two distributions, and each question as a point."""
    test = tests.iloc[0]
    shown = questions.sample(min(len(questions), MOST_POINTS), random_state=0).sort_index()
    sample = "Each question" if len(shown) == len(questions) else f"{len(shown):,} random questions"
    figure = panels([f"Pooled r = {test['r']:.2f} [{test['r_low']:.2f}, {test['r_high']:.2f}]", sample])
    edges = np.histogram_bin_edges(questions["entropy"], int(np.clip(np.sqrt(len(questions)), 8, 30)))
    for side, name, colour in zip((True, False), map(literal, names), GROUPS, strict=True):
        entropy, points = questions["entropy"][questions["known"] == side], shown[shown["known"] == side]
        figure.add_bar(
            x=(edges[1:] + edges[:-1]) / 2,
            y=100 * np.histogram(entropy, edges)[0] / len(entropy),
            name=f"{name} (n = {len(entropy):,})",
            legendgroup=name,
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
    """Layer by head: locality with the head types, and the difference between the groups."""
    first, second = map(literal, names)
    titles = ["Mean attention within 3 tokens", f"Blue: more local for {first}. Orange: for {second}"]
    figure = panels(titles, height=560, horizontal_spacing=0.17)
    text = [
        f"Head {h.layer}.{h.head} ({h.type})<br>locality {h.locality:.3f}; on the question's rows {h.own_locality:.3f}"
        f"<br>on the first token {h.sink:.3f}<br>{first} − {second}: {h.difference:+.4f}"
        f"<br>r = {h.r_beyond:.2f} [{h.r_beyond_low:.2f}, {h.r_beyond_high:.2f}]"
        f", adjusted p = {h.p_beyond_adjusted:.2g}"
        for h in heads.itertuples()
    ]
    cells = {"x": heads["head"], "y": heads["layer"], "hovertext": text, "hoverinfo": "text"}
    bar = {"thickness": 12, "title_side": "right"}
    scale = {"colorscale": SEQUENTIAL, "zmin": 0, "zmax": 1, "colorbar": bar | {"x": 0.425, "title_text": "Locality"}}
    figure.add_heatmap(z=heads["locality"], **cells, **scale, row=1, col=1)
    scale = {"colorscale": DIVERGING, "zmid": 0, "colorbar": bar | {"title_text": "r beyond the rivals"}}
    figure.add_heatmap(z=heads["r_beyond"], **cells, **scale, row=1, col=2)
    marks = [
        ("local head (top quarter)", heads["type"] == "local", "circle", "white", 1),
        ("global head (bottom quarter)", heads["type"] == "global", "line-ew", INK, 1),
        ("differs after correction", heads["differs"], "x-thin", INK, 2),
    ]
    for name, chosen, symbol, colour, col in marks:
        marker = {"symbol": symbol, "color": colour, "size": 6, "line": {"color": INK, "width": 1}}
        where = {"x": heads["head"][chosen], "y": heads["layer"][chosen], "row": 1, "col": col}
        figure.add_scatter(**where, mode="markers", name=name, marker=marker, hoverinfo="skip")
    for col in (1, 2):
        axes(figure, "Head", "Block", col)
    figure.update_xaxes(range=[-0.5, heads["head"].max() + 0.5])
    return figure.update_yaxes(range=[-0.5, heads["layer"].max() + 0.5])
