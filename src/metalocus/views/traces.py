"""Figures of a trace: block by token, block by head, and the neurons that matter most."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import GREY, INK, KNOWN, UNKNOWN, axes, literal, panels

MOST_NEURONS = 40  # columns: each block's strongest
TOWARDS_SOURCE = [[0, UNKNOWN], [0.5, "#FFFFFF"], [1, KNOWN]]
_NAMES = {
    "subject_first": "subject, first",
    "subject_middle": "subject, middle",
    "subject": "subject, last",
    "last": "last token",
    "all": "all tokens",
    "differing": "differing tokens",
}


def trace_figure(cells: pd.DataFrame, component: str, noun: str, positions: Sequence[int | str]) -> go.Figure:
    has_gap = cells["recovered"].notna().any()
    cells = cells.assign(shown=cells["recovered"] if has_gap else cells["value"] - cells["target"])
    labels = {
        position: position_label(position, token)
        for position, token in cells.groupby("position", sort=False)["token"].first().items()
    }
    title = f"Patching each {noun}" + (f": {labels[positions[0]]}" if len(positions) == 1 else "")
    if cells["unit"].isna().all():
        cells["column"] = cells["position"].map({position: place for place, position in enumerate(positions)})
        across = "Token of the target"
    else:
        by_size = cells.iloc[np.argsort(-cells["shown"].abs().to_numpy(), kind="stable")]
        cells = by_size.drop_duplicates(["layer", "unit"])
        title += ", at its strongest token" * (len(positions) > 1)
        if component == "head":
            cells, across = cells.assign(column=cells["unit"].astype(int)), "Head"
        else:
            cells = cells.groupby("layer").head(MOST_NEURONS)
            cells, across = cells.assign(column=cells.groupby("layer").cumcount() + 1), "Rank in its block"

    n_blocks = cells["layer"].nunique()
    figure = panels([title], height=int(np.clip(230 + 14 * n_blocks, 340, 720)))
    rows = cells["layer"].rank(method="dense") - 1
    reach = cells["shown"][~cells["by_construction"]].abs().max()
    reach = reach if reach > 0 else 1
    bar = {"text": "Share of the gap recovered" if has_gap else "Change in the metric", "side": "right"}
    figure.add_heatmap(
        x=cells["column"],
        y=rows,
        z=cells["shown"],
        zmin=-reach,
        zmax=reach,
        colorscale=TOWARDS_SOURCE,
        colorbar={"thickness": 12, "title": bar, "tickformat": ".2~%" if has_gap else ".2g"},
        hovertext=[_about(cell, component, labels[cell.position]) for cell in cells.itertuples()],
        hoverinfo="text",
        hoverongaps=False,
        xgap=1,
        ygap=1,
    )
    marks = [
        ("significant after correction", cells["significant"] & ~cells["by_construction"], "circle", INK),
        ("true by construction", cells["by_construction"], "x-thin", GREY),
    ]
    for name, chosen, symbol, colour in marks:
        marker = {"symbol": symbol, "color": colour, "size": 5, "line": {"color": INK, "width": 1}}
        place = {"x": cells["column"][chosen], "y": rows[chosen]}
        figure.add_scatter(**place, mode="markers", name=name, marker=marker, hoverinfo="skip", showlegend=True)

    axes(figure, across, "Block")
    blocks, step = sorted(cells["layer"].unique()), 1 + n_blocks // 17
    figure.update_yaxes(tickvals=list(range(n_blocks))[::step], ticktext=blocks[::step], range=[-0.5, n_blocks - 0.5])
    figure.update_layout(meta={"blocks": list(map(int, blocks))})  # for a page to tell which head was clicked
    figure.update_xaxes(range=[cells["column"].min() - 0.5, cells["column"].max() + 0.5])
    if across == "Token of the target":
        moved = cells["column"][cells["shown"] != 0]
        first = max(0, moved.min() - 12) if len(moved) else 0  # a long shared prompt is all zeros
        ticks = {"tickvals": list(range(len(positions))), "ticktext": [labels[position] for position in positions]}
        figure.update_xaxes(**ticks, tickangle=-45, range=[first - 0.5, len(positions) - 0.5])
    elif component == "head":
        figure.update_xaxes(dtick=1 + cells["column"].max() // 16)
    return figure


def position_label(position: int | str, token: object) -> str:
    if isinstance(position, str):
        return _NAMES[position]
    number = str(position).replace("-", "−")
    return f"{literal(token)} ({number})" if isinstance(token, str) else f"token {number}"


def _about(cell: pd.Series, component: str, place: str) -> str:
    name = f"Block {cell.layer}" if pd.isna(cell.unit) else f"L{cell.layer}{component[0].upper()}{cell.unit}"
    if np.isnan(cell.recovered):
        return f"{name}, {place}<br>change {cell.shown:.3g}"
    interval = "" if np.isnan(cell.low) else f" [{cell.low:.1%}, {cell.high:.1%}]"
    return f"{name}, {place}<br>recovers {cell.recovered:.1%}{interval}<br>adjusted p = {cell.p_adjusted:.2g}"
