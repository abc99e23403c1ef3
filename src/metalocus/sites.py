"""The places in a model that can be read and edited, and their names in TransformerLens."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from metalocus.errors import InputError, checked_count

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

EMBEDDING = "blocks.0.hook_resid_pre"  # hook_embed lacks learned positions
FINAL_NORM = "unembed.hook_in"  # ln_final.hook_normalized lacks the gain
RESIDUAL_KINDS = ("embedding", "resid_post", "final_norm")  # what every cache holds


@dataclass(frozen=True)
class Component:
    """A kind of activation that every block has: where it is read and written, and how it divides into units.

    Its hook shows a vector for each token, in which the units lie side by side. A unit is written where it is read.
    """

    hook: str
    """Its hook's name within a block."""
    noun: str
    letter: str = ""
    """What stands before a unit's number. Without one, the component is a single vector."""
    suffix: str = ""
    """What stands after a unit's number."""
    counted_by: str | None = None
    """The setting of the model that gives the number of units. Without one, each number of the vector is a unit."""
    projected_to: str | None = None
    """The component that its units are projected to, and that gives it its width."""
    enters_attention: bool = False
    """Whether it is what heads attend with: their queries, keys or values. Each unit is then as wide as a head."""
    seen_by_later_tokens: bool = False
    """Whether a change to it reaches later tokens within its own block, and not only from the next block on."""
    attends: bool = False
    """Whether each unit has an attention pattern."""
    stream: int | None = None
    """For the residual stream itself: how many blocks after its own it enters."""
    fingerprint: str = ""
    """For a dictionary: letters that come from its weights, and tell it from others."""

    @property
    def tag(self) -> str:
        """As much of its fingerprint as is ever shown."""
        return self.fingerprint[:4]

    @property
    def has_units(self) -> bool:
        return bool(self.letter)

    @property
    def has_many_units(self) -> bool:
        """Thousands in a block, which are too many to patch or to draw one by one."""
        return self.has_units and self.counted_by is None

    @property
    def is_stream(self) -> bool:
        """Whether it is the whole residual stream, and not some features of it."""
        return self.stream is not None and not self.has_units

    def blocks_among(self, layers: list[int]) -> list[int]:
        """Those of the blocks that it belongs to."""
        return layers

    def check_site(self, layer: int, unit: int | None) -> None:
        """Refuse a block or unit that it has in no model."""
        if unit is not None and not self.has_units:
            raise InputError(f"The {self.noun} is one vector, so it has no unit {unit!r}. Leave unit out.")

    def check_width(self, width: int, n_units: int | None = None) -> None:
        """Refuse a hook that it cannot be read from. The model's own components fit their hooks."""

    def n_units(self, settings: object, width: int) -> int:
        """In a model with these settings, and a block in which the hook is this wide."""
        if not self.has_units:
            return 1
        return width if self.counted_by is None else getattr(settings, self.counted_by)

    def read(
        self, activation: "Float[Tensor, 'token width']", units: Sequence[int] | None, n_units: int
    ) -> "Float[Tensor, 'token units_width']":
        """Some units' part of the hook's activation, as an edit of those units takes it. `None` is all of them."""
        if units is None:
            return activation
        by_unit = activation.unflatten(1, (n_units, -1))
        return by_unit[:, units[0]] if len(units) == 1 else by_unit[:, list(units)].flatten(1)

    def replaced(
        self, activation: "Float[Tensor, 'token width']", unit: int | None, n_units: int, new: "Tensor"
    ) -> "Float[Tensor, 'token width']":
        """The hook's activation with new values for what `read` gives of one unit, or of all. It is left as it is."""
        if unit is None:
            return new.to(activation)
        edited = activation.clone()
        edited.unflatten(1, (n_units, -1))[:, unit] = new.to(activation)
        return edited


_head_input = partial(Component, letter="H", enters_attention=True, attends=True)
COMPONENTS = {
    "resid_pre": Component("hook_resid_pre", "residual before the block", seen_by_later_tokens=True, stream=0),
    "resid_post": Component("hook_resid_post", "residual", stream=1),
    "attn_out": Component("hook_attn_out", "attention output"),
    "mlp_out": Component("hook_mlp_out", "MLP output"),
    "head": Component("attn.hook_z", "head", "H", counted_by="n_heads", projected_to="attn_out", attends=True),
    "neuron": Component("mlp.hook_post", "neuron", "N", projected_to="mlp_out"),
    "query": _head_input("attn.hook_q", "query", suffix=".q", counted_by="n_heads"),
    "key": _head_input("attn.hook_k", "key", suffix=".k", counted_by="n_kv_heads", seen_by_later_tokens=True),
    "value": _head_input("attn.hook_v", "value", suffix=".v", counted_by="n_kv_heads", seen_by_later_tokens=True),
}
_NAME_OF_HOOK = {component.hook: name for name, component in COMPONENTS.items()}
POSITION_NAMES = ("differing", "subject_first", "subject_middle", "subject", "last", "all")


@dataclass(frozen=True, repr=False)
class Site:
    """A place in a model: what, in which block, which unit of it, and at which tokens.

    Args:
        component: `"resid_pre"`, `"resid_post"`, `"attn_out"`, `"mlp_out"`, `"head"`, `"neuron"`, or a head's
            `"query"`, `"key"` or `"value"`. Or a `Features`, whose `features[i]` makes the site for you.
        layer: The block, as TransformerLens counts.
        unit: A head's or neuron's number; `None` is all of them. Where several heads share their keys and values, a
            key's or value's unit is the number of that key-value head.
        position: A token's index (negative from the end), `"last"`, `"all"` or `"subject"`, which is the last of the
            tokens in which a question differs from its pair, or from its category's wording. `"subject_first"` and
            `"subject_middle"` are the others, and `"differing"` is all of them.

    Example:
        >>> print(ml.Site("head", 4, 2))
        L4H2
        >>> print(ml.Site("value", 8, 6))
        L8H6.v
    """

    component: str | Component
    layer: int
    unit: int | None = None
    position: int | str = "last"

    def __post_init__(self) -> None:
        component = checked_component(self.component)
        object.__setattr__(self, "layer", checked_count(self.layer, "A site's layer", least=0))
        if self.unit is not None:
            object.__setattr__(self, "unit", checked_count(self.unit, "A site's unit", least=0))
        component.check_site(self.layer, self.unit)
        if is_whole_number(self.position):
            object.__setattr__(self, "position", int(self.position))
        elif not isinstance(self.position, str) or self.position not in POSITION_NAMES:
            raise InputError(
                f"There is no position {self.position!r}. Give a token's index, or one of {', '.join(POSITION_NAMES)}."
            )

    @property
    def units(self) -> list[int] | None:
        return None if self.unit is None else [self.unit]

    def at(self, position: int | str) -> "Site":
        """The same site at other tokens, such as `"subject"` or `"all"`."""
        return replace(self, position=position)

    def __str__(self) -> str:
        if self.unit is None:
            return f"L{self.layer} {self.component}"
        component = component_of(self.component)
        return f"L{self.layer}{component.letter}{self.unit}{component.suffix}"

    def __repr__(self) -> str:
        return str(self) if self.position == "last" else f"{self}@{self.position}"


def names_of(sites: Sequence[Site]) -> list[str]:
    """The names of sites that stand side by side, without their positions."""
    return [f"{site}{tag}" for site, tag in zip(sites, tags_of(sites), strict=True)]


def tags_of(sites: Sequence[Site]) -> list[str]:
    """What must follow each site's name: nothing, unless another dictionary of its block is among them."""
    components = [component_of(site.component) for site in sites]
    places = [(site.layer, component.noun) for site, component in zip(sites, components, strict=True)]
    n_alike = Counter(place for place, _ in set(zip(places, components, strict=True)))
    return [f" ({own.tag})" if n_alike[place] > 1 else "" for place, own in zip(places, components, strict=True)]


def heads_that_share(layer: int, unit: int, group_size: int) -> str:
    """Those that read one key-value head."""
    return f"{Site('head', layer, unit * group_size)} to {Site('head', layer, (unit + 1) * group_size - 1)}"


def position_order(position: int | str) -> tuple[int, int]:
    """A sort key that follows the text: indices from the start, the subject, indices from the end, then the rest."""
    if isinstance(position, int):
        return (0 if position >= 0 else 2), position
    return (3 if position in ("last", "all") else 1), POSITION_NAMES.index(position)


def checked_component(name: object) -> Component:
    if not isinstance(name, Component) and not (isinstance(name, str) and name in COMPONENTS):
        raise InputError(f"There is no component {name!r}. Choose from {', '.join(COMPONENTS)}, or give a Features.")
    return component_of(name)


def component_of(component: str | Component) -> Component:
    """The model's own components go by their names, and a dictionary's features stand for themselves."""
    return COMPONENTS[component] if isinstance(component, str) else component


def base_of(component: str | Component) -> str:
    """The model's own component that this one is read from: itself, unless it is a dictionary's features."""
    return component if isinstance(component, str) else _NAME_OF_HOOK[component.hook]


def hook_name(component: str | Component, block: int) -> str:
    return f"blocks.{block}.{component_of(component).hook}"


def resid_post(block: int) -> str:
    return hook_name("resid_post", block)


def stream_site(depth: int) -> str:
    """The residual stream after `depth` blocks."""
    return resid_post(depth - 1) if depth else EMBEDDING


def residual_sites(n_layers: int) -> list[str]:
    """The sites that every cache holds, in order of depth."""
    return [EMBEDDING, *map(resid_post, range(n_layers)), FINAL_NORM]


def block_of(site: str) -> int | None:
    """The block whose work `site` shows; `None` for the embedding and the final norm."""
    match = re.match(r"blocks\.(\d+)\.", site)
    return int(match[1]) if match and site != EMBEDDING else None


def kind_of(site: str) -> str:
    """The site without its block, such as `resid_post` or `mlp_out`."""
    if site in (EMBEDDING, FINAL_NORM):
        return "embedding" if site == EMBEDDING else "final_norm"
    return re.sub(r"^blocks\.\d+\.", "", site).replace("hook_", "")


def hf_index(site: str, n_layers: int) -> int | None:
    """The site's place in transformers' `hidden_states`, which leaves out the last block's raw output."""
    block = block_of(site)
    if block is None:
        return {EMBEDDING: 0, FINAL_NORM: n_layers}.get(site)
    return block + 1 if site == resid_post(block) and block < n_layers - 1 else None


def is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_index(value: Any, size: int, what: str) -> int:
    """`value` as a layer, head or neuron number below `size`."""
    if not is_whole_number(value) or not 0 <= value < size:
        raise InputError(f"There is no {what} {value!r} in this model. Give a whole number from 0 to {size - 1}.")
    return int(value)


def checked_layers(layers: object, n_layers: int) -> list[int]:
    """One block, several or `"all"`, as an ascending list."""
    if isinstance(layers, str) and layers == "all":
        return list(range(n_layers))
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    listed = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    if not listed:
        raise InputError("layers is empty. Give a block number, a list of them, or 'all'.")
    return sorted({checked_index(layer, n_layers, "layer") for layer in listed})
