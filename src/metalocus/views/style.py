"""One look for every figure."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

# Okabe and Ito's colour-blind-safe palette. The first two are the two groups', and mean nothing else.
KNOWN, UNKNOWN = "#0072B2", "#D55E00"
GROUPS = (KNOWN, UNKNOWN)
INK, GREY = "#222222", "#8A8A8A"
GREEN, PURPLE, AMBER, SKY = "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
SERIES = (INK, GREEN, PURPLE, AMBER, SKY, "#7B3294", "#8C6D31")
DIVERGING = [[0, KNOWN], [0.5, "#FFFFFF"], [1, UNKNOWN]]
SEQUENTIAL = [[0, "#FFFFFF"], [0.5, GREEN], [1, "#00331F"]]


def literal(text: object) -> str:
    """A user's text, so that Plotly shows it as typed and reads no tag, entity, template or TeX in it."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "↵")


def hover(**fields: object) -> str:
    """Labelled lines of a user's text, wrapped to stay on the screen."""
    lines = [
        f"<b>{label}:</b> " + "<br>".join(map(literal, textwrap.wrap(str(text)[:600], 80, replace_whitespace=False)))
        for label, text in fields.items()
        if not pd.isna(text)
    ]
    return "<br>".join(lines)


def panels(titles: Sequence[str], *, rows: int = 1, height: int = 440, **options: Any) -> go.Figure:
    options = {"horizontal_spacing": 0.1, "vertical_spacing": 130 / height / max(rows - 1, 1)} | options
    figure = make_subplots(rows=rows, cols=-(-len(titles) // rows), subplot_titles=titles, **options)
    figure.update_annotations(font_size=14)
    return figure.update_layout(
        template="simple_white",
        height=height,
        font={"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        margin={"l": 60, "r": 20, "t": 40, "b": 50},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0.5, "xanchor": "center"},
        hoverlabel={"align": "left", "bgcolor": "white", "font_color": INK},
    )


def axes(figure: go.Figure, x: str, y: str, col: int = 1, row: int = 1) -> None:
    figure.update_xaxes(title_text=x, title_standoff=8, row=row, col=col)
    figure.update_yaxes(title_text=y, title_standoff=8, row=row, col=col)


def line(
    figure: go.Figure,
    x: Any,
    y: Any,
    name: str,
    colour: str,
    *,
    band: tuple[Any, Any] | None = None,
    dash: str = "solid",
    col: int = 1,
    row: int = 1,
    **options: Any,
) -> None:
    """A series with its 95% band. Series of one name share a legend entry."""
    x = np.asarray(x, dtype=float)
    if band is not None:
        low, high = (np.asarray(edge, dtype=float) for edge in band)
        drawn = np.isfinite(low + high)
        outline = {"x": np.r_[x[drawn], x[drawn][::-1]], "y": np.r_[low[drawn], high[drawn][::-1]]}
        shade = {"fill": "toself", "fillcolor": colour, "opacity": 0.15, "line_width": 0, "mode": "lines"}
        figure.add_scatter(**outline, **shade, hoverinfo="skip", showlegend=False, legendgroup=name, row=row, col=col)
    options = {"mode": "lines", "showlegend": all(trace.name != name for trace in figure.data)} | options
    style = {"color": colour, "dash": dash, "width": options.pop("width", 2)}
    figure.add_scatter(
        x=x, y=np.asarray(y, dtype=float), name=name, legendgroup=name, line=style, row=row, col=col, **options
    )


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    value, low, high = (np.asarray(column, dtype=float) for column in (value, low, high))
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.3, "width": 3}


def rule(figure: go.Figure, y: float, col: int = 1, row: int = 1, dash: str = "solid") -> None:
    figure.add_hline(y=y, line={"color": GREY, "width": 1, "dash": dash}, opacity=1, row=row, col=col)
