"""Attention of a few heads on one or two questions: the last token's, and each head's whole pattern."""

import gzip
import html
import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from metalocus.sites import Site
from metalocus.views.style import (
    LABEL_PITCH,
    MOST_LABELS,
    SEQUENTIAL,
    axes,
    every_tick,
    heatmap,
    label_room,
    literal,
    name_columns,
    panels,
    token_label,
)

FOLD = "[prompt×"
MOST_IN_TEXT = 32  # heads that circuitsvis's view shows together


@dataclass(frozen=True)
class Folded:
    """One question's patterns, with the shared prefix after its first token as a single position."""

    question: str
    tokens: list[str]
    heads: list[str]
    """Each as `block.head`, as a run's folder stores it. A reader sees its `shown_name`."""
    patterns: Float[np.ndarray, "head pos pos"]

    @classmethod
    def of(cls, question: str, tokens: list[str], heads: list[str], patterns: np.ndarray, shared: int) -> "Folded":
        tokens = [token.replace("\n", "↵") for token in tokens]
        if shared > 2:
            starts = np.r_[0, 1, shared : len(tokens)]
            sizes = np.diff(starts, append=len(tokens))
            patterns = np.add.reduceat(np.add.reduceat(patterns, starts, axis=2), starts, axis=1) / sizes[:, None]
            tokens = [tokens[0], f"{FOLD}{shared - 1}]", *tokens[shared:]]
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
        in_order = sorted(self.sides[0].heads, key=_place)
        return {head: shown_name(head) for head in in_order}

    @property
    def is_folded(self) -> bool:
        return any(token.startswith(FOLD) for side in self.sides for token in side.tokens[1:2])

    @property
    def has_text_view(self) -> bool:
        """Whether the heads are few enough for circuitsvis's view, which colours the text itself."""
        return len(self.sides[0].heads) <= MOST_IN_TEXT

    def props(self) -> dict[str, object]:
        heads = self.sides[0].heads
        return {"heads": heads, "names": list(map(shown_name, heads)), "sides": list(map(_side_props, self.sides))}


def shown_name(head: str) -> str:
    """`22.3` as `L22H3`."""
    return str(Site("head", *_place(head)))


def pattern_figure(sides: Sequence[Folded], head: str) -> go.Figure:
    """One head's whole pattern on each question. Each row's token attends to the columns."""
    n_rows = max(len(side.tokens) for side in sides)
    rows_height = max(200, (LABEL_PITCH + 2) * n_rows) if n_rows <= MOST_LABELS else 700
    titles = [f"{shown_name(head)} · {_title(side)}" for side in sides]
    figure = panels(titles, least_heights=[rows_height], horizontal_spacing=0.25)
    for col, side in enumerate(sides, 1):
        labels = list(map(token_label, side.tokens))
        places = list(range(len(labels)))
        heatmap(
            figure,
            {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": 1},
            col=col,
            bar={"title": {"text": "Attention", "side": "right", "font_size": 13}, "dtick": 0.5},
            x=places,
            y=places,
            z=side.patterns[side.heads.index(head)],
            hovertemplate="from %{y}<br>to %{x}<br>%{z:.2f}<extra></extra>",
        )
        figure.update_yaxes(**every_tick(labels, range=[len(labels) - 0.5, -0.5]), col=col)
        name_columns(figure, labels, col=col)
        axes(figure, "To (key)", "From (query)", col)
    return _with_height(figure, rows_height)


def last_token_figure(sides: Sequence[Folded]) -> go.Figure:
    """Heads by tokens: where each head looks from the prompt's last token."""
    rows_height = max(60, 22 * len(sides[0].heads))
    figure = panels(list(map(_title, sides)), least_heights=[rows_height], shared_yaxes=True, horizontal_spacing=0.09)
    most = max(float(side.patterns[:, -1].max()) for side in sides)
    for col, side in enumerate(sides, 1):
        labels, names = list(map(token_label, side.tokens)), list(map(shown_name, side.heads))
        heatmap(
            figure,
            {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": most},
            col=col,
            bar={"nticks": 3},
            z=side.patterns[:, -1],
            x=list(range(len(labels))),
            y=list(range(len(names))),
            customdata=[[head] * len(labels) for head in side.heads],
            hovertemplate="%{y}<br>to %{x}<br>%{z:.3f}<extra></extra>",
        )
        figure.update_yaxes(**every_tick(names, range=[len(names) - 0.5, -0.5]), col=col)
        name_columns(figure, labels, col=col)
        axes(figure, "Attention from the last token", "", col)
    return _with_height(figure, rows_height)


def _place(head: str) -> tuple[int, int]:
    layer, number = head.split(".")
    return int(layer), int(number)


def _title(side: Folded) -> str:
    return literal(side.question if len(side.question) <= 70 else side.question[:69] + "…")


def _with_height(figure: go.Figure, rows_height: int) -> go.Figure:
    below = 50 + max(label_room(axis.to_plotly_json()) for axis in figure.select_xaxes())
    return figure.update_layout(height=figure.layout.margin.t + rows_height + below, margin_b=below)


def _side_props(side: Folded) -> dict[str, object]:
    """A figure for the page to fill with any head's weights.

    Each weight is a byte, on a square-root scale so that small ones keep their detail.
    """
    weights = np.round(255 * np.sqrt(side.patterns)).astype(np.uint8)
    return {
        "figure": json.loads(pattern_figure([side], side.heads[0]).update_traces(z=None).to_json()),
        "tokens": list(map(html.escape, side.tokens)),  # circuitsvis reads them as HTML
        "packed": b64encode(gzip.compress(weights.tobytes(), mtime=0)).decode(),
    }
