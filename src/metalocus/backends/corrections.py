"""Where a bridge's forward pass is not that of the model it wraps, and what puts it right.

A bridge cuts a fused projection into q, k and v (or gate and up) when it boots, and never calls the fused layer again,
so an adapter on that layer has no effect. It also applies a soft cap wherever it finds the setting.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from metalocus.errors import ModelError, warn


def adapted_forwards(bridge: Any) -> dict[nn.Module, Callable[..., Tensor]]:
    """For each piece of a fused projection with an adapter, a forward that takes its share of the adapted output."""
    if type(bridge.original_model).__module__.startswith("peft."):
        raise ModelError(
            "This bridge was booted around PEFT's wrapper, so some of its hooks never fire. Load the PEFT model afresh "
            "and pass it to load_model(model, tokenizer=...)."
        )
    processed = bridge._weights_processed
    if processed and any(map(_is_unmerged_adapter, bridge.original_model.modules())):
        warn(
            "This bridge has folded weights and an unmerged adapter. If the adapter was there before "
            "enable_compatibility_mode(), it was not folded with them and the results are not your model's: use "
            "load_model(model, tokenizer=...), which merges it."
        )
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for name, fused, pieces in _fused_projections(bridge):
        if type(fused).__module__.startswith(("torch.", "transformers.")):
            continue
        if processed and hasattr(fused, "base_layer") and not _is_unmerged_adapter(fused):
            continue
        shares = _shares(fused, pieces, bridge.cfg)
        if shares is None:
            raise ModelError(
                f"{name} has an adapter that this bridge ignores, and its weights no longer match the pieces that the "
                "bridge cut from it. Load the PEFT model afresh and pass it to load_model(model, tokenizer=...), or "
                "boot the bridge from model.merge_and_unload()."
            )
        forwards |= {piece: partial(_share, fused, share) for piece, share in zip(pieces, shares, strict=True)}
    return forwards


def unused_soft_caps(core: nn.Module) -> list[nn.Module]:
    """Gemma 3's attention stores `attn_logit_softcapping`, which transformers never applies and a bridge does."""
    return [
        module
        for module in core.modules()
        if type(module).__name__ == "Gemma3Attention" and module.attn_logit_softcapping is not None
    ]


def _is_unmerged_adapter(module: Any) -> bool:
    return "base_layer" in module._modules and not (module.merged or module.disable_adapters)


def _fused_projections(bridge: Any) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    for number, block in enumerate(bridge.blocks):
        for part, component in block.submodules.items():
            if "split_qkv_matrix" in vars(component) and "qkv" in component._modules:
                fused, pieces = component.qkv, ["q", "k", "v"]
            elif "split_gate_up_matrix" in vars(component):
                fused, pieces = getattr(component.original_component, "gate_up_proj", None), ["gate", "in"]
            else:
                continue
            if (layer := getattr(fused, "original_component", fused)) is not None:
                linears = [_innermost(getattr(component, piece).original_component) for piece in pieces]
                yield f"The fused projection in blocks.{number}.{part}", layer, linears


def _innermost(layer: Any) -> nn.Module:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _shares(fused: Any, pieces: list[Any], cfg: Any) -> list[Int[Tensor, " d_out"]] | None:
    """Which of the fused layer's outputs each piece gives: one stretch each, or one in every group of heads."""
    widths = [len(piece.weight) for piece in pieces]
    is_conv1d = hasattr(_innermost(fused), "nf") or len(fused.weight) != sum(widths)
    weight = fused.weight.T if is_conv1d else fused.weight
    if weight.is_meta or weight.shape != (sum(widths), pieces[0].weight.shape[1]):
        return None
    sample = slice(None, None, max(1, weight.shape[1] // 16))  # of the inputs
    for groups in (1, cfg.n_key_value_heads or cfg.n_heads, cfg.n_heads):
        if any(width % groups for width in widths):
            continue
        outputs = torch.arange(sum(widths), device=weight.device).view(groups, -1)
        shares = [share.flatten() for share in outputs.split([width // groups for width in widths], dim=1)]
        if all(
            torch.equal(weight[:, sample][share], piece.weight[:, sample])
            for piece, share in zip(pieces, shares, strict=True)
        ):
            return shares
    return None


def _share(
    fused: nn.Module, outputs: Int[Tensor, " d_out"], x: Float[Tensor, "... d_in"]
) -> Float[Tensor, "... d_out"]:
    return fused(x)[..., outputs]
