"""Attention of a few heads on one or two questions: a Plotly heatmap, and circuitsvis's head view."""

import gzip
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from metalocus.views.style import SEQUENTIAL, literal, panels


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

    def props(self) -> dict[str, object]:
        """For circuitsvis's AttentionHeads, which, unlike its other components, writes tokens as text."""
        return {
            "attention": self.patterns.astype(float).round(3).tolist(),
            "tokens": self.tokens,
            "attentionHeadNames": self.heads,
        }


@dataclass(frozen=True)
class HeadPicker:
    """Many heads' patterns on two questions, of which a page shows the one that was last clicked."""

    sides: Sequence[Folded]
    first: str

    def props(self) -> dict[str, object]:
        """Each weight is a byte, on a square-root scale so that small ones keep their detail."""

        def packed(patterns: np.ndarray) -> str:
            return b64encode(
                gzip.compress(np.round(255 * np.sqrt(patterns)).astype(np.uint8).tobytes(), mtime=0)
            ).decode()

        sides = [{"tokens": side.tokens, "packed": packed(side.patterns)} for side in self.sides]
        return {"heads": self.sides[0].heads, "first": self.first, "sides": sides}


def last_token_figure(sides: Sequence[Folded]) -> go.Figure:
    titles = [literal(side.question if len(side.question) <= 70 else side.question[:69] + "…") for side in sides]
    figure = panels(titles, height=230 + 26 * len(sides[0].heads), shared_yaxes=True, horizontal_spacing=0.03)
    for col, side in enumerate(sides, 1):
        labels = list(map(literal, side.tokens))
        figure.add_heatmap(
            z=side.patterns[:, -1],
            y=[f"head {name}" for name in side.heads],
            hovertext=[
                [f"{label}<br>{weight:.3f}" for label, weight in zip(labels, row, strict=True)]
                for row in side.patterns[:, -1]
            ],
            hoverinfo="text+y",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            row=1,
            col=col,
        )
        ticks = {"tickvals": list(range(len(labels))), "ticktext": labels, "tickangle": -60}
        figure.update_xaxes(**ticks, title_text="Token that the last token attends to", col=col)
    figure.update_yaxes(autorange="reversed")
    bar = {"title": {"text": "Attention", "side": "right"}, "thickness": 12}
    return figure.update_layout(coloraxis={"colorscale": SEQUENTIAL, "cmin": 0, "colorbar": bar})
