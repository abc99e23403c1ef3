"""Attention of a few heads on one or two questions: a Plotly heatmap, and circuitsvis's head view."""

import gzip
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from metalocus.views.style import SEQUENTIAL, axes, heatmap, literal, named_ticks, panels


@dataclass(frozen=True)
class Folded:
    """One question's patterns, with the shared prefix after its first token as a single position."""

    question: str
    tokens: list[str]
    heads: list[str]
    patterns: Float[np.ndarray, "head pos pos"]

    @classmethod
    def of(cls, question: str, tokens: list[str], heads: list[str], patterns: np.ndarray, shared: int) -> "Folded":
        tokens = [token.replace("\n", "↵") for token in tokens]
        if shared > 2:
            starts = np.r_[0, 1, shared : len(tokens)]
            sizes = np.diff(starts, append=len(tokens))
            patterns = np.add.reduceat(np.add.reduceat(patterns, starts, axis=2), starts, axis=1) / sizes[:, None]
            tokens = [tokens[0], f"[prompt×{shared - 1}]", *tokens[shared:]]
        return cls(question, tokens, heads, patterns)

    def first(self, n: int) -> "Folded":
        return replace(self, heads=self.heads[:n], patterns=self.patterns[:n])


@dataclass(frozen=True)
class HeadPicker:
    """Many heads' patterns on one question or two, of which a page shows the one that was last chosen."""

    sides: Sequence[Folded]
    first: str

    @classmethod
    def of(cls, sides: Sequence[Folded]) -> "HeadPicker":
        return cls(sides, sides[0].heads[0])

    @property
    def labels(self) -> dict[str, str]:
        places = sorted(tuple(map(int, head.split("."))) for head in self.sides[0].heads)
        return {f"{layer}.{head}": f"block {layer}, head {head}" for layer, head in places}

    def props(self) -> dict[str, object]:
        """Each weight is a byte, on a square-root scale so that small ones keep their detail."""

        def packed(patterns: np.ndarray) -> str:
            return b64encode(
                gzip.compress(np.round(255 * np.sqrt(patterns)).astype(np.uint8).tobytes(), mtime=0)
            ).decode()

        sides = [{"tokens": side.tokens, "packed": packed(side.patterns)} for side in self.sides]
        return {"heads": self.sides[0].heads, "sides": sides}


def last_token_figure(sides: Sequence[Folded]) -> go.Figure:
    titles = [literal(side.question if len(side.question) <= 70 else side.question[:69] + "…") for side in sides]
    rows_height = 24 * len(sides[0].heads)
    figure = panels(
        titles, height=240 + rows_height, least_heights=[rows_height], shared_yaxes=True, horizontal_spacing=0.09
    )
    most = max(float(side.patterns[:, -1].max()) for side in sides)
    for col, side in enumerate(sides, 1):
        labels, weights = list(map(literal, side.tokens)), side.patterns[:, -1]
        heatmap(
            figure,
            {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": most},
            col=col,
            bar={"nticks": 3},
            z=weights,
            x=list(range(len(labels))),
            y=[f"head {name}" for name in side.heads],
            customdata=[[name] * len(labels) for name in side.heads],
            hovertext=[
                [f"{label}<br>{weight:.3f}" for label, weight in zip(labels, row, strict=True)] for row in weights
            ],
            hoverinfo="text+y",
            xgap=1,
            ygap=1,
        )
        figure.update_xaxes(**named_ticks(labels, tickangle=-60), col=col)
        axes(figure, "Attention from the last token", "", col)
    return figure.update_yaxes(autorange="reversed")
