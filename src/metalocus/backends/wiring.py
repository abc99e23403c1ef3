"""How a model's parts write to the residual stream and read from it, which is all that an edge needs to know.

What is read here of a model's layout is only a guess for a family that no test has met. `intervene/edge_runs.py` checks
it on the model itself before anything is measured.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.bridge import closing_norm
from metalocus.backends.changes import changes_of
from metalocus.backends.devices import to_device
from metalocus.backends.norms import Norm
from metalocus.backends.projection import Projection
from metalocus.errors import ModelError
from metalocus.sites import EMBEDDING, hook_name

HEAD_INPUTS = {"query": "q", "key": "k", "value": "v"}
Stream = Float[Tensor, "token d_model"]
ByUnit = Float[Tensor, "unit token d_model"]
HeadWeights = Callable[[], Float[Tensor, "head d_head d_model"]]


@dataclass(frozen=True, eq=False)
class Reader:
    """One block's queries, keys, values or MLP, or the logits. Each unit of it is a receiver of edges.

    Its hook shows the stream after a `norm` and a projection, where it has them. The model computes that from one
    stream for all heads. So an edge into one head is patched at the hook, by what it would have changed there.
    """

    component: str
    """The first of the model's components that a change to what it reads can reach."""
    layer: int
    hook: str
    n_units: int = 1
    norm: Norm | None = None
    weights: HeadWeights | None = None

    def change(self, stream: Stream | None, added: ByUnit, units: Sequence[int]) -> Float[Tensor, "token unit width"]:
        """How its hook changes if each of these units reads the stream with something added. Only a norm needs it."""
        if self.norm is not None:
            assert stream is not None
            added = self.norm.gain * (_normalised(self.norm, stream + added) - _normalised(self.norm, stream))
        if self.weights is not None:
            added = added @ _of_heads(self.weights, units, added.device).mT
        return added.transpose(0, 1)

    def gradient(self, stream: Stream | None, at_hook: Float[Tensor, "token width"], units: Sequence[int]) -> ByUnit:
        """A gradient at its hook, taken back to the stream that each of these units reads."""
        by_unit = at_hook.float().unflatten(1, (self.n_units, -1)).transpose(0, 1)
        if self.weights is not None:
            by_unit = _some(by_unit, units) @ _of_heads(self.weights, units, at_hook.device)
        if self.norm is None:
            return by_unit
        assert stream is not None
        normalised, gained = _normalised(self.norm, stream), self.norm.centred(by_unit * self.norm.gain)
        along = (gained * normalised).mean(-1, keepdim=True)  # the norm undoes any change of the stream's length
        return (gained - along * normalised) / self.norm.scale(stream)


class HeadOutputs:
    """What each of one block's heads adds to the stream.

    Where a norm follows the heads' sum, each head's part gets the norm's gain and is divided by the scale of that sum
    in the same run. The parts then add up to the block's attention output.
    """

    def __init__(self, backend: Backend, layer: int) -> None:
        self._backend, self._projection = backend, backend.driver.projection("head", layer)
        self._norm = None if self._projection.norm is None else Norm(self._projection.norm, backend)
        self._weights = partial(_output_weights, self._projection, backend)

    def difference(
        self, one: Float[Tensor, "token width"], other: Float[Tensor, "token width"], heads: Sequence[int]
    ) -> ByUnit:
        """These heads' parts in one run minus those in another, from all heads' activations in each."""
        if self._norm is None:
            return self._projection.scale * self._projected(one.float() - other.float(), heads)
        return self._projection.scale * (self._normed(one, heads, self._norm) - self._normed(other, heads, self._norm))

    def _projected(self, activation: Float[Tensor, "token width"], heads: Sequence[int]) -> ByUnit:
        by_head = activation.float().unflatten(1, (self._backend.n_heads, -1)).transpose(0, 1)
        return _some(by_head, heads) @ _of_heads(self._weights, heads, activation.device)

    def _normed(self, activation: Float[Tensor, "token width"], heads: Sequence[int], norm: Norm) -> ByUnit:
        parts = self._projected(activation, range(self._backend.n_heads)) + self._bias / self._backend.n_heads
        return norm.gain * norm.centred(_some(parts, heads)) / norm.scale(parts.sum(0))

    @cached_property
    def _bias(self) -> Float[Tensor, "1 d_model"]:
        backend = self._backend
        nothing = torch.zeros(1, self._projection.width, dtype=backend.dtype, device=backend.device)
        return self._projection.linear(nothing).float().to(backend.device)


class Wiring:
    """A model's readers, in the order in which it runs them, and its heads' outputs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.is_parallel = bool(getattr(backend.model.cfg, "parallel_attn_mlp", False))
        """Whether a block's MLP reads the same stream as its heads, and so does not see them."""
        self.has_mlps = not getattr(backend.model.cfg, "attn_only", False)
        self._check_edits()
        self._check_blocks()
        last = backend.n_layers - 1
        with backend.evaluating():
            self.heads = [HeadOutputs(backend, layer) for layer in range(backend.n_layers)]
            self.readers = [reader for layer in range(backend.n_layers) for reader in self._readers(layer)]
        self.readers.append(Reader("resid_post", last, hook_name("resid_post", last)))
        if lacking := [reader.hook for reader in self.readers if reader.hook not in backend.points]:
            raise self.undefined(f"it has no hook named {lacking[0]}")

    @contextmanager
    def shown(self) -> Iterator[None]:
        """The model, with a hook at every reader. A `HookedTransformer` passes its MLPs' by unless it is told."""
        model = self.backend.model
        with changes_of(model).made([] if self.backend.is_bridge else [(vars(model.cfg), "use_hook_mlp_in", True)]):
            yield

    def undefined(self, reason: str) -> ModelError:
        return ModelError(
            f"The edges of {self.backend.name} are not defined: {reason}. Edges need a model whose residual stream is "
            "the sum of the embedding and of what each head and MLP writes. trace works on any model."
        )

    def _check_edits(self) -> None:
        for function in self.backend.functions:
            senders = [hook_name(component, function.site.layer) for component in ("head", "neuron", "mlp_out")]
            if function.hook not in (EMBEDDING, *senders):
                raise self.undefined(
                    f"it is edited at {function.site!r}, which lies between the senders and the receivers. It may be "
                    "edited at the embedding, or at heads, neurons or MLP outputs"
                )

    def _check_blocks(self) -> None:
        parts = ["head", *HEAD_INPUTS, *["mlp_out"] * self.has_mlps]
        for layer in range(self.backend.n_layers):
            if lacking := [part for part in parts if not self.backend.has_component(part, layer)]:
                raise self.undefined(f"block {layer} has no hook for a {lacking[0]}, as in a hybrid model")

    def _readers(self, layer: int) -> Iterator[Reader]:
        backend, block = self.backend, self.backend.model.blocks[layer]
        norm = self._norm_before_heads(block)
        for component, letter in HEAD_INPUTS.items():
            n_units, weights = backend.n_units(component, layer), self._input_weights(block.attn, letter)
            yield Reader(component, layer, hook_name(component, layer), n_units, norm, weights)
        if not self.has_mlps:
            return
        if not backend.is_bridge:
            yield Reader("mlp_out", layer, f"blocks.{layer}.hook_mlp_in")
        elif "ln2" in block.submodules and closing_norm(block, "mlp_out") != "ln2":
            yield Reader("mlp_out", layer, f"blocks.{layer}.ln2.hook_in")
        else:  # it shares its heads' norm, as in GPT-J, or has none before it, as in OLMo 2
            yield Reader("mlp_out", layer, f"blocks.{layer}.mlp.hook_in", norm=norm if self.is_parallel else None)

    def _norm_before_heads(self, block: Any) -> Norm | None:
        if not self.backend.is_bridge:
            return Norm(block.ln1, self.backend) if self.backend.model.cfg.normalization_type else None
        has_one = "ln1" in block.submodules and closing_norm(block, "attn_out") != "ln1"
        return Norm(block.ln1.original_component, self.backend) if has_one else None

    def _input_weights(self, attention: Any, letter: str) -> HeadWeights:
        backend = self.backend
        if not backend.is_bridge:
            name = f"W_{letter.upper()}"
            is_grouped = letter != "q" and backend.n_kv_heads < backend.n_heads  # W_K then repeats each group's
            return lambda: getattr(attention, f"_{name}" if is_grouped else name).detach().mT
        linear = getattr(attention, letter).original_component
        is_adapted = linear in backend._adapted  # its own weight then lacks the adapter's part
        projection = (
            Projection(linear, backend.d_model, None, 1, None) if is_adapted else Projection.of_module(linear, None, 1)
        )
        return lambda: projection.weight(backend.device, backend.dtype).T.unflatten(0, (-1, backend.d_head))


def _output_weights(projection: Projection, backend: Backend) -> Float[Tensor, "head d_head d_model"]:
    return projection.weight(backend.device, backend.dtype).unflatten(0, (backend.n_heads, -1))


def _of_heads(weights: HeadWeights, heads: Sequence[int], device: torch.device) -> Float[Tensor, "head d_head d_model"]:
    return _some(weights(), heads).to(device).float()


def _some(by_unit: Tensor, units: Sequence[int]) -> Tensor:
    """Of ascending units. A stretch of them needs no copy."""
    if units[-1] - units[0] + 1 == len(units):
        return by_unit[units[0] : units[-1] + 1]
    return by_unit[to_device(units, by_unit.device)]


def _normalised(norm: Norm, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    return norm.centred(x) / norm.scale(x)
