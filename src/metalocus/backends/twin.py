"""A second set of modules around a user's weights, since booting a bridge rewrites the model that it is given."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from metalocus.backends.adapters import check_adapters_are_weights, merge_adapters
from metalocus.errors import InputError, ModelError, warn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# For each bridge that holds both shared weights and copies, the user's shared weights and their versions at loading.
_watched: weakref.WeakKeyDictionary[nn.Module, list[tuple[weakref.ref[Tensor], int]]] = weakref.WeakKeyDictionary()


class Twin:
    """`model` computes what the user's object does. It shares the weights' memory, and nothing else."""

    def __init__(self, given: nn.Module) -> None:
        *self._wrappers, self._source = _layers_of(given)
        self.model = _copy_of(self._source).eval()
        merge_adapters(self.model)
        embed, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if getattr(self.model.config, "tie_word_embeddings", False) and embed.weight is not head.weight:
            self.model.config.tie_word_embeddings = False
        self._modules = dict(self.model.named_modules())

    def convert(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        """Move or cast the weights, which copies them. Buffers are never narrowed: rotary frequencies need float32."""
        weights = list(self.model.parameters())
        changes = dtype not in (None, self.model.dtype) or (device and not all(_is_on(w, device) for w in weights))
        if not changes:
            return
        if getattr(self.model, "hf_device_map", None) or any(type(w) is not nn.Parameter for w in weights):
            raise InputError("A quantised model, or one with a device_map, stays as it is. Leave device and dtype out.")
        for weight in weights:
            weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                wider = torch.promote_types(buffer.dtype, dtype) if dtype and buffer.is_floating_point() else None
                setattr(module, name, buffer.to(device, wider))

    def hand_over(self, bridge: Any) -> None:
        """Give the booted bridge the user's hooks, and note which of its weights are still the user's."""
        self._carry_hooks(bridge)
        theirs = {_memory(weight): weight for weight in self._source.parameters() if not weight.is_inference()}
        ours = {_memory(weight) for weight in bridge.original_model.parameters() if weight.ndim > 1}
        if ours - theirs.keys():
            shared = {_memory(weight) for weight in bridge.original_model.parameters()} & theirs.keys()
            _watched[bridge] = [(weakref.ref(theirs[memory]), theirs[memory]._version) for memory in shared]

    def _carry_hooks(self, bridge: Any) -> None:
        sources = [*(("", wrapper) for wrapper in self._wrappers), *self._source.named_modules()]
        hooked = [(name, module) for name, module in sources if _own_hooks(module)]
        rewritten = [name for name, module in self._modules.items() if _has_own_forward(module)]
        if not hooked and not rewritten:
            return
        called = _modules_called(bridge)
        skips_blocks = any(block.attn not in called for block in bridge.blocks)
        for name in rewritten:
            if skips_blocks or self._modules[name] not in called:
                raise ModelError(
                    f"The forward of {name or 'the model'} was replaced by a function that TransformerLens cannot run "
                    "through. Restore it, and make the change with a hook on the model that load_model returns."
                )
        # A bridge has its own code for attention and for norms, in a component that takes the module's place.
        stand_ins = {module._modules.get("_original_component"): module for module in called}
        for name, source in hooked:
            module = self._modules.get(name)
            target = module if module in called or module is None else stand_ins.get(module)
            if target is None:
                raise ModelError(
                    f"{name} has a hook of yours, but TransformerLens never calls that module, so it would have no "
                    "effect. Remove it, and hook the model that load_model returns instead."
                )
            for key, hook in _own_hooks(source).items():
                if key in source._forward_hooks:
                    target.register_forward_hook(hook, with_kwargs=key in source._forward_hooks_with_kwargs)
                else:
                    target.register_forward_pre_hook(hook, with_kwargs=key in source._forward_pre_hooks_with_kwargs)
        if hooked:
            warn(
                f"Your hooks on {', '.join(name or 'the model' for name, _ in hooked[:3])} also run in the loaded "
                "model, which makes it slower. To leave them out, remove them and call load_model again."
            )


def check_not_trained_since(bridge: nn.Module) -> None:
    for reference, version in _watched.get(bridge, ()):
        if (weight := reference()) is not None and weight._version != version:
            raise ModelError(
                "The model that was given to load_model has been trained or edited since, and only some of its "
                "weights are shared with this one. Call load_model(model, tokenizer=...) again."
            )


def _layers_of(given: Any) -> list[Any]:
    """The wrappers of torch.compile, data parallelism and PEFT from the outside in, and then the transformers model."""
    from transformers import PreTrainedModel

    layers = [given]
    while not isinstance(model := layers[-1], PreTrainedModel):
        inner = [model._modules.get(name) for name in ("_orig_mod", "module", "base_model", "model")]
        if not type(model).__module__.startswith(("torch.", "peft.")) or all(module is None for module in inner):
            raise InputError(
                f"load_model takes a name, a folder, a transformers model or a PEFT model, not {type(model).__name__}. "
                "A TransformerLens model needs no loading: pass it straight to any function."
            )
        layers.append(next(module for module in inner if module is not None))
    check_adapters_are_weights(next((layer for layer in layers if hasattr(layer, "peft_config")), model))
    if any("_original_component" in module._modules for module in model.modules()):
        raise ModelError("A TransformerBridge has already rewritten this model. Pass that bridge, or load it afresh.")
    if model.get_output_embeddings() is None:
        raise ModelError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    if any(w.is_meta for w in model.parameters()) and not getattr(model, "hf_device_map", None):
        raise ModelError("The model's weights are on the meta device, so they hold no values. Load them first.")
    return layers


def _copy_of(model: Any) -> Any:
    from accelerate.utils import extract_model_from_parallel

    known: dict[int, Any] = {}  # deepcopy takes these as the copies that it has already made
    for weight in model.parameters():
        trainable = weight.is_floating_point() and not weight.is_inference()
        known[id(weight)] = nn.Parameter(weight.data, trainable) if type(weight) is nn.Parameter else weight
    for module in model.modules():
        tensors = (*vars(module).values(), *module._buffers.values())
        known |= {
            id(value): value.detach() for value in tensors if isinstance(value, Tensor) and id(value) not in known
        }
        known |= {id(vars(module)[kind]): OrderedDict() for kind in _HOOKS}
        if (offloaded := getattr(vars(module).get("_hf_hook"), "weights_map", None)) is not None:
            known[id(offloaded)] = offloaded
    twin = copy.deepcopy(model, known)
    for parent in list(twin.modules()):
        vars(parent).pop("_output_capturing_hooks_installed", None)  # transformers then installs its hooks anew
        if hasattr(vars(parent).get("forward"), "_torchdynamo_orig_callable"):  # it would run the user's own modules
            del parent.forward
        for name, child in list(parent.named_children()):
            if "_orig_mod" in child._modules:
                parent.add_module(name, child._orig_mod)
    return extract_model_from_parallel(twin, keep_fp32_wrapper=False)  # a trainer's autocast


def _own_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The forward hooks, but for those with which the libraries record outputs or keep gradients."""
    return {
        key: hook
        for key, hook in (module._forward_pre_hooks | module._forward_hooks).items()
        if not (getattr(hook, "__module__", None) or "").startswith(("transformers.", "peft.", "trl."))
    }


def _has_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_its_classes = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not is_its_classes and "_hf_hook" not in vars(module)


def _modules_called(bridge: Any) -> set[nn.Module]:
    called: set[nn.Module] = set()
    with ExitStack() as stack, torch.no_grad():
        for module in bridge.original_model.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        bridge(torch.zeros(1, 2, dtype=torch.long, device=bridge.cfg.device))
    return called


def _memory(weight: Tensor) -> int:
    return weight.untyped_storage().data_ptr() if type(weight) is nn.Parameter else id(weight)


def _is_on(weight: Tensor, device: torch.device) -> bool:
    return weight.device.type == device.type and device.index in (None, weight.device.index)
