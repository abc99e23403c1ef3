"""Figures of a trace: block by token, block by head, and the neurons that matter most."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.sites import Component
from metalocus.views.style import (
    GREY,
    INK,
    KNOWN,
    UNKNOWN,
    axes,
    every_tick,
    heatmap,
    name_columns,
    named_ticks,
    panels,
    token_label,
    whole_ticks,
    wrapped,
)

MOST_COLUMNS = 40  # where a block has many units, its strongest
BY_TOKEN = "Token that is patched"
MOST_LEVEL = 3  # positions whose labels fit side by side without turning
CONTEXT = 6  # tokens shown before the first that has an effect
TOWARDS_SOURCE = [[0, UNKNOWN], [0.5, "#FFFFFF"], [1, KNOWN]]
_NAMES = {
    "subject_first": "subject's first token",
    "subject_middle": "subject's middle",
    "subject": "subject's last token",
    "last": "last token",
    "all": "all tokens",
    "differing": "differing tokens",
}


def trace_figure(
    cells: pd.DataFrame,
    component: Component,
    positions: Sequence[int | str],
    n_pairs: int,
    *,
    roles: Mapping[int | str, str],
    as_shares: bool,
    heads_each: int = 1,
) -> go.Figure:
    """Each cell's share of the gap, or else its change in the metric.

    Args:
        roles: What stands at a numbered position, where that says more than its token: see `position_label`.
        heads_each: How many heads share one unit. A click on the unit opens the first of them.
    """
    cells = cells.assign(shown=cells["recovered"] if as_shares else cells["value"] - cells["target"])
    positions = _from_the_first_effect(cells, positions)
    cells = cells[cells["position"].isin(positions)].copy()
    tokens = cells.groupby("position", sort=False)["token"].first()
    labels = {position: position_label(position, tokens.loc[position], roles.get(position)) for position in positions}
    title = f"Patching each {component.noun}" + (f": {labels[positions[0]]}" if len(positions) == 1 else "")
    if cells["unit"].isna().all():
        cells["column"] = cells["position"].map({position: place for place, position in enumerate(positions)})
        across = BY_TOKEN
    else:
        cells, across = _units_as_columns(cells, component, heads_each)
        title += ", at its strongest token" * (len(positions) > 1)

    n_blocks = cells["layer"].nunique()
    figure = panels([title], height=int(np.clip(250 + 10 * n_blocks, 380, 720)), least_heights=[9 * n_blocks])
    cells["row"] = cells["layer"].rank(method="dense").astype(int) - 1
    set_aside = cells["by_construction"] | cells["few_pairs"]
    reach = cells["shown"][~set_aside].abs().max()
    reach = reach if reach > 0 else 1
    places = labels | {
        position: f"{labels[position]}: “{token_label(token)}”"
        for position in positions
        if position in roles and isinstance(token := tokens.loc[position], str)
    }
    cells["about"] = [
        _about(cell, component, places[cell.position], n_pairs, as_shares=as_shares) for cell in cells.itertuples()
    ]
    cells["head"] = cells["layer"].astype(str) + "." + (cells["unit"] * heads_each).astype(str)
    drawn = cells.assign(shown=cells["shown"].mask(cells["few_pairs"]))
    z, about, heads = (drawn.pivot(index="row", columns="column", values=name) for name in ("shown", "about", "head"))
    bar = {
        "text": "Share of the gap recovered" if as_shares else "Change in the metric",
        "side": "right",
        "font_size": 13,
    }
    heatmap(
        figure,
        {"colorscale": TOWARDS_SOURCE, "cmin": -reach, "cmax": reach},
        bar={"title": bar, "tickformat": ".2~%" if as_shares else ".2g"},
        x=z.columns.tolist(),
        y=z.index.tolist(),
        z=z.to_numpy(dtype=float),
        hovertext=about.fillna("").to_numpy().tolist(),
        customdata=heads.fillna("").to_numpy().tolist() if component.attends else None,
        hoverinfo="text",
    )
    figure.update_traces(hoverongaps=bool(cells["few_pairs"].any()))
    _mark(figure, cells, significant=cells["significant"] & ~set_aside)

    axes(figure, across, "Block")
    figure.update_yaxes(**named_ticks(list(map(str, sorted(cells["layer"].unique()))), range=[-0.5, n_blocks - 0.5]))
    figure.update_xaxes(range=[cells["column"].min() - 0.5, cells["column"].max() + 0.5])
    if across != BY_TOKEN:
        return figure.update_xaxes(**whole_ticks(cells["column"]))
    if len(positions) <= MOST_LEVEL:
        ticks = every_tick(list(labels.values()), tickangle=0)
        ticks["labelalias"] = {place: wrapped(label, 10) for place, label in ticks["labelalias"].items()}
        return figure.update_xaxes(**ticks)
    name_columns(figure, list(labels.values()))
    return figure


def position_label(position: int | str, token: object, role: str | None = None) -> str:
    """What a position is. A numbered one has its token, unless its `role` is such as "template" or "last token"."""
    if isinstance(position, str):
        return _NAMES[position]
    if role == _NAMES["last"]:
        return role
    number = str(position).replace("-", "−")
    what = role or (token_label(token) if isinstance(token, str) else None)
    return f"{what} ({number})" if what else f"token {number}"


def _from_the_first_effect(cells: pd.DataFrame, positions: Sequence[int | str]) -> Sequence[int | str]:
    """Less those long before it, since a shared opening is all zeros and may be hundreds of tokens."""
    moved = set(cells["position"][cells["shown"] != 0])
    first = next((place for place, position in enumerate(positions) if position in moved), 0)
    return positions[max(0, first - CONTEXT) :]


def _units_as_columns(cells: pd.DataFrame, component: Component, heads_each: int) -> tuple[pd.DataFrame, str]:
    """Each unit's strongest cell with its `column`, and the title of that axis."""
    by_size = cells.iloc[np.lexsort((-cells["shown"].abs(), cells["few_pairs"]))]
    cells = by_size.drop_duplicates(["layer", "unit"])
    if component.has_many_units:
        cells = cells.groupby("layer").head(MOST_COLUMNS)
        return cells.assign(column=cells.groupby("layer").cumcount() + 1), "Rank in its block"
    across = "Key-value head" if component.counted_by == "n_kv_heads" else "Head"
    across += f", each shared by {heads_each} heads" * (heads_each > 1)
    return cells.assign(column=cells["unit"].astype(int)), across


def _mark(figure: go.Figure, cells: pd.DataFrame, significant: pd.Series) -> None:
    marks = [
        ("significant", significant, "circle", INK),
        ("true by construction", cells["by_construction"], "x-thin", GREY),
    ]
    if cells["few_pairs"].any():
        marks.append(("few pairs have this token", cells["few_pairs"], "diamond-open", INK))
    for name, chosen, symbol, colour in marks:
        marker = {"symbol": symbol, "color": colour, "size": 5, "line": {"color": INK, "width": 1}}
        place = {"x": cells["column"][chosen].tolist(), "y": cells["row"][chosen].tolist()}
        figure.add_scatter(**place, mode="markers", name=name, marker=marker, hoverinfo="skip", showlegend=True)


def _about(cell: Any, component: Component, place: str, n_pairs: int, *, as_shares: bool) -> str:
    unit = f"L{cell.layer}{component.letter}{cell.unit}{component.suffix}"
    name = f"Block {cell.layer}" if pd.isna(cell.unit) else unit
    count = f"<br>on {'only ' * cell.few_pairs}{cell.pairs} of {n_pairs} pairs" if cell.pairs < n_pairs else ""
    if not as_shares or np.isnan(cell.recovered):
        return f"{name}, {place}<br>change {cell.value - cell.target:.3g}{count}"
    interval = "" if np.isnan(cell.low) else f" [{cell.low:.1%}, {cell.high:.1%}]"
    p = "" if np.isnan(cell.p_adjusted) else f"<br>adjusted p = {cell.p_adjusted:.2g}"
    return f"{name}, {place}<br>recovers {cell.recovered:.1%}{interval}{p}{count}"
