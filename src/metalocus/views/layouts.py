"""A figure laid out for a narrow place: a phone, or a paper's column."""

from copy import deepcopy
from typing import Any

import numpy as np

from metalocus.errors import warn
from metalocus.views.style import CHARACTER, LABEL_PITCH, LABEL_SIZE, TITLE_LINE, label_room, n_lines, wrapped

Json = dict[str, Any]
TITLE_WIDTH, AXIS_TITLE_WIDTH = 34, 42  # characters
TICKS, AXIS_TITLE_LINE, LEGEND_ROW = 26, 17, 20  # pixels
PANEL_HEIGHT, ALL_PANELS = 160, 420  # pixels in a file; so that four panels and their legend fit a page
PIXELS_AN_INCH = 117  # at which the figures' 13-pixel text is 8 points
SMALLEST_POINTS = 4.5


def for_paper(figure: Json, width: int) -> Json:
    """The layout for a file of that many pixels. A page scrolls to show every label, where a file shrinks them."""
    about = figure["layout"]["meta"]
    if width >= about["least_width"]:
        return figure["layout"]
    tallest = max(width, about.get("shortest", 0))
    layout = stacked(figure, min(PANEL_HEIGHT, ALL_PANELS // about["panels"]), tallest)
    plotted = {"x": width - about["beside"], "y": layout["height"] - layout["margin"]["t"] - layout["margin"]["b"]}
    sizes = [LABEL_SIZE]
    for name, axis in layout.items():
        if name[1:5] == "axis" and axis.get("labelalias") and axis.get("dtick") == 1:
            low, high = axis["domain"]
            pitch = plotted[name[0]] * (high - low) / len(axis["labelalias"])
            sizes.append(LABEL_SIZE * min(1, pitch / LABEL_PITCH))
            axis["tickfont"] = {"size": sizes[-1]}
    if (points := 72 * min(sizes) / PIXELS_AN_INCH) < SMALLEST_POINTS:
        warn(f"To fit every label, this figure sets them in {points:.1f}-point type. Pass a larger width= to save.")
    return layout


def stacked(figure: Json, panel_height: int, tallest: float = np.inf) -> Json:
    """One panel above the other, for 340 pixels or more. Room for every title, tick and legend row is counted out."""
    layout = deepcopy(figure["layout"])
    about = layout["meta"]
    heights = np.resize(np.clip(about["least_heights"], panel_height, tallest), about["panels"]).tolist()
    suffixes = ["" if number == 1 else str(number) for number in range(1, about["panels"] + 1)]
    tops, bottom = [], 0.0
    for suffix, title, height in zip(suffixes, layout["annotations"], heights, strict=False):
        x, y = layout[f"xaxis{suffix}"], layout[f"yaxis{suffix}"]
        title["text"] = wrapped(title["text"], TITLE_WIDTH)
        _label(x, layout.get(_matched(x), x), AXIS_TITLE_WIDTH)
        _label(y, layout.get(_matched(y), y), int(height / CHARACTER))
        tops.append(bottom + 14 + TITLE_LINE * n_lines(title["text"]))
        bottom = tops[-1] + height + _room_below(x)

    plotted = tops[-1] + heights[-1] - tops[0]
    for suffix, title, top, height in zip(suffixes, layout["annotations"], tops, heights, strict=False):
        high = 1 - (top - tops[0]) / plotted
        low = max(0, high - height / plotted)
        layout[f"xaxis{suffix}"]["domain"], layout[f"yaxis{suffix}"]["domain"] = [0, 1], [low, high]
        title.update(x=0.5, y=high)
        if bar := layout.get(f"coloraxis{suffix}", {}).get("colorbar"):
            bar.update(x=1, y=(low + high) / 2, len=high - low)

    below = bottom - tops[-1] - heights[-1]
    named = [trace for trace in figure["data"] if trace.get("name") and trace.get("showlegend", True)]
    legend = {"orientation": "v", "xref": "paper", "x": 0, "xanchor": "left", "yref": "paper", "yanchor": "top"}
    layout["legend"] |= legend | {"y": -below / plotted, "font": {"size": 12}}
    layout["margin"] = {"l": 50, "r": 14, "t": tops[0], "b": below + LEGEND_ROW * len(named) + 14}
    layout["height"] = plotted + layout["margin"]["t"] + layout["margin"]["b"]
    return layout


def _matched(axis: Json) -> str:
    """The name of the axis that this one shares its range with."""
    other = axis.get("matches", "")
    return f"{other[:1]}axis{other[1:]}"


def _label(axis: Json, shared_with: Json, width: int) -> None:
    """Side by side, panels may share one axis's ticks and title. Stacked, each needs its own."""
    text = axis.get("title", {}).get("text") or shared_with.get("title", {}).get("text", "")
    axis["title"] = axis.get("title", {}) | {"text": wrapped(text, width)}
    if "matches" in axis:
        axis["showticklabels"] = True


def _room_below(axis: Json) -> float:
    slanted = abs(np.sin(np.radians(axis.get("tickangle", 0)))) * label_room(axis)
    more_lines = max((n_lines(label) - 1 for label in axis.get("labelalias", {}).values()), default=0)
    return TICKS + slanted + LABEL_PITCH * more_lines + AXIS_TITLE_LINE * n_lines(axis["title"]["text"]) + 8
