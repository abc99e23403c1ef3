"""Edges as a graph by block: a row for each block, a column for each head, and one more for the MLPs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from scipy.spatial.distance import cdist

from metalocus.sites import heads_that_share
from metalocus.views.attention import Folded, HeadPicker
from metalocus.views.style import AMBER, GREEN, GREY, INK, PURPLE, SKY, axes, literal, panels

KINDS = {
    "q": ("to a query", GREEN),
    "k": ("to a key", PURPLE),
    "v": ("to a value", SKY),
    "mlp_in": ("to an MLP", AMBER),
    "logits": ("to the logits", INK),
}
STROKES = ((0.8, 0.4), (1.4, 0.6), (2.6, 0.75), (4.5, 0.9))  # width and opacity; each is for edges 3 times as large
ROW_HEIGHT, CLOSE_ROW_HEIGHT, NODE_SIZE = 42, 32, 18  # pixels
BESIDE_THE_GRAPH = 70  # pixels
BENDS = np.array([0, 0.4, -0.4, 0.8, -0.8, 1.3, -1.3, 1.8, -1.8, 2.4, -2.4])  # to the right, in columns or rows
CLEARANCE = 0.35  # from a node's centre, likewise
LISTED = 5  # edges in a node's hover text
_FEATURE = re.compile(r"L\d+ (feature|direction) ")
_HEAD = re.compile(r"L(\d+)H(\d+)(?:\.([qkv]))?")


@dataclass(frozen=True)
class _Node:
    name: str
    label: str
    x: float
    y: float
    symbol: str = "circle"
    head: str = ""
    """What a click opens, as `block.head`."""


@dataclass(frozen=True)
class EdgeDrawing:
    """Draws the edges of a model with `n_heads` in a block, of which `group_size` share their keys and values."""

    n_heads: int
    group_size: int
    patterns: Sequence[Folded]

    def figure(self, edges: pd.DataFrame, column: str, title: str) -> go.Figure:
        """`edges` has each one's `sender`, `receiver` and their blocks. The `column` is `change`, or else a share."""
        blocks = sorted(set(pd.concat([edges["sender_layer"], edges["receiver_layer"]]).dropna().tolist()))
        rows = {block: row for row, block in enumerate(blocks)}
        rows_height = (len(rows) + 3) * (ROW_HEIGHT if len(rows) <= 18 else CLOSE_ROW_HEIGHT)
        nodes, sizes = self._nodes(edges, rows), edges[column].fillna(0).to_numpy(dtype=float)
        title = _with_scale(title, sizes, column)
        figure = panels([title], height=170 + max(rows_height, 200), least_heights=[rows_height])
        about, narrowest = figure.layout.meta, BESIDE_THE_GRAPH + NODE_SIZE * (self.n_heads + 3)  # or else it scrolls
        limits = {"narrowest": narrowest, "least_width": max(about["least_width"], narrowest)}
        figure.layout.meta = about | limits | {"shortest": (len(rows) + 3) * (NODE_SIZE + 2)}  # or else nodes overlap
        ends = [(nodes[edge.sender], nodes[edge.receiver]) for edge in edges.itertuples()]
        _draw_edges(figure, ends, [re.split(r"[. ]", name)[-1] for name in edges["receiver"]], sizes)
        self._draw_nodes(figure, ends, _described(edges, column))

        axes(figure, "Head", "Block")
        heads = list(range(0, self.n_heads, -(-self.n_heads // 16)))
        across = {"tickvals": [*heads, self.n_heads + 0.5], "ticktext": [*map(str, heads), "MLP"], "tickangle": 0}
        figure.update_xaxes(**across, range=[-0.9, self.n_heads + 2])
        up = {"tickvals": list(rows.values()), "ticktext": list(map(str, rows)), "showgrid": True}
        return figure.update_yaxes(**up, gridcolor="#EEEEEE", range=[-2.1, len(rows) + 1.1]).update_layout(margin_b=100)

    def picker(self, edges: pd.DataFrame) -> HeadPicker | None:
        """It opens at the first head that sends on one of these edges, or else at the first that receives."""
        if not self.patterns:
            return None
        kept, nodes = self.patterns[0].heads, self._nodes(edges, defaultdict(int))
        return HeadPicker(self.patterns, next((node.head for node in nodes.values() if node.head in kept), kept[0]))

    def _nodes(self, edges: pd.DataFrame, rows: dict[int, int]) -> dict[str, _Node]:
        """The node of each sender and receiver. A block's features are spread across its row."""
        blocks = {
            name: block for end in ("sender", "receiver") for name, block in edges[[end, f"{end}_layer"]].to_numpy()
        }
        nodes = {name: self._node(name, block, rows) for name, block in blocks.items()}
        features = pd.Series({name: block for name, block in blocks.items() if _FEATURE.match(name)})
        for _, own in features.groupby(features):
            for place, name in enumerate(own.index, 1):
                nodes[name] = replace(nodes[name], x=place * self.n_heads / (len(own) + 1) - 0.5)
        return nodes

    def _node(self, name: str, block: Any, rows: dict[int, int]) -> _Node:
        if pd.isna(block):
            end = "logits" if name == "logits" else "embedding"
            return _Node(end, end, (self.n_heads - 1) / 2, len(rows) if end == "logits" else -1, "diamond")
        if " mlp_" in name:
            return _Node(f"The MLP of block {block}", "M", self.n_heads + 0.5, rows[block] + 0.25, "square")
        if not (match := _HEAD.match(name)):
            return _Node(name, name.partition("@")[0], 0, rows[block] + 0.1, "diamond")
        unit = int(match[2])
        if match[3] in ("k", "v") and self.group_size > 1:
            first, last = unit * self.group_size, (unit + 1) * self.group_size - 1
            about = f"Keys and values of {heads_that_share(block, unit, self.group_size)}"
            return _Node(about, "", (first + last) / 2, rows[block] - 0.5, "triangle-up", f"{block}.{first}")
        return _Node(f"L{block}H{unit}", str(unit), unit, rows[block], head=f"{block}.{unit}")

    def _draw_nodes(self, figure: go.Figure, ends: Sequence[tuple[_Node, _Node]], described: Sequence[str]) -> None:
        """A node's hover text lists its edges, the largest first."""
        lines: dict[_Node, list[str]] = defaultdict(list)
        for both, words in zip(ends, described, strict=True):
            for node in both:
                lines[node].append(words)
        for symbol, size in (("triangle-up", 10), ("square", NODE_SIZE - 2), ("diamond", 13), ("circle", NODE_SIZE)):
            if not (nodes := [node for node in lines if node.symbol == symbol]):
                continue
            if symbol == "triangle-up":
                _draw_groups(figure, nodes, self.group_size)
            more = {node: [f"and {len(lines[node]) - LISTED} more"] * (len(lines[node]) > LISTED) for node in nodes}
            figure.add_scatter(
                x=[node.x for node in nodes],
                y=[node.y for node in nodes],
                mode="markers+text",
                text=[literal(node.label) for node in nodes],
                textposition=[_label_place(node) for node in nodes],
                textfont_size=12 if symbol == "diamond" else 10,
                marker={"symbol": symbol, "size": size, "color": "white", "line": {"color": INK, "width": 1}},
                customdata=[node.head for node in nodes],
                hovertext=["<br>".join([f"<b>{node.name}</b>", *lines[node][:LISTED], *more[node]]) for node in nodes],
                hoverinfo="text",
                name="key-value head" if symbol == "triangle-up" else "",
                showlegend=symbol == "triangle-up",
            )


def _label_place(node: _Node) -> str:
    if node.symbol != "diamond":
        return "middle center"
    return "top center" if node.name == "logits" else "bottom center"


def _draw_groups(figure: go.Figure, nodes: Sequence[_Node], group_size: int) -> None:
    """A rule under the heads that share each key-value head."""
    reach = (group_size - 0.4) / 2
    x = [place for node in nodes for place in (node.x - reach, node.x + reach, None)]
    y = [place for node in nodes for place in (node.y, node.y, None)]
    figure.add_scatter(x=x, y=y, mode="lines", line={"color": GREY, "width": 1}, hoverinfo="skip", showlegend=False)


def _draw_edges(
    figure: go.Figure, ends: Sequence[tuple[_Node, _Node]], kinds: Sequence[str], sizes: Float[np.ndarray, " edge"]
) -> None:
    """The thin ones first, so that the thick ones lie on top. Edges of one look are one trace."""
    large = np.quantile(np.abs(sizes), 0.98) if sizes.any() else 1  # one huge edge must not make all others thin
    thresholds = large / 3.0 ** np.arange(len(STROKES) - 1, 0, -1)
    curves: dict[tuple[int, str, bool], list[np.ndarray]] = defaultdict(list)
    nodes = dict.fromkeys(node for both in ends for node in both)
    for both, kind, size in zip(ends, kinds, sizes, strict=True):
        curves[int(thresholds.searchsorted(abs(size))), kind, bool(size < 0)].append(_curve(*both, kind, nodes))
    for (stroke, kind, is_negative), own in sorted(curves.items(), key=lambda item: item[0]):
        (width, opacity), (x, y) = STROKES[stroke], np.concatenate(own).T
        style = {"color": KINDS[kind][1], "width": width, "dash": "3px,3px" if is_negative else "solid"}
        look = {"line": style, "opacity": opacity, "legendgroup": kind, "showlegend": False}
        figure.add_scatter(x=x, y=y, mode="lines", hoverinfo="skip", **look)
    nowhere = {"x": [None], "y": [None], "mode": "lines"}
    for kind, (name, colour) in KINDS.items():
        if kind in kinds:
            figure.add_scatter(**nowhere, name=name, legendgroup=kind, line={"color": colour, "width": 3})
    if (sizes < 0).any():
        figure.add_scatter(**nowhere, name="negative effect", line={"color": GREY, "width": 2, "dash": "3px,3px"})


def _curve(sender: _Node, receiver: _Node, kind: str, nodes: Iterable[_Node]) -> Float[np.ndarray, "point 2"]:
    """Points, and then a gap. A line that passed behind another node would seem to end there, so it bends around them.

    Those to a head's query and value also lean apart, since they may have the same ends.
    """
    start, end = np.array([sender.x, sender.y]), np.array([receiver.x, receiver.y])
    (across, up), along = (end - start) / np.linalg.norm(end - start), np.linspace(0, 1, 41)[:, None]
    bends = BENDS + {"q": -0.35, "v": 0.35}.get(kind, 0)
    curves = start + along * (end - start) + 2 * along * (1 - along) * bends[:, None, None] * np.array([up, -across])
    others = np.array([(node.x, node.y) for node in nodes if node not in (sender, receiver)]).reshape(-1, 2)
    nearest = cdist(curves.reshape(-1, 2), others).reshape(len(bends), len(along), len(others)).min(axis=1)
    crowding = np.maximum(CLEARANCE - nearest, 0).sum(axis=1)
    return np.vstack([curves[crowding.argmin(), ::4].round(3), [np.nan, np.nan]])


def _as_number(value: float, column: str) -> str:
    return format(value, ".3g" if column == "change" else ".1%").replace("-", "−")


def _with_scale(title: str, sizes: Float[np.ndarray, " edge"], column: str) -> str:
    """A saved figure has no hover text, so its title says what the widths span."""
    if len(np.unique(np.abs(sizes))) < 2:
        return title
    smallest, largest = (_as_number(size, column) for size in (np.abs(sizes).min(), np.abs(sizes).max()))
    return f"{title}. Width shows size, from {smallest} to {largest}."


def _described(edges: pd.DataFrame, column: str) -> list[str]:
    def about(edge: Any) -> str:
        size, exact = getattr(edge, column), getattr(edge, "exact", np.nan)
        is_checked = column != "change" and not np.isnan(exact) and not np.isclose(exact, size, rtol=1e-6)
        checked = f" (patched exactly, {_as_number(exact, column)})" if is_checked else ""
        return f"{literal(edge.sender)} → {literal(edge.receiver)}: {_as_number(size, column)}{checked}"

    return [about(edge) for edge in edges.itertuples()]
