"""The figure of a trace of features: the strongest ones, by name."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.sites import Component
from metalocus.views.style import GREY, INK, axes, error_bars, every_tick, panels
from metalocus.views.traces import position_label

MOST_FEATURES = 20


def feature_trace_figure(
    cells: pd.DataFrame,
    features: Component,
    positions: Sequence[int | str],
    *,
    roles: Mapping[int | str, str],
    as_shares: bool,
) -> go.Figure:
    """Each feature's share of the gap with its interval, or else its change in the metric, at its strongest token."""
    cells = cells.assign(shown=cells["recovered"] if as_shares else cells["value"] - cells["target"])
    by_size = cells.iloc[np.lexsort((-cells["shown"].abs(), cells["few_pairs"]))].drop_duplicates("unit")
    drawn = by_size.head(MOST_FEATURES).sort_values("shown", ascending=False).reset_index(drop=True)
    places = [position_label(cell.position, cell.token, roles.get(cell.position)) for cell in drawn.itertuples()]
    names = list(map(str, drawn["unit"]))
    if len(positions) > 1:
        names = [f"{name}, {place.strip()}" for name, place in zip(names, places, strict=True)]

    title = f"Patching each {features.noun} of block {drawn['layer'][0]}" + f": {places[0]}" * (len(positions) == 1)
    title += f" (the strongest {len(drawn)} of {len(by_size):,})" * (len(drawn) < len(by_size))
    figure = panels([title], height=200 + 18 * len(drawn), least_heights=[14 * len(drawn)])
    passes = drawn["significant"] & ~drawn["few_pairs"]
    for name, chosen, colour in (("significant", passes, INK), ("not significant", ~passes, GREY)):
        own = drawn[chosen]
        figure.add_scatter(
            x=own["shown"],
            y=own.index.astype(str),
            error_x=error_bars(own["shown"], own["low"], own["high"]) if as_shares else None,
            mode="markers",
            marker={"color": colour, "size": 8, "symbol": "circle" if colour == INK else "circle-open"},
            name=name,
            showlegend=True,
            hovertext=[
                f"{features.noun} {names[row]}<br>" + (f"recovers {shown:.1%}" if as_shares else f"change {shown:.3g}")
                for row, shown in own["shown"].items()
            ],
            hoverinfo="text",
        )
    figure.add_vline(0, line={"color": GREY, "width": 1}, opacity=1)
    axes(figure, "Share of the gap recovered" if as_shares else "Change in the metric", features.noun.capitalize())
    figure.update_xaxes(tickformat=".2~%" if as_shares else ".2g")
    return figure.update_yaxes(**every_tick(names, range=[len(drawn) - 0.5, -0.5]))
