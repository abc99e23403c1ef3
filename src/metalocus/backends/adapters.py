"""Merging PEFT adapters into a model of our own, wherever that gives what the adapter gave."""

import copy
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from metalocus.errors import ModelError

_LEAST_KEPT = 0.95  # of an adapter's change, after rounding to half precision


def check_adapters_are_weights(model: Any) -> None:
    """Some kinds of adapter work inside `PeftModel.forward`, which a bridge never calls."""
    configs = getattr(model, "peft_config", {})
    active = getattr(model, "active_adapters", None)
    for name, config in configs.items():
        if isinstance(active, list) and name not in active:
            continue
        kind = "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
        if config.is_prompt_learning or kind in ("activated LoRA", "ADAPTION_PROMPT", "XLORA", "POLY"):
            raise ModelError(
                f"The adapter {name!r} is {kind}, which adds virtual tokens or acts on some inputs only, so metalocus "
                "would measure the model without it. Use an adapter that changes weights, such as LoRA, or load "
                "the base model by its name. Prompt tuning and prefix tuning are not supported."
            )


def merge_adapters(parent: nn.Module) -> None:
    """Put a plain layer, with weights of its own, in the place of each adapted one. The old tensors are not written."""
    if "peft" not in sys.modules:
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    for name, layer in list(parent.named_children()):
        if isinstance(layer, ModulesToSaveWrapper):
            saved = [
                layer.modules_to_save[active] for active in layer.active_adapters if active in layer.modules_to_save
            ]
            layer = copy.deepcopy(saved[0]) if saved and not layer.disable_adapters else layer.original_module
        elif isinstance(layer, TrainableTokensWrapper):
            layer = layer.token_adapter
        if isinstance(layer, BaseTunerLayer):
            layer = _merged(layer)
        else:
            merge_adapters(layer)
        parent.add_module(name, layer)


def _merged(layer: Any) -> nn.Module:
    """The layer as a plain one, or still with its adapter where merging is impossible or would change its output."""
    weights = list(layer.get_base_layer().parameters())
    if any(type(w) is not nn.Parameter or w.is_meta or w.itemsize < 2 or not w.is_floating_point() for w in weights):
        return layer  # quantised, or kept on disk
    trial = copy.deepcopy(layer).float()
    probe = _probe(trial.get_base_layer())
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = None if probe is None else trial(probe)
        try:
            plain = _merge_in_place(trial)
        except (NotImplementedError, RuntimeError, ValueError):
            return copy.deepcopy(layer)
        agrees = expected is None or (plain(probe) - expected).norm() <= 1e-4 * expected.norm()
        if agrees and all(map(_survives_rounding, weights, plain.parameters())):
            return plain.to(weights[0].dtype)
    return copy.deepcopy(layer)


def _merge_in_place(layer: Any) -> nn.Module:
    """Follows PEFT's forward: a disabled adapter is taken out, and a layer that is merged takes no other adapter."""
    while hasattr(layer, "base_layer"):
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not layer.disable_adapters and not layer.merged:
            layer.merge()
        layer = layer.base_layer
    return layer


def _probe(base: Any) -> Tensor | None:
    """A few inputs on which to compare a layer before and after merging."""
    if isinstance(base, nn.Embedding):
        return torch.arange(min(16, base.num_embeddings), device=base.weight.device)[None]
    width = getattr(base, "in_features", None) or getattr(base, "nx", None)  # nx is Conv1D's
    if width is None:
        return None
    return torch.randn(1, 4, width, generator=torch.Generator().manual_seed(0)).to(base.weight.device)


def _survives_rounding(before: Tensor, merged: Tensor) -> bool:
    """In half precision, a change below a weight's last digit rounds back to the weight."""
    if before.itemsize >= 4:
        return True
    change, rounded_change = merged - before.float(), merged.to(before.dtype).float() - before.float()
    return bool((rounded_change * change).sum() >= _LEAST_KEPT * change.square().sum())
