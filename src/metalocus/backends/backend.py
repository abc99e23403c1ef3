"""One face for `TransformerBridge` and `HookedTransformer`, and temporary changes that are always undone."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalocus.backends.checkpoints import check_decoder_only
from metalocus.backends.corrections import adapted_forwards
from metalocus.backends.twin import check_not_trained_since
from metalocus.errors import InputError, ModelError
from metalocus.text.render import TextModel

Hook = Callable[[Tensor], Tensor | None]


class Backend:
    """What the engine needs to know about a user's model. Making one changes nothing."""

    def __init__(self, model: Any) -> None:
        classes = {cls.__name__ for cls in type(model).__mro__}
        self.is_bridge = "TransformerBridge" in classes
        if not self.is_bridge and "HookedTransformer" not in classes:
            raise ModelError(
                f"Expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}. "
                "Use metalocus.load_model(name), or load_model(model, tokenizer=...) for a transformers or PEFT model."
            )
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
        elif getattr(model.cfg, "attention_dir", "causal") != "causal":
            raise ModelError(f"{self.name} has bidirectional attention. Use a decoder-only model.")
        self.n_layers: int = model.cfg.n_layers
        self.n_heads: int = model.cfg.n_heads
        self.d_model: int = model.cfg.d_model
        self.n_ctx: int = model.cfg.n_ctx
        self.core: nn.Module = model.original_model if self.is_bridge else model
        weight = next(model.embed.parameters())
        self.device = torch.device(model.cfg.device if weight.is_meta else weight.device)
        self.dtype = weight.dtype
        check_not_trained_since(model)
        self._adapted = adapted_forwards(model) if self.is_bridge else {}

    @cached_property
    def points(self) -> dict[str, nn.Module]:
        return self.model.hook_dict

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        """Every module with its name. A bridge keeps the model that it wraps outside its own tree."""
        return {module: name for root in (self.core, self.model) for name, module in root.named_modules()}

    @property
    def text_model(self) -> TextModel:
        generation = getattr(self.core, "generation_config", None)
        declared = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, self.config, generation)]
        end_ids = {int(token) for value in declared if value is not None for token in np.ravel(value)}
        return TextModel(self.name, self.tokenizer, self.n_ctx, self.revision, frozenset(end_ids))

    def point(self, name: str) -> nn.Module:
        if name not in self.points:
            raise InputError(f"{self.name} has no hook named {name!r}. model.hook_dict lists the names.")
        return self.points[name]

    @cached_property
    def foreign_hooks(self) -> list[str]:
        """The modules that carry a forward hook of the user's."""
        return sorted(
            name
            for module, name in self.modules.items()
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not _is_plumbing(hook)
        )

    @contextmanager
    def hooked(self, hooks: Iterable[tuple[str, Hook]]) -> Iterator[None]:
        """Attach `hooks`, in order and after the user's own, and afterwards remove only these."""
        with ExitStack() as stack:
            for name, hook in hooks:
                stack.enter_context(self.point(name).register_forward_hook(lambda _m, _i, out, f=hook: f(out)))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients, with each module's own mode put back afterwards."""
        training = [module for module in self.modules if module.training]
        try:
            for module in training:
                module.__dict__["training"] = False
            with torch.no_grad(), forwards_replaced(self._adapted):
                yield
        finally:
            for module in training:
                module.__dict__["training"] = True


@contextmanager
def forwards_replaced(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Run modules through other functions for a while. A bridge's `setattr` would reach the module it wraps."""
    before = {module: module.__dict__.get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            module.__dict__["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            module.__dict__.pop("forward", None)
            if earlier is not None:
                module.__dict__["forward"] = earlier


def _is_plumbing(hook: Callable[..., Any]) -> bool:
    """Whether the libraries attached `hook` themselves, as a bridge does to relay one hook point to another."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if home == "transformer_lens.hook_points":  # add_hook's wrapper
        inner = inspect.getclosurevars(hook).nonlocals.get("hook")
        return getattr(inner, "__module__", None) == "transformer_lens.model_bridge.component_setup"
    return home.startswith(("transformer_lens.model_bridge", "transformers.", "accelerate."))
