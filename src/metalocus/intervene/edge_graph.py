"""A model's senders, receivers and edges, and the names by which a user chooses among them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from metalocus.backends.wiring import HEAD_INPUTS, Reader, Wiring
from metalocus.errors import InputError
from metalocus.features.features import Features
from metalocus.sites import COMPONENTS, Site, base_of, checked_layers, names_of
from metalocus.views.attention import Folded
from metalocus.views.edges import EdgeDrawing

EMBEDDING = Site("resid_pre", 0, position="all")
EdgeNumbers = Int[np.ndarray, " edge"]
_WRITTEN_AT = {"resid_pre": 0, "head": 1, "attn_out": 1, "mlp_out": 2, "resid_post": 2}  # stages within a block
_PART = re.compile(r"L(?P<layer>\d+)(?:H(?P<head>\d+)(?:\.(?P<letter>[qkv]))?| (?P<whole>attn_out|mlp_out))")
_SENDERS = "'embedding', a head such as 'L9H9', an MLP such as 'L0 mlp_out', or a feature of the residual stream"
_RECEIVERS = "a head's query, key or value such as 'L8H6.v', an MLP such as 'L8 mlp_in', or 'logits'"


class Edge(NamedTuple):
    """What one part of a model writes to the residual stream, as one later part reads it."""

    sender: str
    receiver: str

    def __repr__(self) -> str:
        return f"{self.sender} → {self.receiver}"


@dataclass(frozen=True)
class Receiver:
    reader: Reader
    unit: int = 0

    def __str__(self) -> str:
        if self.reader.component in HEAD_INPUTS:
            return str(Site(self.reader.component, self.reader.layer, self.unit))
        return f"L{self.reader.layer} mlp_in" if self.reader.component == "mlp_out" else "logits"


@dataclass(frozen=True)
class EdgeGraph:
    """Some senders and receivers, each in the order in which the model runs them, and every edge between them.

    So each receiver's senders are the first ones. Edges are numbered by receiver, and then by sender.
    """

    wiring: Wiring
    senders: Sequence[Site]
    receivers: Sequence[Receiver]

    @classmethod
    def of(cls, wiring: Wiring, senders: Any = None, receivers: Any = None, layers: Any = "all") -> "EdgeGraph":
        """Of those that the user names; else of all in these blocks, with the embedding and the logits."""
        blocks = checked_layers(layers, wiring.backend.n_layers)
        if senders is None:
            sending = [EMBEDDING, *(site for layer in blocks for site in _senders_of_block(wiring, layer))]
        else:
            sending = [site for given in _listed(senders, "senders") for site in _senders_named(wiring, given)]
        if receivers is None:
            readers = [reader for reader in wiring.readers[:-1] if reader.layer in blocks] + wiring.readers[-1:]
            receiving = [Receiver(reader, unit) for reader in readers for unit in range(reader.n_units)]
        else:
            receiving = [one for given in _listed(receivers, "receivers") for one in _receivers_named(wiring, given)]
        graph = cls(
            wiring,
            sorted(dict.fromkeys(sending), key=lambda site: (_writes_at(site), site.unit or 0)),
            sorted(set(receiving), key=lambda one: (wiring.readers.index(one.reader), one.unit)),
        )
        graph._check_order(senders_were_named=senders is not None, receivers_were_named=receivers is not None)
        connected = [one for one, count in zip(graph.receivers, graph.n_senders, strict=True) if count]
        return cls(wiring, graph.senders[: graph.n_senders[-1]], connected)

    def __len__(self) -> int:
        return int(self.n_senders.sum())

    @cached_property
    def n_senders(self) -> Int[np.ndarray, " receiver"]:
        """How many senders come before each receiver."""
        read_at = [_reads_at(one.reader, self.wiring.is_parallel) for one in self.receivers]
        return np.searchsorted(list(map(_writes_at, self.senders)), read_at, side="right")

    def ends(self, edges: EdgeNumbers) -> tuple[EdgeNumbers, EdgeNumbers]:
        """The places of these edges' senders and receivers."""
        receivers = self._first_edges.searchsorted(edges, side="right") - 1
        return edges - self._first_edges[receivers], receivers

    def edges(self, senders: EdgeNumbers, receivers: EdgeNumbers) -> EdgeNumbers:
        return self._first_edges[receivers] + senders

    def by_reader(self) -> Iterator[tuple[Reader, list[int], int]]:
        """Each reader, with its units that are receivers, and how many senders come before it."""
        counted = zip(self.receivers, self.n_senders.tolist(), strict=True)
        for (reader, count), own in groupby(counted, lambda item: (item[0].reader, item[1])):
            yield reader, [receiver.unit for receiver, _ in own], count

    def frame(self, edges: EdgeNumbers) -> pd.DataFrame:
        """These edges' `sender` and `receiver` by name, and the block of each; the embedding and logits have none."""
        senders, receivers = self.ends(edges)
        blocks = [None if _is_embedding(site) else site.layer for site in self.senders]
        sending = list(zip(sender_names(self.senders), blocks, strict=True))
        receiving = [(str(one), None if str(one) == "logits" else one.reader.layer) for one in self.receivers]
        ends = [
            pd.DataFrame(nodes, columns=[end, f"{end}_layer"]).astype({f"{end}_layer": "Int64"}).take(places)
            for end, nodes, places in (("sender", sending, senders), ("receiver", receiving, receivers))
        ]
        joined = pd.concat([end.reset_index(drop=True) for end in ends], axis=1)
        return joined[["sender", "receiver", "sender_layer", "receiver_layer"]]

    def drawing(self, patterns: Sequence[Folded]) -> EdgeDrawing:
        backend = self.wiring.backend
        return EdgeDrawing(backend.n_heads, backend.group_size, patterns)

    @cached_property
    def _first_edges(self) -> Int[np.ndarray, " receiver"]:
        return np.cumsum(self.n_senders) - self.n_senders

    def _check_order(self, *, senders_were_named: bool, receivers_were_named: bool) -> None:
        """Each one that the user named must have an edge."""
        if receivers_were_named and not self.n_senders[0]:
            sender, receiver = self.senders[0], self.receivers[0]
        elif senders_were_named and self.n_senders[-1] < len(self.senders):
            sender, receiver = self.senders[-1], self.receivers[-1]
        else:
            return
        parallel = " In this model, a block's MLP runs beside its heads." * self.wiring.is_parallel
        raise InputError(
            f"{receiver} does not come after {sender_names([sender])[0]}, so no edge joins them. Each sender needs "
            f"a receiver after it, and each receiver a sender before it.{parallel}"
        )


def edges_in(frame: pd.DataFrame) -> list[Edge]:
    return list(map(Edge, frame["sender"], frame["receiver"]))


def sender_names(sites: Sequence[Site]) -> list[str]:
    return [
        ("embedding" if _is_embedding(site) else name) + f"@{site.position}" * (site.position != "all")
        for site, name in zip(sites, names_of(sites), strict=True)
    ]


def _is_embedding(site: Site) -> bool:
    return replace(site, position="all") == EMBEDDING


def _writes_at(sender: Site) -> int:
    """A stage of the stream. Stage 2n enters block n, and stage 2n + 1 also holds what that block's heads wrote."""
    return 2 * sender.layer + _WRITTEN_AT[base_of(sender.component)]


def _reads_at(reader: Reader, is_parallel: bool) -> int:
    stages = {"mlp_out": 0 if is_parallel else 1, "resid_post": 2}
    return 2 * reader.layer + stages.get(reader.component, 0)


def _listed(given: Any, name: str) -> list[Any]:
    given = getattr(given, "sites", given)
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise InputError(f"{name} is empty. Name some, or leave it out to take them all.")
    return listed


def _senders_of_block(wiring: Wiring, layer: int) -> list[Site]:
    heads = [Site("head", layer, unit, "all") for unit in range(wiring.backend.n_heads)]
    return heads + [Site("mlp_out", layer, position="all")] * wiring.has_mlps


def _senders_named(wiring: Wiring, given: Any) -> list[Site]:
    """A site's default position means all tokens here."""
    site = _site_named(wiring, given, "senders")
    if site is not None:
        site = replace(site, position="all") if site.position == "last" else site
        if site.component in ("head", "attn_out") and site.unit is None:
            return [Site("head", site.layer, unit, site.position) for unit in range(wiring.backend.n_heads)]
        if isinstance(features := site.component, Features) and not COMPONENTS[features.component].has_units:
            return [site] if site.unit is not None else [replace(site, unit=unit) for unit in range(len(features))]
        if site.component in ("head", "mlp_out") or _is_embedding(site):
            return [site]
    raise InputError(f"{given!r} is not a sender. A sender is {_SENDERS}.")


def _receivers_named(wiring: Wiring, given: Any) -> list[Receiver]:
    """A head stands for its query, key and value, and an MLP's output for its input."""
    backend = wiring.backend
    if isinstance(given, str) and given == "logits":
        return [Receiver(wiring.readers[-1])]
    site = _site_named(wiring, given.replace(" mlp_in", " mlp_out") if isinstance(given, str) else given, "receivers")
    found = []
    if site is not None:
        if site.position not in ("last", "all"):
            raise InputError(f"A receiver reads at all tokens, so {site!r} cannot be one. Give the sender a position.")
        is_head = site.component in ("head", "attn_out")
        for reader in wiring.readers:
            if reader.layer == site.layer and reader.component in (HEAD_INPUTS if is_head else [site.component]):
                group_size = backend.n_heads // reader.n_units if is_head else 1
                units = range(reader.n_units) if site.unit is None else [site.unit // group_size]
                found += [Receiver(reader, unit) for unit in units]
    if not found:
        raise InputError(f"{given!r} is not a receiver. A receiver is {_RECEIVERS}.")
    return found


def _site_named(wiring: Wiring, given: Any, argument: str) -> Site | None:
    """A site of this model, or `None` if that is neither a `Site` nor how one prints."""
    site = _parsed(given) if isinstance(given, str) else given
    return wiring.backend.checked_site(site, argument) if isinstance(site, Site) else None


def _parsed(name: str) -> Site | None:
    """From a name such as `embedding`, `L8H6.v` or `L0 mlp_out@subject`."""
    part, is_moved, place = name.partition("@")
    if part == "embedding":
        site = EMBEDDING
    elif match := _PART.fullmatch(part):
        inputs = {letter: component for component, letter in HEAD_INPUTS.items()}
        component = match["whole"] or inputs.get(match["letter"], "head")
        site = Site(component, int(match["layer"]), int(match["head"]) if match["head"] else None)
    else:
        return None
    return site.at(int(place) if re.fullmatch(r"-?\d+", place) else place) if is_moved else site
