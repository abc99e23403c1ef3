"""One face for a `TransformerBridge`, a `HookedTransformer`, and an edited model of either."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalocus.backends.bridge import BridgeDriver
from metalocus.backends.changes import Change, Hook, attributes, changes_of, forward_hooks
from metalocus.backends.checkpoints import check_decoder_only
from metalocus.backends.corrections import adapted_forwards, unused_soft_caps
from metalocus.backends.edited import EditedModel
from metalocus.backends.families import check_bridge_is_right
from metalocus.backends.hooked import HookedDriver
from metalocus.backends.kernels import fast_forwards
from metalocus.backends.twin import check_not_trained_since
from metalocus.errors import InputError, ModelError
from metalocus.sites import COMPONENTS, Component, Site, base_of, checked_index, component_of, hook_name


class Backend:
    """What the engine needs to know about a user's model. Making one changes nothing."""

    def __init__(self, model: Any) -> None:
        self.functions = [function.afresh() for function in model.functions] if isinstance(model, EditedModel) else []
        """Those of an edited model. `model` is then the one that it was made from."""
        model = model.unedited if isinstance(model, EditedModel) else model
        classes = {cls.__name__ for cls in type(model).__mro__}
        self.is_bridge = "TransformerBridge" in classes
        if not self.is_bridge and "HookedTransformer" not in classes:
            raise ModelError(
                f"Expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}. "
                "Use metalocus.load_model(name), or load_model(model, tokenizer=...) for a transformers or PEFT model."
            )
        self._changes = changes_of(model)
        with self.held():  # another thread's call may have parts of the model replaced
            self._read(model)

    def _read(self, model: Any) -> None:
        if model.tokenizer is None:
            raise ModelError("The model has no tokenizer. Pass tokenizer= when you make it.")
        self.model = model
        self.tokenizer = model.tokenizer
        self.name = str(model.cfg.model_name)
        self.config = getattr(model.original_model, "config", None) if self.is_bridge else None
        self.family: str | None = getattr(self.config, "model_type", None)
        self.revision: str | None = getattr(self.config, "_commit_hash", None)
        if self.family is not None:
            check_decoder_only(self.config, self.name)
            check_bridge_is_right(self.family, self.name)
        elif getattr(model.cfg, "attention_dir", "causal") != "causal":
            raise ModelError(f"{self.name} has bidirectional attention. Use a decoder-only model.")
        self.n_layers: int = model.cfg.n_layers
        self.n_heads: int = model.cfg.n_heads
        is_ungrouped = not self.is_bridge and model.cfg.ungroup_grouped_query_attention
        self.n_kv_heads: int = self.n_heads if is_ungrouped else model.cfg.n_key_value_heads or self.n_heads
        self.d_head: int = model.cfg.d_head
        self.d_model: int = model.cfg.d_model
        self.d_vocab: int = model.cfg.d_vocab
        self.n_ctx: int = model.cfg.n_ctx
        self.core: nn.Module = model.original_model if self.is_bridge else model
        weight = next(model.embed.parameters())
        self.device = torch.device(model.cfg.device if weight.is_meta else weight.device)
        self.dtype = weight.dtype
        self.driver: BridgeDriver | HookedDriver = (
            BridgeDriver(model, self._changes, self.device, self.dtype) if self.is_bridge else HookedDriver(model)
        )
        self._evaluating = False
        self.is_in_a_function = False
        """A user's function may call parts of the model, and our hooks must then leave them alone."""
        self._widths: dict[tuple[str, int], int] = {}
        check_not_trained_since(model)
        self._adapted = adapted_forwards(model) if self.is_bridge else {}
        hooks = self._users_hooks()
        self.foreign_hooks = sorted(name for name, _ in hooks)
        """The modules that carry a forward hook of the user's."""
        self.users_code = (*(hook for _, hook in hooks), *self._users_other_code())
        self.runs_users_code = bool(self.users_code)

    @cached_property
    def points(self) -> dict[str, nn.Module]:
        return self.model.hook_dict

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        """Every module with its name. A bridge keeps the model that it wraps outside its own tree."""
        return {module: name for root in (self.core, self.model) for name, module in root.named_modules()}

    @property
    def end_ids(self) -> frozenset[int]:
        """Every end-of-text id that the model declares."""
        generation = getattr(self.core, "generation_config", None)
        declared = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, self.config, generation)]
        return frozenset(int(token) for value in declared if value is not None for token in np.ravel(value))

    @property
    def group_size(self) -> int:
        """How many heads share one key and value."""
        return self.n_heads // self.n_kv_heads

    @property
    def key_value_bytes(self) -> int:
        """Of one token's keys and values, in all blocks."""
        return 2 * self.n_kv_heads * self.d_head * self.n_layers * self.dtype.itemsize

    @cached_property
    def pattern_hooks(self) -> dict[int, str]:
        """By block, for those that have attention. A hybrid's other blocks have none."""
        names = {layer: f"blocks.{layer}.attn.hook_pattern" for layer in range(self.n_layers)}
        return {layer: name for layer, name in names.items() if name in self.points}

    def point(self, name: str) -> nn.Module:
        if name not in self.points:
            raise InputError(f"{self.name} has no hook named {name!r}. model.hook_dict lists the names.")
        return self.points[name]

    def n_units(self, component: str | Component, layer: int) -> int:
        """How many heads or neurons a block has; 1 for a component that is one vector."""
        return component_of(component).n_units(self, self.width(component, layer))

    def width(self, component: str | Component, layer: int) -> int:
        """How many numbers a token has there. `cfg.d_mlp` is wrong for some families."""
        component = base_of(component)
        if COMPONENTS[component].enters_attention:
            return getattr(self, str(COMPONENTS[component].counted_by)) * self.d_head
        if (component, layer) not in self._widths:
            is_projected = COMPONENTS[component].projected_to is not None
            self._widths[component, layer] = (
                self.driver.projection(component, layer).width if is_projected else self.d_model
            )
        return self._widths[component, layer]

    def has_component(self, component: str | Component, layer: int) -> bool:
        """A mixture of experts gives the neurons' name to its output, and so has none."""
        component = base_of(component)
        point, output = self.points.get(hook_name(component, layer)), COMPONENTS[component].projected_to
        if point is not None and COMPONENTS[component].enters_attention and isinstance(self.driver, BridgeDriver):
            return self.driver.width_entering_attention(component, layer) == self.width(component, layer)
        return point is not None and (output is None or point is not self.points.get(hook_name(output, layer)))

    def check_component(self, component: str | Component, layers: Iterable[int]) -> None:
        given, component = component_of(component), base_of(component)
        output = COMPONENTS[component].projected_to
        for layer in layers:
            if output and not self.has_component(component, layer):
                raise InputError(
                    f"Block {layer} of {self.name} has no single layer of {component}s, as in a mixture of experts "
                    f"or a hybrid model. Use other blocks, or {output!r}."
                )
            if COMPONENTS[component].enters_attention and not self.has_component(component, layer):
                raise InputError(
                    f"Block {layer} of {self.name} has no projection that gives just its heads' {component} vectors. "
                    "That happens where a block has no attention, where attention is latent, or where the projection "
                    "also gives a gate. Use other blocks, or another component such as 'head'."
                )
            self.point(hook_name(component, layer))
            given.check_width(self.width(component, layer), self.n_units(component, layer))

    def checked_site(self, site: object, what: str) -> Site:
        """A site that this model has. `what` names the argument that it came in."""
        if not isinstance(site, Site):
            raise InputError(f"{what} must be Sites, such as Site('head', 9, 6) or trace(...).top(3), not {site!r}.")
        if site.component in ("key", "value") and self.n_kv_heads <= (unit := site.unit or 0) < self.n_heads:
            raise InputError(
                f"There is no {site} in this model, because every {self.group_size} heads share one {site.component}. "
                f"That of head {unit} is {Site(site.component, site.layer, unit // self.group_size)}."
            )
        try:
            self.check_component(site.component, [checked_index(site.layer, self.n_layers, "layer")])
            checked_index(site.unit or 0, self.n_units(site.component, site.layer), str(site.component))
        except InputError as error:
            raise InputError(f"{site}: {error}") from None
        return site

    def width_of(self, site: Site) -> int:
        """How many numbers a token has at the site's unit, or in its whole component."""
        component, n_units = component_of(site.component), self.n_units(site.component, site.layer)
        unit_width = 1 if component.has_many_units else self.width(site.component, site.layer) // n_units
        return unit_width * (n_units if site.unit is None else 1)

    def check_finite(self, *tensors: Tensor) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise self.not_finite_error()

    def not_finite_error(self) -> Exception:
        if culprit := next((function for function in self.functions if function.gave_nan()), None):
            return culprit.nan_error()
        return ModelError(
            f"{self.name} gave NaN or infinite values in {self.dtype}, so nothing from this batch was kept. Load "
            "it with dtype='float32' (or 'bfloat16' in place of float16), and check its weights and any hooks."
        )

    def held(self) -> AbstractContextManager[None]:
        """The model for this thread alone. Any other waits its turn."""
        return self._changes.made()

    @contextmanager
    def hooked(self, hooks: Iterable[tuple[str, Hook]]) -> Iterator[None]:
        """Attach `hooks`, in order and after the user's own, and afterwards remove only these. Each must be called."""
        hooks = list(hooks)
        silent = {name for name, _ in hooks}

        def call(name: str, hook: Hook, activation: Tensor) -> Tensor | None:
            if self.is_in_a_function:
                return None
            silent.discard(name)
            return hook(activation)

        with self._changes.made(forward_hooks((self.point(name), partial(call, name, hook)) for name, hook in hooks)):
            yield
        if silent:
            raise InputError(f"The hook {min(silent)} is not called in this model's forward pass. Choose another site.")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model for this thread alone, without dropout, gradients or autocast. All is put back afterwards."""
        with self.held():
            if self._evaluating:
                yield
                return
            ordinary_tensors = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
            with ordinary_tensors, self._changes.made(self._for_evaluating):
                kind = self.device.type
                self._changes.at_exit(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
                self._changes.at_exit(partial(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind)))
                torch.set_grad_enabled(False)
                torch.set_autocast_enabled(kind, False)
                yield

    @cached_property
    def _for_evaluating(self) -> list[Change]:
        return [
            (vars(self), "_evaluating", True),
            *attributes("training", {module: False for module in self.modules if module.training}),
            *attributes("forward", fast_forwards(self.modules) | self._adapted),
            *attributes("attn_logit_softcapping", dict.fromkeys(unused_soft_caps(self.core))),
        ]

    def _users_hooks(self) -> list[tuple[str, Callable[..., Any]]]:
        return [
            (name, hook)
            for module, name in self.modules.items()
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not _is_plumbing(hook)
        ]

    def _users_other_code(self) -> list[Callable[..., Any]]:
        """Replaced forwards, and hooks on every module at once."""
        forwards = [vars(module)["forward"] for module in self.modules if "forward" in vars(module)]
        everywhere = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
        return [*(forward for forward in forwards if not _is_plumbing(forward)), *everywhere.values()]


def _is_plumbing(hook: Callable[..., Any]) -> bool:
    """Whether the libraries attached `hook` themselves, as a bridge does to relay one hook point to another."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if home == "transformer_lens.hook_points":  # add_hook's wrapper
        inner = inspect.getclosurevars(hook).nonlocals.get("hook")
        return getattr(inner, "__module__", None) == "transformer_lens.model_bridge.component_setup"
    return home.startswith(("transformer_lens.", "transformers.", "accelerate.", "metalocus."))
