"""Figures along the depth of a model: variance, probes, and several models together."""

from itertools import cycle
from typing import Any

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
    ROW_LABELS,
    SERIES,
    SKY,
    axes,
    every_tick,
    line,
    literal,
    panels,
    reference,
    rule,
    shading_key,
    whole_ticks,
    wrapped,
)

KINDS = {"attn_out": "attention's output", "mlp_out": "the MLP's output", "residual": "residual stream"}
PLACES = {
    "prompt": "before the answer",
    "subject": "at the subject",
    "thought": "after the thought",
    "answer": "after the answer",
    "answer_mean": "averaged over the answer",
}
EFFECT = "Effect size r"
TOO_WEAK = "not significant, or too small"


def variance_figure(sites: pd.DataFrame, locus: list[int], names: tuple[str, str], position: str) -> go.Figure:
    """The paper's figure 2: variance by layer with the locus shaded, and the effect size."""
    sites = _placed(sites)
    residual = sites[sites["kind"].isin(RESIDUAL_KINDS)]
    first, second = map(literal, names)
    figure = panels([f"Variance {PLACES[position]}", "How far the groups differ in it"])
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
    line(figure, residual["x"], residual["r"], "r without controls (the paper's)", GREY, dash="dot", width=1.5, col=2)
    families = _families(sites)
    for (kind, rows), colour in zip(families, cycle((INK, PURPLE, AMBER, SKY))):
        text = [
            f"{s.hook}<br>hf_index {'none' if pd.isna(s.hf_index) else s.hf_index}"
            + f"<br>adjusted p = {s.p_beyond_adjusted:.2g}" * pd.notna(s.p_beyond_adjusted)
            for s in rows.itertuples()
        ]
        name = "r with controls" + f": {kind}" * (len(families) > 1)
        checked_line(figure, rows["x"], rows, "r_beyond", name, colour, failing=TOO_WEAK, col=2, hovertext=text)
    for block in locus:
        figure.add_vrect(
            block - 0.5, block + 0.5, fillcolor=GREEN, opacity=0.13, line_width=0, layer="below", col="all"
        )
    if locus:
        shading_key(figure, "blocks where the groups differ", GREEN, 0.25)
    rule(figure, 0, col=2)
    axes(figure, _depth_title(sites), "Residual stream's variance (log scale)")
    axes(figure, _depth_title(sites), f"{EFFECT} (above 0: {second} is higher)", col=2)
    drawn = sites[["r", "r_beyond_low_adjusted", "r_beyond_high_adjusted"]]
    reach = max(0.58, 1.05 * np.nanmax(drawn.abs().to_numpy()))
    figure.update_yaxes(**LOG, col=1).update_yaxes(range=[-reach, reach], col=2)
    return figure.update_xaxes(**_depth_axis(sites))


def probe_figure(sites: pd.DataFrame, entropy_auroc: float, rivals: pd.DataFrame) -> go.Figure:
    """A panel for each kind of site, with a line for each position; then the best probes beside simpler signals."""
    sites = _placed(sites)
    families, colours = _families(sites), dict(zip(sites["position"].unique(), SERIES, strict=False))
    best = sites.groupby("position", sort=False)["auroc_within"].max()
    signals = {f"probe {PLACES[str(position)]}": (auroc, colours[position]) for position, auroc in best.items()}
    controls = rivals.set_index("rival")["auroc"]
    others = {
        "first-token entropy": entropy_auroc,
        "variance": sites["variance_auroc"].max(),
        **controls[["prompt length", "answer length"]],
        **controls.nlargest(1).rename(lambda name: name.removeprefix("a ")),  # the finding names it too
        "probe of shuffled labels": sites["shuffled_auroc"].max(),
    }
    signals |= {name: (auroc, GREY) for name, auroc in others.items()}

    titles = [f"A probe of the {kind.removeprefix('the ')}" for kind, _ in families] + ["Each signal at its best block"]
    n_rows = -(-len(titles) // 2)
    figure = panels(
        titles,
        rows=n_rows,
        height=80 + 340 * n_rows,
        least_heights=[0] * len(families) + [31 * len(signals)],
        horizontal_spacing=0.2,
    )
    grid: list[dict[str, Any]] = [{"row": 1 + place // 2, "col": 1 + place % 2} for place in range(len(titles))]
    *places, last = grid
    for (_, family), place in zip(families, places, strict=True):
        for position, rows in family.groupby("position", sort=False):
            name, colour = PLACES[str(position)], colours[position]
            checked_line(figure, rows["x"], rows, "auroc_beyond", name, colour, hovertext=rows["hook"], **place)
        reference(figure, _depth_axis(family)["range"], [0.5, 0.5], "chance", legendrank=1002, **place)
        axes(figure, _depth_title(family), "AUROC, with controls", **place)
        figure.update_xaxes(**_depth_axis(family), **place)

    aurocs, shades = zip(*signals.values(), strict=True)
    figure.add_scatter(
        x=aurocs,
        y=[wrapped(name, 18) for name in signals],
        mode="markers+text",
        marker={"color": shades, "size": 9},
        texttemplate=" %{x:.2f}",
        textposition="middle right",
        textfont_size=11,
        hovertemplate="%{y}: %{x}<extra></extra>",
        showlegend=False,
        **last,
    )
    figure.add_vline(0.5, line={"color": GREY, "width": 1, "dash": "dot"}, opacity=1, **last)
    axes(figure, "AUROC, without controls", "", **last)
    figure.update_xaxes(
        range=[np.nanmin([0.5, *aurocs]) - 0.04, 1.13], tickvals=np.arange(11) / 10, tickangle=0, **last
    )
    return figure.update_yaxes(**ROW_LABELS, showgrid=True, gridcolor="#F2F2F2", **last)


def comparison_figure(blocks: pd.DataFrame, summary: pd.DataFrame, second_group: str) -> go.Figure:
    """Each cache's variance effect on one axis of relative depth, and its entropy effect."""
    titles = ["Difference in variance", "Difference in entropy"]
    figure = panels(titles, column_widths=[0.75, 0.25], shared_yaxes=True, horizontal_spacing=0.05)
    names = list(map(literal, summary["name"]))
    for place, ((_, rows), colour) in enumerate(zip(blocks.groupby("name", sort=False), cycle(SERIES))):
        name, own = names[place], summary.iloc[[place]]
        checked_line(figure, rows["depth"], rows, "r_beyond", name, colour, failing=TOO_WEAK, hovertext=rows["hook"])
        band = own["entropy_r_beyond_low"], own["entropy_r_beyond_high"]
        line(figure, [place], own["entropy_r_beyond"], name, colour, band=band, col=2, mode="markers", marker_size=9)
    for col in (1, 2):
        rule(figure, 0, col)
    axes(figure, "Depth, as a share of the model's blocks", f"{EFFECT} (above 0: {literal(second_group)} is higher)")
    figure.update_xaxes(**every_tick(names, tickangle=-30), range=[-0.6, len(names) - 0.4], col=2)
    return figure.update_xaxes(tickformat=".0%", hoverformat=".0%", col=1)


def checked_line(
    figure: go.Figure,
    x: pd.Series,
    rows: pd.DataFrame,
    column: str,
    name: str,
    colour: str,
    *,
    failing: str = "not significant",
    hovertext: Any = None,
    **place: int,
) -> None:
    """What a finding is worded from. The band holds for all points at once, and a point that fails is hollow."""
    band = rows[f"{column}_low_adjusted"], rows[f"{column}_high_adjusted"]
    points: dict[str, Any] = {"mode": "lines+markers", "marker_size": 6, "hovertext": hovertext, **place}
    line(figure, x, rows[column], name, colour, band=band, **points)
    if (fails := ~rows["passes"]).any():
        marker = {"color": "white", "size": 6, "line": {"color": colour, "width": 1}}
        hollow: dict[str, Any] = {"mode": "markers", "marker": marker, "hoverinfo": "skip", "legendrank": 1001, **place}
        line(figure, x[fails], rows[column][fails], failing, colour, **hollow)


def _depth_axis(sites: pd.DataFrame) -> dict[str, Any]:
    return {"range": [sites["x"].min() - 0.7, sites["x"].max() + 0.7], **whole_ticks(sites["x"])}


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
