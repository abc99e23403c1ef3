"""Figures of a trace: block by token, block by head, and the neurons that matter most."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import GREY, INK, KNOWN, UNKNOWN, axes, heatmap, literal, named_ticks, panels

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
    figure = panels([title], height=int(np.clip(230 + 14 * n_blocks, 340, 720)), least_heights=[9 * n_blocks])
    rows = cells["layer"].rank(method="dense").astype(int) - 1
    reach = cells["shown"][~cells["by_construction"]].abs().max()
    reach = reach if reach > 0 else 1
    cells["about"] = [_about(cell, component, labels[cell.position]) for cell in cells.itertuples()]
    cells["head"] = cells["layer"].astype(str) + "." + cells["unit"].astype(str)
    z, about, heads = (
        cells.assign(row=rows).pivot(index="row", columns="column", values=name) for name in ("shown", "about", "head")
    )
    bar = {
        "text": "Share of the gap recovered" if has_gap else "Change in the metric",
        "side": "right",
        "font_size": 13,
    }
    heatmap(
        figure,
        {"colorscale": TOWARDS_SOURCE, "cmin": -reach, "cmax": reach},
        bar={"title": bar, "tickformat": ".2~%" if has_gap else ".2g"},
        x=z.columns.tolist(),
        y=z.index.tolist(),
        z=z.to_numpy(dtype=float),
        hovertext=about.fillna("").to_numpy().tolist(),
        customdata=heads.fillna("").to_numpy().tolist() if component == "head" else None,
        hoverinfo="text",
        xgap=1,
        ygap=1,
    )
    marks = [
        ("significant after correction", cells["significant"] & ~cells["by_construction"], "circle", INK),
        ("true by construction", cells["by_construction"], "x-thin", GREY),
    ]
    for name, chosen, symbol, colour in marks:
        marker = {"symbol": symbol, "color": colour, "size": 5, "line": {"color": INK, "width": 1}}
        place = {"x": cells["column"][chosen].tolist(), "y": rows[chosen].tolist()}
        figure.add_scatter(**place, mode="markers", name=name, marker=marker, hoverinfo="skip", showlegend=True)

    axes(figure, across, "Block")
    figure.update_yaxes(**named_ticks(list(map(str, sorted(cells["layer"].unique()))), range=[-0.5, n_blocks - 0.5]))
    figure.update_xaxes(range=[cells["column"].min() - 0.5, cells["column"].max() + 0.5])
    if across == "Token of the target":
        moved = cells["column"][cells["shown"] != 0]
        first = max(0, moved.min() - 12) if len(moved) else 0  # a long shared prompt is all zeros
        ticks = named_ticks([labels[position] for position in positions], tickangle=-60)
        figure.update_xaxes(**ticks, range=[first - 0.5, len(positions) - 0.5])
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
    p = "" if np.isnan(cell.p_adjusted) else f"<br>adjusted p = {cell.p_adjusted:.2g}"
    return f"{name}, {place}<br>recovers {cell.recovered:.1%}{interval}{p}"
