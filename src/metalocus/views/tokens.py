"""Views of the signals along answers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from metalocus.views.depth import EFFECT, checked_line
from metalocus.views.style import (
    AMBER,
    GREEN,
    GREY,
    GROUPS,
    INK,
    POINTS,
    axes,
    hover,
    line,
    literal,
    name_columns,
    named_ticks,
    panels,
    rule,
    token_label,
    whole_ticks,
)

DARKEST = 4.0  # nats. The scale is fixed, so that answers can be compared.
MOST_NAMED = 40  # tokens of an answer that all keep their label
MEASURES = {"entropy": "in entropy", "locality": "in attention to nearby tokens"}


@dataclass(frozen=True)
class ColouredAnswer:
    question: str
    measure: str
    tokens: list[dict[str, object]]
    darkest: float = DARKEST

    @classmethod
    def of(cls, question: str, tokens: pd.DataFrame, measure: str) -> "ColouredAnswer":
        doubt = tokens["entropy"] if measure == "entropy" else -tokens["logprob"]
        spans = pd.DataFrame(
            {
                "text": tokens["token"].str.replace("\n", "↵\n"),
                "shade": (doubt / DARKEST).clip(0, 1).round(3),
                "in_thought": tokens.get("in_thought", False),
                "tip": [
                    f"position {row.position}: entropy {row.entropy:.2f} nats, probability {np.exp(row.logprob):.1%}"
                    for row in tokens.itertuples()
                ],
            }
        )
        return cls(question, measure, spans.to_dict("records"))


def token_figure(tokens: pd.DataFrame) -> go.Figure:
    """One answer's doubt at each token and, if the model has attention, its locality."""
    has_locality = bool(tokens["locality"].notna().any())
    titles = ["Doubt at each token"] + ["Attention within three tokens"] * has_locality
    figure = panels(titles, rows=len(titles), height=480, shared_xaxes=True, vertical_spacing=0.14)
    at, words = tokens["position"], [hover(token=token) for token in tokens["token"]]
    figure.add_bar(x=at, y=tokens["entropy"], name="entropy", marker_color=AMBER, hovertext=words, row=1, col=1)
    line(figure, at, -tokens["logprob"], "surprisal", INK, mode="markers", marker_size=4, hovertext=words)
    axes(figure, "Token of the answer" * (not has_locality), "Doubt (nats)")
    if has_locality:
        line(figure, at, tokens["locality"], "locality", GREEN, row=2, showlegend=False, hovertext=words, **POINTS)
        axes(figure, "Token of the answer", "Share, mean of heads", row=2)
    if "in_thought" in tokens and tokens["in_thought"].any():
        thought = {"x0": -0.5, "x1": tokens["in_thought"].sum() - 0.5, "annotation_text": "thought"}
        figure.add_vrect(**thought, fillcolor=GREY, opacity=0.12, line_width=0, annotation_position="top left")
    labels = list(map(token_label, tokens["token"]))
    if len(labels) > MOST_NAMED:
        return figure.update_xaxes(**named_ticks(labels, tickangle=-90))
    name_columns(figure, labels)
    return figure


def token_sweep_figure(frame: pd.DataFrame, curves: pd.DataFrame) -> go.Figure:
    figure = panels(["How far the groups differ", "Entropy at each token"])
    for (measure, rows), colour in zip(frame.groupby("measure"), (INK, GREEN), strict=False):
        checked_line(figure, rows["tokens"], rows, "r_beyond", MEASURES[str(measure)], colour)
    rule(figure, 0)
    for (side, group), rows in curves.groupby(["side", "group"]):
        band = rows["entropy_low"], rows["entropy_high"]
        name, colour = literal(group), GROUPS[int(str(side))]
        line(figure, rows["position"] + 1, rows["entropy"], name, colour, band=band, col=2, **POINTS)
    second = literal(curves.sort_values("side")["group"].iloc[-1])
    axes(figure, "Tokens of the answer so far", f"{EFFECT} (above 0: {second} is higher)")
    axes(figure, "Token of the answer", "Mean entropy (nats)", col=2)
    figure.update_xaxes(**whole_ticks(curves["position"]), col=2)
    return figure.update_xaxes(type="log", dtick=np.log10(2), tickformat=",.0f", col=1)
