"""Running a `TransformerBridge`: whole, or as its embedding, its blocks and its head, one at a time."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from metalocus.backends.changes import Changes, attributes
from metalocus.backends.families import has_recurrent_state
from metalocus.backends.projection import Projection
from metalocus.backends.takeover import Attend, Takeover
from metalocus.sites import COMPONENTS


class _AllBlocksCalled(Exception):
    """Ends a forward pass that was run only to see what the blocks are given."""


@dataclass(frozen=True)
class BlockCall:
    """What the model hands a block beside the residual, such as each token's rotation."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    n_tokens: int

    def of(self, tokens: slice | Int[Tensor, " chosen"]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same arguments for some of the tokens."""
        if isinstance(tokens, slice) and tokens == slice(self.n_tokens):
            return self.args, self.kwargs

        def cut(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            if isinstance(value, dict):
                return {name: cut(part) for name, part in value.items()}
            if isinstance(value, Tensor) and value.shape[:2] == (1, self.n_tokens):
                return value[:, tokens]
            return value[tokens] if isinstance(value, Tensor) and value.shape == (self.n_tokens,) else value

        return cut(self.args), cut(self.kwargs)


class BridgeDriver:
    """The ways in which the engine runs a bridge."""

    def __init__(self, model: Any, changes: Changes, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype, self._changes = model, device, dtype, changes
        self.core, self.blocks = model.original_model, list(model.blocks)
        self.can_rewind = not has_recurrent_state(self.core.config)
        """Whether a key-value cache can be cut back to an earlier token."""

    def forward(self, tokens: Int[Tensor, "row pos"], past: Any, start: int) -> Float[Tensor, "row new vocab"]:
        """The model's own pass over the tokens from `start` on. `past` holds those before, and gains these."""
        cache = {"use_cache": False} if past is None else {"use_cache": True, "past_key_values": past}
        return self.model(tokens[:, start:], attention_mask=torch.ones_like(tokens), output_attentions=False, **cache)

    def empty_cache(self, rows: int) -> Any:
        from transformers import DynamicCache

        # Without a config, sliding-window layers keep every token, so that they can be cut back.
        return DynamicCache() if self.can_rewind else DynamicCache(config=self.core.config)

    def fork_cache(self, past: Any, rows: Int[Tensor, " row"], length: int) -> Any:
        """A key-value cache with the first `length` tokens of these rows. One that cannot rewind is used up."""
        if not self.can_rewind:
            past.reorder_cache(rows)
            return past
        fork = self.empty_cache(len(rows))
        for number, layer in enumerate(past.layers):
            fork.update(*(x[rows.to(x.device), :, :length] for x in (layer.keys, layer.values)), number)
        return fork

    def attending(self, attend: Attend) -> AbstractContextManager[None]:
        """Within it, `attend` decides which tokens attend to which, in `flat_forward` and `block`."""
        return self._takeover.attending(attend)

    def flat_forward(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """The model's own pass over tokens of many texts, given as one sequence."""
        unwanted = {"use_cache": False, "output_attentions": False}
        output = self.core(tokens[None], position_ids=positions[None], attention_mask=self._unused_mask, **unwanted)
        return output.logits[0].to(self.device)

    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> tuple[Float[Tensor, "token d_model"], list[BlockCall]]:
        """What enters the first block, and each block's other arguments."""
        calls, embedded = list[BlockCall](), []

        def record(*args: Any, **kwargs: Any) -> Any:
            resid, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
            embedded.append(resid)
            calls.append(BlockCall(args, kwargs, len(tokens)))
            if len(calls) == len(self.blocks):
                raise _AllBlocksCalled
            return _as_block_output(embedded[0][0])

        with self._changes.made(attributes("forward", dict.fromkeys(self.blocks, record))), suppress(_AllBlocksCalled):
            self.flat_forward(tokens, positions)
        return embedded[0][0], calls

    def block(
        self, layer: int, resid: Float[Tensor, "chosen d_model"], call: BlockCall, tokens: slice | Tensor
    ) -> Float[Tensor, "chosen d_model"]:
        """One block on some of the embedded `tokens`."""
        args, kwargs = call.of(tokens)
        output = self.blocks[layer](resid[None], *args, **kwargs)
        return (output if isinstance(output, Tensor) else output[0])[0]

    def unembed(
        self, resid: Float[Tensor, "row d_model"], columns: Int[Tensor, "row column"] | None = None
    ) -> Float[Tensor, "row logit"]:
        """All that the model does after its last block, soft caps and scales included; or only some `columns`."""
        head = self.model.unembed.original_component
        is_plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter and not head.weight.is_meta
        narrowed = columns is not None and is_plain
        changes = attributes("_modules", {self._block_list: {"0": _Given(_as_block_output(resid), self.blocks[-1])}})
        changes += attributes("forward", {head: partial(_some_logits, head, columns)}) if narrowed else []
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._changes.made(changes):
            logits = self.core(token, attention_mask=token + 1, use_cache=False, output_attentions=False).logits
        logits = logits.reshape(len(resid), -1).to(self.device)
        return logits if columns is None or narrowed else logits.gather(1, columns)

    def projection(self, component: str, layer: int) -> Projection:
        block = self.blocks[layer]
        output = str(COMPONENTS[component].projected_to)
        linear, norm = block.attn.o if output == "attn_out" else block.mlp.out, closing_norm(block, output)
        after = getattr(block, norm) if norm else None
        scale = getattr(block, "residual_contribution_scale", 1.0)
        return Projection.of_module(linear.original_component, after, scale)

    def width_entering_attention(self, component: str, layer: int) -> int | None:
        """Of what the block's projection to queries, keys or values gives, if it has one."""
        projection = self.blocks[layer].attn.submodules.get(COMPONENTS[component].hook.removeprefix("attn.hook_"))
        return getattr(getattr(projection, "original_component", None), "out_features", None)

    def unembedding(self) -> Float[Tensor, "vocab d_model"]:
        return Projection.of_module(self.model.unembed.original_component, None, 1.0).weight(self.device, self.dtype).T

    @cached_property
    def _takeover(self) -> Takeover:
        return Takeover(self.model, self._changes)

    @cached_property
    def _unused_mask(self) -> Float[Tensor, "1 1 1 1"]:
        """A mask of four dimensions passes through untouched, so that none of size token × token is built."""
        return torch.zeros(1, 1, 1, 1, dtype=self.dtype, device=self.device)

    @cached_property
    def _block_list(self) -> nn.Module:
        lists = (module for module in self.core.modules() if isinstance(module, nn.ModuleList))
        return next(module for module in lists if self.blocks[0] in module)


def closing_norm(block: Any, output: str) -> str | None:
    """The name of the norm that gives a block's `attn_out` or `mlp_out`, if one does.

    That is `ln1_post` or `ln2_post`, except that TransformerLens 3 calls OLMo 2's `ln1` and `ln2`.
    """
    module = str(block.hook_aliases.get(f"hook_{output}")).partition(".")[0]
    return module if module.startswith("ln") and module in block.submodules else None


class _Given(nn.Module):
    """Stands for all of a model's blocks, and answers with a given output."""

    def __init__(self, output: Tensor, block: nn.Module) -> None:
        super().__init__()
        self.output, self.like = output, [block]  # in a list, so that it is no submodule

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.like[0], name)


def _as_block_output(resid: Float[Tensor, "token d_model"]) -> Float[Tensor, "1 1 token d_model"]:
    """Some families use a block's output as it is, and others its first member. This serves as both."""
    return resid[None, None]


def _some_logits(head: nn.Linear, columns: Any, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "1 row column"]:
    columns = columns.to(head.weight.device)
    rows = normed.reshape(len(columns), 1, -1).to(columns.device)
    logits = (rows.float() * head.weight[columns].float()).sum(-1)
    return (logits if head.bias is None else logits + head.bias[columns])[None]
