"""Figures along the depth of a model: variance, probes, and several models together."""

from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.sites import RESIDUAL_KINDS
from metalocus.views.style import (
    AMBER,
    GREEN,
    GREY,
    GROUPS,
    INK,
    LOG,
    PURPLE,
    SERIES,
    SKY,
    axes,
    error_bars,
    line,
    literal,
    panels,
    rule,
)

KINDS = {"attn_out": "attention's output", "mlp_out": "the MLP's output", "residual": "residual stream"}


def variance_figure(sites: pd.DataFrame, locus: list[int], names: tuple[str, str]) -> go.Figure:
    """The paper's figure 2: variance by layer with the locus shaded, and the effect size."""
    sites = _placed(sites)
    residual = sites[sites["kind"].isin(RESIDUAL_KINDS)]
    first, second = map(literal, names)
    figure = panels(["Variance at the last prompt token", f"Effect size (below 0: {first} is higher)"])
    for side, name, colour in zip(("known", "unknown"), (first, second), GROUPS, strict=True):
        mean, half = residual[f"{side}_mean"], 1.96 * residual[f"{side}_se"]
        line(
            figure,
            residual["x"],
            mean,
            name,
            colour,
            band=((mean - half).clip(lower=mean / 10), mean + half),
            dash="solid" if side == "known" else "dash",  # the two nearly coincide on a log scale
            hovertext=residual["hook"],
        )
    line(figure, residual["x"], residual["r"], "pooled r (the paper's)", GREY, dash="dot", col=2)
    line(figure, residual["x"], residual["r_within"], "r within categories", GREY, dash="dash", col=2)
    for (kind, rows), colour in zip(_families(sites), cycle((INK, PURPLE, AMBER, SKY))):
        text = [
            f"{s.hook}<br>hf_index {'none' if pd.isna(s.hf_index) else s.hf_index}"
            + f"<br>adjusted p = {s.p_beyond_adjusted:.2g}" * pd.notna(s.p_beyond_adjusted)
            for s in rows.itertuples()
        ]
        marker = {"size": 7, "symbol": np.where(rows["passes"], "circle", "circle-open")}
        band = rows["r_beyond_low"], rows["r_beyond_high"]
        line(
            figure,
            rows["x"],
            rows["r_beyond"],
            f"r beyond the rivals: {kind}",
            colour,
            band=band,
            col=2,
            mode="lines+markers",
            marker=marker,
            hovertext=text,
        )
    for block in locus:
        figure.add_vrect(
            block - 0.5, block + 0.5, fillcolor=GREEN, opacity=0.13, line_width=0, layer="below", col="all"
        )
    if locus:
        figure.add_scatter(
            x=[None],
            y=[None],
            mode="markers",
            name="locus",
            marker={"symbol": "square", "size": 14, "color": GREEN, "opacity": 0.25},
        )
    for level in (0, 0.3, -0.3, 0.5, -0.5):
        rule(figure, level, col=2, dash="dash" if level else "solid")
    axes(figure, _depth_title(sites), "Variance across d_model (log scale)")
    axes(figure, _depth_title(sites), "Rank-biserial r (dashes: 0.3 and 0.5)", col=2)
    reach = max(0.58, 1.05 * np.nanmax(sites[["r", "r_within", "r_beyond_low", "r_beyond_high"]].abs().to_numpy()))
    figure.update_yaxes(**LOG, col=1).update_yaxes(range=[-reach, reach], col=2)
    return figure.update_xaxes(range=[sites["x"].min() - 0.7, sites["x"].max() + 0.7])


def probe_figure(sites: pd.DataFrame, entropy_auroc: float, rivals: pd.DataFrame) -> go.Figure:
    """Probes before and after the answer, beside the cheap rivals, variance, entropy and shuffled labels."""
    sites = _placed(sites)
    figure = panels(["Before the answer", "At the answer's last token"], shared_yaxes=True, horizontal_spacing=0.05)
    for col, position in enumerate(("prompt", "answer"), 1):
        here = sites[sites["position"] == position]
        families = _families(here)
        for (kind, rows), colour in zip(families, cycle((INK, PURPLE, AMBER, SKY))):
            band = rows["auroc_within_low"], rows["auroc_within_high"]
            line(
                figure,
                rows["x"],
                rows["auroc_within"],
                f"probe of {kind}",
                colour,
                band=band,
                col=col,
                mode="lines+markers",
                hovertext=rows["hook"],
            )
        rows = families[0][1]
        line(figure, rows["x"], rows["auroc_beyond"], "probe, beyond the rivals", INK, dash="dashdot", col=col)
        line(figure, rows["x"], rows["shuffled_auroc"], "shuffled labels", GREY, dash="dot", col=col)
        if position == "prompt":
            line(figure, rows["x"], rows["variance_auroc"], "variance alone", GREEN, col=col)
        ends = [here["x"].min() - 0.5, here["x"].max() + 0.5]
        line(figure, ends, [entropy_auroc] * 2, "first-token entropy", SERIES[5], dash="dash", col=col)
        for rival, colour in (("prompt length", SKY), ("answer length", PURPLE)):
            auroc = rivals.set_index("rival")["auroc"][rival]
            line(figure, ends, [auroc] * 2, rival, colour, dash="dot", col=col)
        rule(figure, 0.5, col)
        axes(figure, _depth_title(sites), "AUROC, out of fold and within categories" * (col == 1), col)
    return figure.update_xaxes(range=[sites["x"].min() - 0.7, sites["x"].max() + 0.7])


def comparison_figure(blocks: pd.DataFrame, summary: pd.DataFrame) -> go.Figure:
    """Each cache's variance effect on one axis of relative depth, and its entropy effect."""
    figure = panels(
        ["Variance effect beyond the rivals (filled: in the locus)", "Entropy effect"], column_widths=[0.75, 0.25]
    )
    for place, ((name, rows), colour) in enumerate(zip(blocks.groupby("name", sort=False), cycle(SERIES))):
        marker = {"size": 7, "symbol": np.where(rows["passes"], "circle", "circle-open")}
        band = rows["r_beyond_low"], rows["r_beyond_high"]
        line(
            figure,
            rows["depth"],
            rows["r_beyond"],
            literal(name),
            colour,
            band=band,
            mode="lines+markers",
            marker=marker,
            hovertext=rows["hook"],
        )
        own = summary[summary["name"] == name]
        bars = error_bars(own["entropy_r_beyond"], own["entropy_r_beyond_low"], own["entropy_r_beyond_high"])
        line(
            figure,
            [place],
            own["entropy_r_beyond"],
            literal(name),
            colour,
            col=2,
            mode="markers",
            marker_size=9,
            error_y=bars,
        )
    rule(figure, 0)
    axes(figure, "Relative depth, (block + 1) / blocks", "r (below 0: first group higher)")
    axes(figure, "", "r (above 0: first group lower)", col=2)
    figure.update_yaxes(rangemode="tozero", col=2)
    return figure.update_xaxes(showticklabels=False, ticks="", range=[-0.6, len(summary) - 0.4], col=2)


def _placed(sites: pd.DataFrame) -> pd.DataFrame:
    after = sites["hf_index"].astype(float).where(sites["kind"] == "final_norm", -1)
    return sites.assign(x=sites["layer"].astype(float).fillna(after))


def _families(sites: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    family = sites["kind"].mask(sites["kind"].isin(RESIDUAL_KINDS), "residual")
    return [
        (KINDS.get(str(kind), literal(kind)), rows.sort_values("x")) for kind, rows in sites.groupby(family, sort=False)
    ]


def _depth_title(sites: pd.DataFrame) -> str:
    ends = sites[sites["layer"].isna()].drop_duplicates("kind")
    named = "; ".join(f"{end.x:.0f}: {end.kind.replace('_', ' ')}".replace("-", "−") for end in ends.itertuples())
    return f"Block ({named})" if named else "Block"
