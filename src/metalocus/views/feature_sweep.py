"""The figure of a feature sweep: how the features that were chosen do on the other questions."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.style import GREY, GROUPS, INK, axes, error_bars, literal, named_ticks, panels

ROW = 24  # pixels


def sweep_figure(tested: pd.DataFrame, noun: str, names: tuple[str, str]) -> go.Figure:
    """A row for each tested feature: how often it fires in each group, and its effect with the test's interval."""
    first, rows = literal(names[0]), np.arange(len(tested))
    figure = panels(
        ["Firing on the held-out questions", f"Effect size (below 0: more active on {first})"],
        height=max(280, 190 + ROW * len(tested)),
        least_heights=[ROW * len(tested)],
        shared_yaxes=True,
        horizontal_spacing=0.06,
    )
    axes(figure, "Share of the questions", noun.capitalize())
    axes(figure, "r, with an interval that holds for all rows", "", col=2)
    if tested.empty:
        return figure.add_annotation(text=f"no {noun} was tested", showarrow=False, xref="paper", yref="paper")

    for side, name, colour, symbol in zip(("known", "unknown"), names, GROUPS, ("circle", "diamond"), strict=True):
        figure.add_scatter(
            x=tested[f"held_out_{side}"],
            y=rows.tolist(),
            name=literal(name),
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 9},
            hovertemplate="fires on %{x:.0%}",
            cliponaxis=False,
        )
    for passes, name, colour, symbol in (
        (True, "significant", INK, "square"),
        (False, "not significant", GREY, "square-open"),
    ):
        is_own = (tested["passes"] == passes).to_numpy()
        own = tested[is_own]
        figure.add_scatter(
            x=own["r_beyond"],
            y=rows[is_own].tolist(),
            error_x=error_bars(own["r_beyond"], own["r_beyond_low_adjusted"], own["r_beyond_high_adjusted"]),
            customdata=own["p_beyond_adjusted"],
            name=name,
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 7},
            hovertemplate="r = %{x:.2f}<br>adjusted p = %{customdata:.2g}",
            row=1,
            col=2,
        )
    figure.add_vline(0, line={"color": GREY, "width": 1}, opacity=1, row=1, col=2)
    ticks = named_ticks(list(map(str, tested["feature"])), range=[len(tested) - 0.5, -0.5], dtick=1)
    figure.update_yaxes(**ticks, showgrid=True, gridcolor="#EEEEEE")
    return figure.update_xaxes(range=[-0.03, 1.03], tickformat=".0%", col=1).update_xaxes(range=[-1.05, 1.05], col=2)
