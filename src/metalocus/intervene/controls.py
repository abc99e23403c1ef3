"""What an intervention is judged against: what is true by construction, random controls, and its rank among them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.sites import Component, Site, component_of
from metalocus.stats import LEVEL, Effect
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.text.align import Subject

RANDOM_DRAWS = 19  # the fewest that can be beaten at p = 0.05
NEAR = 2  # blocks either way from a site, in which overlapping controls are sought first
Place = tuple[str | Component, int, int | None]  # a component, a block and a unit: a site at any position


@dataclass(frozen=True)
class Coverage:
    """Which tokens a position covers, in most of the prompts."""

    last: bool
    differing: bool
    everything: bool

    @classmethod
    def of(cls, position: int | str, edited: Iterable[tuple[Subject, Sequence[int]]]) -> "Coverage":
        """From each prompt's subject, and the tokens that the position means there."""
        flags = [
            (own.length - 1 in tokens, not set(own.differing).isdisjoint(tokens)) for own, tokens in edited if tokens
        ]
        last, differing = 2 * np.reshape(flags, (-1, 2)).sum(axis=0) > len(flags)
        return cls(bool(last), bool(differing), position == "all")


Kind = tuple[
    str | Component, int, bool, frozenset[Coverage]
]  # a component, a block, whether it is taken whole, and at what tokens


class Alike(NamedTuple):
    """Some chosen features, and those that may take their place in a random set, the most alike first."""

    chosen: Sequence[Place]
    candidates: Sequence[Place]


def is_by_construction(component: str | Component, layer: int, covers: Coverage, n_layers: int) -> bool:
    """Whether a site is sure to carry the whole effect, so that it can be neither a finding nor a control.

    That is the stream where it is the model's output, where it is still just the tokens that differ, or at all tokens.
    """
    stream = component_of(component).stream
    if stream is None or not component_of(component).is_stream:
        return False
    is_output = layer + stream == n_layers and covers.last
    return is_output or (layer == 0 and covers.differing) or covers.everything


def random_directions(like: Float[Tensor, " width"], n: int, rng: np.random.Generator) -> Float[Tensor, "draw width"]:
    """Of equal length. The first ones are the same for any `n`."""
    noise = torch.from_numpy(rng.standard_normal((n, len(like)))).float()
    return noise * like.norm() / noise.norm(dim=-1, keepdim=True)


def random_sets(
    backend: Backend,
    sites: Sequence[Site],
    n: int,
    rng: np.random.Generator,
    coverage: Mapping[int | str, Coverage],
    layers: Sequence[int] | None = None,
    *,
    features: Sequence[Alike] = (),
) -> list[list[Site]]:
    """`n` different sets of sites like these, at the same tokens; fewer if the model has no more.

    A set that was chosen blindly is to rank anywhere among them. So either they all share no site with it or with
    each other, being drawn from its blocks and then the nearest; or, where there are too few sites for that, they
    are drawn freely, from the blocks near its own or else from all.

    Args:
        coverage: Of each of the sites' positions.
        layers: The blocks to draw from; by default all.
        features: What may take the place of the features among the sites. They stay in their own block.
    """
    pool = _Pool(backend, sites, coverage, range(backend.n_layers) if layers is None else layers, features)
    for draws in (pool.disjoint(rng), pool.free(rng, reach=NEAR), pool.free(rng, reach=backend.n_layers)):
        if len(found := list(islice(draws, n))) == n:
            break
    return [[Site(*moved[_place(site)], site.position) for site in sites] for moved in found]


class _Pool:
    """The places to which some sites may be moved. Each draw maps every chosen place to another."""

    def __init__(
        self,
        backend: Backend,
        sites: Sequence[Site],
        coverage: Mapping[int | str, Coverage],
        layers: Sequence[int],
        features: Sequence[Alike],
    ) -> None:
        self.backend, self.layers, self.features = backend, layers, features
        covered: dict[Place, set[Coverage]] = defaultdict(set)
        for site in sites:
            covered[_place(site)].add(coverage[site.position])
        self.chosen = set(covered)
        self.alike: dict[Kind | int, list[Place]] = defaultdict(list)
        """The chosen places, in groups that have the same candidates. A group of features goes by its number."""
        for number, (chosen, _) in enumerate(features):
            self.alike[number] = list(chosen)
            for place in chosen:
                del covered[place]
        for (component, layer, unit), covers in covered.items():
            self.alike[component, layer, unit is None, frozenset(covers)].append((component, layer, unit))

    def disjoint(self, rng: np.random.Generator) -> Iterator[dict[Place, Place]]:
        """Draws that share no place with the chosen ones or each other, the nearest first, until one runs out."""

        def nearest_first(kind: Kind | int) -> Iterator[Place]:
            if isinstance(kind, int):
                yield from self.features[kind].candidates
                return
            for distance in range(self.backend.n_layers):
                yield from _shuffled(self._candidates(kind, [distance]), rng)

        taken, queues = set(self.chosen), {kind: nearest_first(kind) for kind in self.alike}
        while moved := self._draw(queues, taken):
            yield moved

    def free(self, rng: np.random.Generator, reach: int) -> Iterator[dict[Place, Place]]:
        """Draws from all places within `reach` blocks, the chosen ones too, until hardly any gives a new set."""
        candidates = {kind: self._candidates(kind, range(reach + 1)) for kind in self.alike}
        seen, n_misses = {frozenset(self.chosen)}, 0
        while n_misses < 200:
            moved = self._draw({kind: _shuffled(places, rng) for kind, places in candidates.items()}, set())
            if moved and (places := frozenset(moved.values())) not in seen:
                seen.add(places)
                n_misses = 0
                yield moved
            else:
                n_misses += 1

    def _draw(self, queues: Mapping[Kind | int, Iterator[Place]], taken: set[Place]) -> dict[Place, Place] | None:
        moved: dict[Place, Place] = {}
        for kind, chosen in self.alike.items():
            places = list(islice((place for place in queues[kind] if place not in taken), len(chosen)))
            if len(places) < len(chosen):
                return None
            taken.update(places)
            moved.update(zip(chosen, places, strict=True))
        return moved

    def _candidates(self, kind: Kind | int, distances: Container[int]) -> Sequence[Place]:
        """The places so many blocks away. One whose effect is settled beforehand is a control only for another such."""
        if isinstance(kind, int):
            return self.features[kind].candidates
        component, own, is_whole, covers = kind

        def is_settled(layer: int) -> bool:
            return any(_is_settled(component, layer, each, self.backend.n_layers) for each in covers)

        layers = [
            layer
            for layer in self.layers
            if abs(layer - own) in distances
            and self.backend.has_component(component, layer)
            and (is_settled(own) or not is_settled(layer))
        ]
        if is_whole:
            return [(component, layer, None) for layer in layers]
        return [(component, layer, unit) for layer in layers for unit in range(self.backend.n_units(component, layer))]


def _is_settled(component: str | Component, layer: int, covers: Coverage, n_layers: int) -> bool:
    """True by construction, the bare embedding, or too late for any other token to pass on to the last."""
    kind = component_of(component)
    # The first block's queries, keys and values know only their own token, so they differ only where the tokens do.
    is_embedding = layer == 0 and (kind.stream == 0 or (kind.enters_attention and not covers.differing))
    is_too_late = layer == n_layers - 1 and not covers.last and not kind.seen_by_later_tokens
    return is_embedding or is_too_late or is_by_construction(component, layer, covers, n_layers)


def _place(site: Site) -> Place:
    return site.component, site.layer, site.unit


def _shuffled(places: Sequence[Place], rng: np.random.Generator) -> Iterator[Place]:
    return (places[number] for number in rng.permutation(len(places)))


def rank_p(value: float, others: Float[np.ndarray, " draw"]) -> float:
    """The chance that a random draw is at least as large. It assumes nothing of their spread, which has long tails."""
    return float((1 + (others >= value - 1e-6).sum()) / (1 + len(others)))


def differs_from_zero(effect: Effect, noise: float = 0.0) -> bool:
    """By its interval, by its p if it has one, and by more than the rounding `noise`."""
    return (effect.low > 0 or effect.high < 0) and (effect.p is None or effect.p <= LEVEL) and abs(effect.value) > noise


class Standing(Enum):
    """How far the evidence for an effect goes."""

    TOO_FEW_QUESTIONS = auto()
    ROUNDING = auto()
    NO_CHANGE = auto()
    TOO_FEW_CONTROLS = auto()
    LIKE_THE_CONTROLS = auto()
    SHOWN = auto()


@dataclass(frozen=True)
class ControlTest:
    """The test of an intervention. Any edit disturbs a model somewhat, so it must beat random ones as well as zero."""

    effect: Effect
    controls: Float[np.ndarray, " draw"]
    """The same effect of each random edit. No two of those edits are the same."""
    n_units: int | None = None
    """How many independent questions or pairs the effect's p rests on."""
    noise: float = 0.0
    """How large an effect the rounding of half precision gives an edit that changes nothing."""
    either_way: bool = True
    """Whether a large negative effect counts too."""

    @property
    def p(self) -> float:
        """From its rank among the controls; NaN if there are none."""
        if not len(self.controls):
            return float("nan")
        if self.either_way:
            return rank_p(abs(self.effect.value), np.abs(self.controls))
        return rank_p(self.effect.value, self.controls)

    @property
    def least_p(self) -> float:
        return 1 / (1 + len(self.controls))

    @property
    def standing(self) -> Standing:
        if self.n_units is not None and self.n_units < FEWEST_PAIRS:
            return Standing.TOO_FEW_QUESTIONS
        if not differs_from_zero(self.effect) or not (self.either_way or self.effect.value > 0):
            return Standing.NO_CHANGE
        if not differs_from_zero(self.effect, self.noise):
            return Standing.ROUNDING
        if self.least_p > LEVEL:
            return Standing.TOO_FEW_CONTROLS
        return Standing.SHOWN if self.p <= LEVEL else Standing.LIKE_THE_CONTROLS

    def on_entropy(self, controls: str, why_too_few: str = f"a test needs n_random of at least {RANDOM_DRAWS}") -> str:
        """What the edit does to entropy, as the end of a sentence, then the numbers. `controls` names random edits."""
        verb, random = "lowers" if self.effect.value < 0 else "raises", f"random {controls}"
        size = f"The {self.effect.name} is {self.effect.interval}"
        ranked = f"{size}, and p = {self.p:.2g} against {len(self.controls)} {random}."
        return {
            Standing.TOO_FEW_QUESTIONS: f"is not tested, as that needs {FEWEST_PAIRS} different questions. {size}.",
            Standing.NO_CHANGE: f"makes no detectable change to entropy. {size}.",
            Standing.ROUNDING: (
                f"makes no detectable change to entropy. {size}, which does not count, {within_noise(self.noise)}."
            ),
            Standing.TOO_FEW_CONTROLS: (
                f"is not tested against chance. {size}, but any edit moves entropy a bit, and {why_too_few}."
            ),
            Standing.LIKE_THE_CONTROLS: f"is not shown to move entropy more than {random} do. {ranked}",
            Standing.SHOWN: f"{verb} entropy, and moves it more than {random} do. {ranked}",
        }[self.standing]


def within_noise(noise: float) -> str:
    return f"as rounding in half precision moves it by {noise:.2g} under an edit that changes nothing"


def few_alternatives(count: int) -> str:
    """Why the model's sites, or a dictionary's features, could not supply the controls."""
    others = f"only {count} other such set{'s' * (count > 1)}" if count else "no other such set"
    return f"there {'are' if count > 1 else 'is'} {others} of sites, so no p can be below {1 / (1 + count):.2g}"
