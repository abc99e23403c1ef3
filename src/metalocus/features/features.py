"""A dictionary's features, as a component whose units they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.devices import to_device
from metalocus.errors import InputError, checked_count, warn
from metalocus.features.autoencoder import FOLDED, NUMBERS_AT_ONCE, Autoencoder
from metalocus.features.directions import Directions
from metalocus.sites import COMPONENTS, Component, Site, base_of, checked_component, is_whole_number

Units = Sequence[int] | Int[np.ndarray, " unit"]
CONSONANTS = "bcdfghjkmnpqrstvwxz"  # which spell no word, and cannot be taken for a number
POOR = 0.5  # the share of the variance above which a reconstruction's error brings a warning


class Features(Component):
    """The features of a sparse autoencoder, or plain directions, at one place in a model.

    It stands wherever a component does, and `features[i]` is the `Site` of feature `i` at the last token. Setting a
    feature adds (new − old) times its decoder row, so what the autoencoder fails to reconstruct stays as it is. A
    plain direction's activation is the projection on its unit vector, so setting it to zero projects it out.

    Args:
        dictionary: An autoencoder with SAELens's `encode`, `decode` and `cfg.metadata.hook_name`. Or plain directions
            of shape `[direction, width]`.
        component: For plain directions, where they lie, such as `"resid_post"`.
        layer: For plain directions, the block.

    Example:
        >>> known = ml.Features(cache.direction(20), "resid_post", 20)
        >>> len(known), known[0], known[0].at("subject").position
        (1, L20 direction 0, 'subject')
    """

    component: str
    """The model's own component that the dictionary reads."""
    layer: int
    """The block that it reads."""
    width: int
    """How many numbers it reads of each token."""

    def __init__(self, dictionary: Any, component: str | None = None, layer: int | None = None) -> None:
        self._dictionary: Autoencoder | Directions
        if hasattr(dictionary, "encode") and hasattr(dictionary, "decode"):
            self._dictionary = Autoencoder(dictionary)
            self.component, self.layer = self._dictionary.component, self._dictionary.layer
            if component not in (None, self.component) or layer not in (None, self.layer):
                raise InputError(
                    f"The dictionary was trained on block {self.layer}'s {self.component}. Leave component and layer "
                    "out, or change its cfg.metadata.hook_name."
                )
        elif isinstance(component, str) and layer is not None:
            checked_component(component)
            self._dictionary = Directions(dictionary)
            self.component, self.layer = component, checked_count(layer, "layer", least=0)
        else:
            raise InputError(
                "Features takes an autoencoder with encode and decode, as in Features(sae), or directions with their "
                f"place, as in Features(vectors, 'resid_post', 20). It got {type(dictionary).__name__} and no place."
            )
        self.width, head = self._dictionary.width, self._dictionary.head
        self._columns = slice(None) if head is None else slice(head * self.width, (head + 1) * self.width)
        digest = xxhash.xxh64_digest(f"{self._dictionary.fingerprint} {self.component} {head}".encode())
        noun = "direction" if self.are_directions else "feature"
        base = COMPONENTS[self.component]
        super().__init__(
            base.hook,
            noun,
            letter=f" {noun} ",
            seen_by_later_tokens=base.seen_by_later_tokens,
            stream=base.stream,
            fingerprint="".join(CONSONANTS[byte % len(CONSONANTS)] for byte in digest),
        )

    def __len__(self) -> int:
        return self._dictionary.size

    def __getitem__(self, feature: int) -> Site:
        return Site(self, self.layer, self._checked_unit(feature))

    def __iter__(self) -> Iterator[Site]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Features) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        return f"{self.noun}s"

    def __repr__(self) -> str:
        count = f"{len(self):,} {self.noun}{'s' * (len(self) > 1)}"
        return f"Features: {count} of L{self.layer} {self.component} ({self.tag})"

    @property
    def _identity(self) -> tuple[object, ...]:
        return self._dictionary.identity, self.component, self.layer, self.fingerprint

    @property
    def are_directions(self) -> bool:
        """Whether these are plain directions, which are never silent, and not an autoencoder's features."""
        return isinstance(self._dictionary, Directions)

    def encode(
        self, activation: Float[Tensor, "token width"], units: Units | None = None
    ) -> Float[Tensor, "token feature"]:
        """The features' activations, in float32, given the component's. `units` picks some of the features."""
        # Small results that are kept one by one would pin each chunk's large buffer in the heap.
        own, start = torch.as_tensor(activation), 0
        encoded = own.new_empty(len(own), len(self) if units is None else len(units), dtype=torch.float32)
        for chunk in self.encode_in_chunks(own, units):
            encoded[start : start + len(chunk)] = chunk
            start += len(chunk)
        return encoded

    def encode_in_chunks(
        self, activation: Float[Tensor, "token width"], units: Units | None = None
    ) -> Iterator[Float[Tensor, "chunk feature"]]:
        """`encode` for a few tokens at a time, in order, so that memory does not grow with tokens × features."""
        chosen = None if units is None else self._checked_units(units)
        return (self._dictionary.encode(chunk, chosen) for chunk in self._chunks(activation))

    def rows(self, units: Units, device: torch.device | str = "cpu") -> Float[Tensor, "unit width"]:
        """The decoder's rows: what each of these features adds to the component, for an activation of 1.

        An autoencoder that normalises each token multiplies them by that token's size.
        """
        return self._dictionary.rows(self._checked_units(units), torch.device(device))

    def blocks_among(self, layers: list[int]) -> list[int]:
        if self.layer not in layers:
            raise InputError(
                f"These {self.noun}s belong to block {self.layer}, which is not among the layers traced. Leave layers "
                "out, and check that the model has that block."
            )
        return [self.layer]

    def check_site(self, layer: int, unit: int | None) -> None:
        if layer != self.layer:
            raise InputError(f"These {self.noun}s belong to block {self.layer}, not to block {layer}.")
        self._checked_unit(unit or 0)

    def check_width(self, width: int, n_units: int | None = None) -> None:
        """Refuse a component of another width. `n_units` is its number of heads, where that is known."""
        head, where = self._dictionary.head, f"block {self.layer}'s {self.component}"
        if head is None and width != self.width:
            raise InputError(
                f"These {self.noun}s have a width of {self.width:,}, but {where} has a width of {width:,}. They were "
                "made for another model or another site."
            )
        if head is not None and (self._columns.stop > width or (n_units and width != n_units * self.width)):
            raise InputError(
                f"The dictionary was trained on head {head}, with a width of {self.width:,}, and {where} has no such "
                "head. It was made for another model."
            )

    def warn_if_poor(
        self, activation: Float[Tensor, "token width"], everywhere: Float[Tensor, "other_token width"] | None = None
    ) -> None:
        """Warn if an autoencoder reconstructs these tokens poorly, which usually means another model or site.

        The error is measured against how much tokens differ from one another, both as medians, so that a few huge
        tokens decide nothing.

        Args:
            everywhere: Tokens of many kinds, if those of `activation` are much alike, as prompts' last tokens are.
        """
        if not isinstance(sae := self._dictionary, Autoencoder) or not len(activation):
            return
        error = torch.cat([sae.error(chunk).square().sum(dim=1).cpu() for chunk in self._chunks(activation)]).median()
        tokens = self._own(activation if everywhere is None else everywhere).cpu()
        variance = (tokens - tokens.median(dim=0).values).square().sum(dim=1).median()
        if error <= POOR * variance or variance == 0:
            return
        cause = (
            f"Its config has normalize_activations={sae.normalization!r}, so that may not be folded into its weights."
            if sae.normalization in FOLDED
            else "It was probably trained on another model or site, or on weights that were centred or folded in "
            "another way than this model's."
        )
        warn(
            f"The dictionary's reconstruction of block {self.layer}'s {self.component} is poor on these prompts: its "
            f"error is {error / variance:.0%} of the activations' variance, so its features may mean little. {cause}"
        )

    def n_units(self, settings: object, width: int) -> int:
        return len(self)

    def read(self, activation: Tensor, units: Sequence[int] | None, n_units: int) -> Float[Tensor, "token unit"]:
        return self.encode(activation, units)

    def effects(
        self,
        gradients: Float[Tensor, "output token width"],
        new: Float[Tensor, "token width"],
        old: Float[Tensor, "token width"],
        units: Int[np.ndarray, " unit"],
    ) -> Float[Tensor, "output token unit"]:
        """To first order, what giving each feature its activation in `new`, for that in `old`, does to some outputs."""
        changes = (self.encode(new, units) - self.encode(old, units)) * self._dictionary.scale(self._own(old))
        parts = np.array_split(units, 1 + len(units) * self.width // NUMBERS_AT_ONCE)
        slopes = [gradients[..., self._columns].float() @ self.rows(part, gradients.device).T for part in parts]
        return changes * torch.cat(slopes, dim=-1)

    def replaced(self, activation: Tensor, unit: int | None, n_units: int, new: Float[Tensor, "token unit"]) -> Tensor:
        units = np.arange(len(self)) if unit is None else np.array([unit])
        old = self.encode(activation, units)
        return self._moved(activation, self._dictionary.shift(new.to(old) - old, units))

    def written(
        self,
        activation: Float[Tensor, "token width"],
        tokens: Int[np.ndarray, " cell"],
        units: Int[np.ndarray, " cell"],
        values: Float[Tensor, " cell"],
        *,
        adds: bool,
    ) -> Float[Tensor, "token width"]:
        """The component's activation after each of these tokens' features is set to its value, or raised by it.

        All of a token's features are set at once, from the activations that they had before. Of two values for one
        feature, the last stands.
        """
        (tokens, row), (units, column) = (np.unique(each, return_inverse=True) for each in (tokens, units))
        cells, device = row * len(units) + column, activation.device
        if not adds:
            cells, from_the_end = np.unique(cells[::-1], return_index=True)
            values = values[to_device(len(values) - 1 - from_the_end, values.device)]
        grid = torch.zeros(len(tokens) * len(units), device=device)
        grid = grid.index_add(0, to_device(cells, device), values.to(grid)).view(len(tokens), -1)
        edited_tokens = to_device(tokens, device)
        before = activation[edited_tokens]
        if adds:
            step = grid @ self.rows(units, device)
        else:
            is_set = np.bincount(cells, minlength=grid.numel()).reshape(grid.shape) > 0
            step = self._dictionary.shift(grid - self.encode(before, units), units, is_set)
        return activation.index_copy(0, edited_tokens, self._moved(before, step))

    def _moved(self, activation: Float[Tensor, "token width"], step: Float[Tensor, "token own_width"]) -> Tensor:
        """The component's activation after a step in the dictionary's own scale."""
        after = activation.to(torch.float32, copy=True)
        after[:, self._columns] += step * self._dictionary.scale(self._own(activation))
        return after.to(activation)

    def _own(self, activation: Float[Tensor, "token width"]) -> Float[Tensor, "token own_width"]:
        """The numbers that the dictionary reads: all of them, or one head's."""
        flat = torch.as_tensor(activation).flatten(1)
        self.check_width(flat.shape[1])
        return flat[:, self._columns].float()

    def _chunks(self, activation: Float[Tensor, "token width"]) -> Sequence[Tensor]:
        return self._own(activation).split(max(1, NUMBERS_AT_ONCE // len(self)))

    def _checked_units(self, units: Units) -> Int[np.ndarray, " unit"]:
        numbers = np.asarray(units).ravel()
        for extreme in (numbers.min(), numbers.max()) if len(numbers) else ():
            self._checked_unit(extreme)
        return numbers.astype(np.int64, copy=False)

    def _checked_unit(self, feature: Any) -> int:
        feature = feature.item() if getattr(feature, "ndim", None) == 0 else feature
        if not is_whole_number(feature) or not 0 <= feature < len(self):
            raise InputError(f"There is no {self.noun} {feature!r}. Give a whole number from 0 to {len(self) - 1}.")
        return int(feature)


def features_of(site: Site) -> Features | None:
    """The dictionary that a site belongs to, unless it is one of the model's own."""
    return site.component if isinstance(site.component, Features) else None


def is_a_direction(site: Site) -> bool:
    return isinstance(site.component, Features) and site.component.are_directions


def row_of(site: Site) -> Float[Tensor, "1 width"]:
    """The decoder's row of one feature, or the unit vector of one direction."""
    assert isinstance(site.component, Features)
    return site.component.rows([site.unit or 0])


def with_directions_joined(sites: Sequence[Site]) -> list[Site]:
    """The plain directions at one place become one `Features`, so that setting one does not disturb another."""
    together: dict[tuple[str, int], list[Site]] = defaultdict(list)
    for site in filter(is_a_direction, sites):
        together[base_of(site.component), site.layer].append(site)
    moved: dict[Site, Site] = {}
    for (component, layer), members in together.items():
        if len({site.component for site in members}) > 1:
            directions = list(dict.fromkeys(site.at("last") for site in members))
            joined = Features(torch.cat(list(map(row_of, directions))), component, layer)
            moved |= {site: joined[directions.index(site.at("last"))].at(site.position) for site in members}
    return [moved.get(site, site) for site in sites]
