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
CHARACTER, TITLE_LINE = 6.6, 18  # pixels
ROW_LABELS = {"autorange": "reversed", "tickfont_size": 11, "dtick": 1}
POINTS: dict[str, Any] = {"mode": "lines+markers", "marker_size": 4}
LOG = {"type": "log", "tickformat": ",~r", "nticks": 4}  # with more, the labels of 7, 8 and 9 meet
LONGEST_TICK = 22  # characters
LABEL_SIZE, LABEL_PITCH = 11, 12  # pixels: the type of an axis that names every place, and the room for each name
MOST_LABELS = 200  # on such an axis; of more, a zoom shows the rest
LEAST_WIDTHS = {1: 560, 2: 760, 3: 780, 4: 840}  # pixels, by panels across; a notebook's cell on a laptop has 800
BESIDE = 110  # pixels across that a panel's axis title, ticks and colour bar take
HOVER_FORMAT = ",.3~f"  # of every number that Plotly itself writes in a hover
_AXIS = {
    "showgrid": False,
    "zeroline": False,
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "automargin": True,
    "title": {"font": {"size": 13}},
    "hoverformat": HOVER_FORMAT,
}
_LOOK = {"xaxis": _AXIS, "yaxis": _AXIS, "plot_bgcolor": "white", "hovermode": "closest"}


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


def wrapped(text: str, width: int) -> str:
    """Text that is `literal` already, in lines of at most `width` characters."""
    plain = html.unescape(text.replace("<br>", " "))
    return "<br>".join(map(literal, textwrap.wrap(plain, width)))


def n_lines(text: str) -> int:
    return text.count("<br>") + 1 if text else 0


def panels(
    titles: Sequence[str], *, rows: int = 1, height: int = 440, least_heights: Sequence[int] = (0,), **options: Any
) -> go.Figure:
    """Side by side. Where that is too narrow, a page or a file stacks them, none below its `least_heights`."""
    cols = -(-len(titles) // rows)
    least_width = LEAST_WIDTHS[cols]
    options = {"horizontal_spacing": 0.12, "vertical_spacing": 140 / height / max(rows - 1, 1)} | options
    shares = np.resize(options.get("column_widths", 1 / cols), len(titles))
    titles = [
        wrapped(title, int(0.88 * least_width * share / CHARACTER)) for title, share in zip(titles, shares, strict=True)
    ]
    figure = make_subplots(
        rows, cols, subplot_titles=titles, figure=go.Figure(layout={"template": {"layout": _LOOK}}), **options
    )
    figure.update_annotations(font_size=14, yshift=4)
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0.5, "xanchor": "center"}
    return figure.update_layout(
        height=height,
        font={"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        margin={"l": 60, "r": 20, "t": 26 + TITLE_LINE * max(map(n_lines, titles[:cols])), "b": 50},
        legend=legend | {"tracegroupgap": 0},
        hoverlabel={"align": "left", "bgcolor": "white", "font_color": INK, "namelength": -1},
        meta={
            "panels": len(titles),
            "least_width": least_width,
            "least_heights": list(least_heights),
            "narrowest": 0,
            "beside": BESIDE,
        },
    )


def heatmap(
    figure: go.Figure, scale: dict[str, Any], *, col: int = 1, bar: dict[str, Any] | None = None, **cells: Any
) -> None:
    """With its colour bar beside its own panel, whose title says what the colours are."""
    name = f"coloraxis{col if col > 1 else ''}"
    place = {"x": figure.get_subplot(1, col).xaxis.domain[1], "xpad": 6, "ypad": 0, "thickness": 10, "outlinewidth": 0}
    figure.add_heatmap(**cells, coloraxis=name, hoverongaps=False, zhoverformat=HOVER_FORMAT, row=1, col=col)
    figure.update_layout({name: scale | {"colorbar": place | (bar or {})}})


def named_ticks(labels: Sequence[str], **more: Any) -> dict[str, Any]:
    """An axis whose places 0, 1, … have `literal` names. Plotly thins them to fit, and shows more on a zoom."""
    places = [str(place) for place in range(len(labels))]
    plain = [html.unescape(label) for label in labels]
    short = [literal(text if len(text) <= LONGEST_TICK else text[: LONGEST_TICK - 1] + "…") for text in plain]
    return {"type": "category", "categoryarray": places, "labelalias": dict(zip(places, short, strict=True))} | more


def every_tick(labels: Sequence[str], **more: Any) -> dict[str, Any]:
    """As `named_ticks`, with none left out."""
    return named_ticks(labels, **more) | (
        {"dtick": 1, "tickfont_size": LABEL_SIZE} if len(labels) <= MOST_LABELS else {}
    )


def whole_ticks(values: Any) -> dict[str, Any]:
    """For an axis that counts blocks, heads or tokens. Among a few of them, Plotly would put a tick at 22.5."""
    return {"dtick": 1} if len(values) and max(values) - min(values) <= 7 else {}


def name_columns(figure: go.Figure, labels: Sequence[str], **place: int) -> None:
    """Give each column its upright label. Below the width that they need, a page scrolls and a file shrinks them.

    Name the rows first, since their labels take some of that width.
    """
    figure.update_xaxes(**every_tick(labels, tickangle=-90, range=[-0.5, len(labels) - 0.5]), **place)
    if len(labels) <= MOST_LABELS:
        about = figure.layout.meta
        beside = BESIDE + max(label_room(axis.to_plotly_json()) for axis in figure.select_yaxes())
        narrowest = max(about["narrowest"], beside + LABEL_PITCH * len(labels))
        n_columns = len({axis.domain for axis in figure.select_xaxes()})
        least_width = max(about["least_width"], n_columns * narrowest)
        figure.layout.meta = about | {"beside": beside, "narrowest": narrowest, "least_width": least_width}


def label_room(axis: dict[str, Any]) -> float:
    """About how many pixels the longest of an axis's names takes."""
    return 0.85 * CHARACTER * max((len(html.unescape(name)) for name in axis.get("labelalias", {}).values()), default=0)


def token_label(token: str) -> str:
    """A token as `literal` text, which can be seen even if it is all spaces."""
    return literal(token if token.strip(" ") else token.replace(" ", "␣"))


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
    """A series with its 95% band, or an error bar at a point that has no neighbour.

    Series of one name share a legend entry.
    """
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    if band is not None:
        low, high = (np.asarray(edge, dtype=float) for edge in band)
        drawn = np.flatnonzero(np.isfinite(low + high))
        stretches = np.split(drawn, np.flatnonzero(np.diff(drawn) > 1) + 1)  # nothing is shaded across a gap
        outline = {
            "x": np.concatenate([np.r_[x[at], x[at][::-1], np.nan] for at in stretches]),
            "y": np.concatenate([np.r_[low[at], high[at][::-1], np.nan] for at in stretches]),
        }
        shade = {"fill": "toself", "fillcolor": colour, "opacity": 0.15, "line_width": 0, "mode": "lines"}
        figure.add_scatter(**outline, **shade, hoverinfo="skip", showlegend=False, legendgroup=name, row=row, col=col)
        if lone := [at[0] for at in stretches if len(at) == 1]:
            bars = error_bars(y[lone], low[lone], high[lone]) | {"color": colour}
            dots = {"mode": "markers", "marker": {"color": colour, "size": 4}, "hoverinfo": "skip", "showlegend": False}
            figure.add_scatter(x=x[lone], y=y[lone], error_y=bars, legendgroup=name, **dots, row=row, col=col)
    options = {"mode": "lines", "showlegend": all(trace.name != name for trace in figure.data)} | options
    style = {"color": colour, "dash": dash, "width": options.pop("width", 2)}
    figure.add_scatter(x=x, y=y, name=name, legendgroup=name, line=style, row=row, col=col, **options)


def reference(figure: go.Figure, x: Any, y: Any, name: str, **options: Any) -> None:
    """A dotted line to compare the series with, such as chance."""
    line(figure, x, y, name, GREY, dash="dot", width=1, **options)


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    value, low, high = (np.asarray(column, dtype=float) for column in (value, low, high))
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.3, "width": 3}


def interval_row(
    figure: go.Figure, label: str, value: float, low: float, high: float, colour: str, **options: Any
) -> None:
    """A labelled row of the figure's second panel: a point, and its interval across."""
    point = {"mode": "markers", "marker": {"color": colour, "size": 10}, "showlegend": False}
    figure.add_scatter(
        x=[value], y=[label], error_x=error_bars([value], [low], [high]), **point, **options, row=1, col=2
    )


def shading_key(figure: go.Figure, name: str, colour: str, opacity: float) -> None:
    """A legend entry for a shaded area."""
    marker = {"symbol": "square", "size": 14, "color": colour, "opacity": opacity}
    figure.add_scatter(x=[None], y=[None], mode="markers", name=name, marker=marker, hoverinfo="skip", showlegend=True)


def rule(figure: go.Figure, y: float, col: int = 1, row: int = 1, dash: str = "solid") -> None:
    figure.add_hline(y=y, line={"color": GREY, "width": 1, "dash": dash}, opacity=1, row=row, col=col)
