"""The fast path: every distinct token of a batch is computed once.

The model sees one flat sequence, the nodes of the prompts' token tree, so no matrix product is spent on padding
or on a shared beginning. Only attention needs to know which tokens belong together. For the length of a call we
stand in for each block's attention, using its own projections: a token attends to the one copy of the prefix and
to its own row, so the cost is linear in the size of the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from metalocus.backends.backend import Backend, Hook, forwards_replaced
from metalocus.engine.readout import Step, attention_mass, keep_states
from metalocus.sites import FINAL_NORM, resid_post
from metalocus.text.render import Tokens

Heads = Float[Tensor, "token head d_head"]
Keys = Float[Tensor, "kv_head row pos d_head"]
Rotation = tuple[Tensor, ...]
Attend = Callable[[int, Heads, Heads, Heads], Heads]


class TreePass:
    """A `Pass` for the bridges that `paths.py` allows. `room` is the number of tokens that may follow."""

    def __init__(
        self,
        backend: Backend,
        prompts: Sequence[Tokens],
        *,
        prefix: "TreePass | None",
        shared: int,
        sites: Sequence[str],
        attention: bool,
        room: int,
        budget: int,
    ) -> None:
        self.backend, self.prefix, self.shared, self.sites, self.budget = backend, prefix, shared, sites, budget
        self.softcap = getattr(backend.config, "attn_logit_softcapping", None)
        nodes, paths = _grow([prompt[shared:] for prompt in prompts])
        tokens, node_row, node_pos = self._tensor(nodes).T
        path = self._tensor(paths)
        self.lengths = self._tensor([len(prompt) - shared for prompt in prompts])
        self.width = self.filled = paths.shape[1]
        self.columns = torch.arange(self.width + room, device=backend.device)
        self.keys: dict[int, Keys] = {}
        self.values: dict[int, Keys] = {}
        self.last_rotation: dict[int, Rotation] = {}
        hidden = _bias(self.columns[: self.width, None] < self.columns[: self.width])
        last = path[:, -1]
        masses = []

        def rotation(layer: int, given: Rotation) -> Rotation:
            self.last_rotation[layer] = tuple(_take(part, last) for part in given)
            return given

        def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
            for store, new in ((self.keys, k), (self.values, v)):
                store[layer] = new.new_zeros(new.shape[1], len(prompts), self.width + room, new.shape[2])
                store[layer][:, :, : self.width] = rearrange(_take(new, path), "row pos kv d -> kv row pos d")
            keys, values = self.keys[layer][:, :, : self.width], self.values[layer][:, :, : self.width]
            z, pattern = self._mix(layer, _take(q, path), keys, values, hidden)
            if attention:
                masses.append(attention_mass(pattern).to(backend.device))
            return _pick(z, node_row, node_pos)

        self.first = self._run(tokens, node_pos + shared, last, attend, rotation)
        self.mass = rearrange(masses, "layer two kv row g pos -> two row layer (kv g) pos") if attention else None

    def advance(self, rows: Int[Tensor, " live"], tokens: Int[Tensor, " live"]) -> Step:
        column, self.filled = self.filled, self.filled + 1
        columns = self.columns[: self.filled]
        hidden = _bias((columns >= self.lengths[:, None]) & (columns < self.width))[:, None, None]

        def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
            keys, values = self.keys[layer][:, :, : self.filled], self.values[layer][:, :, : self.filled]
            live = rows.to(q.device)
            keys[:, live, column], values[:, live, column] = k.transpose(0, 1), v.transpose(0, 1)
            # A finished row keeps its place here, which is cheaper than moving everyone's keys.
            queries = q.new_zeros(len(self.lengths), *q.shape[1:]).index_copy_(0, live, q)
            return _pick(self._mix(layer, queries[:, None], keys, values, hidden)[0], live, torch.zeros_like(live))

        positions = self.shared + self.lengths[rows] + column - self.width
        return self._run(tokens, positions, torch.arange(len(rows), device=rows.device), attend)

    def branch(
        self, rows: Int[np.ndarray, " leaf"], layers: Int[np.ndarray, " leaf"], states: Float[Tensor, "leaf d_model"]
    ) -> Iterator[Float[Tensor, "some vocab"]]:
        size = max(1, self.budget // 8)  # each leaf ends as a row of logits
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            yield self._leaves(rows[part], layers[part], states[part])

    def _leaves(self, rows: np.ndarray, layers: np.ndarray, states: Tensor) -> Float[Tensor, "leaf vocab"]:
        """A leaf joins the sequence after its block, so it pays for the later blocks alone.

        The model needs some input to start from: that is token 0, which stays and is never read.
        """
        used, owners = np.unique(np.append(rows[0], rows), return_inverse=True)
        slots = np.zeros_like(owners)
        for number in range(len(used)):
            slots[owners == number] = np.arange((owners == number).sum())
        depth = np.maximum.accumulate(slots) + 1
        source, owner, slot = self._tensor(used), self._tensor(owners), self._tensor(slots)
        hidden = _bias(self.columns[: self.width] >= self.lengths[source, None] - 1)[:, None, None]

        def rotation(layer: int, _given: Rotation) -> Rotation:
            live = source[owner[: 1 + np.searchsorted(layers, layer)]]
            return tuple(_take(part, live) for part in self.last_rotation[layer])

        def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
            n = len(q)
            if n == 1:
                return q
            place = owner[:n].to(q.device), slot[:n].to(q.device)
            q, k, v = (x.new_zeros(len(used), depth[n - 1], *x.shape[1:]).index_put_(place, x) for x in (q, k, v))
            keys, values = (store[layer][:, source.to(q.device), : self.width] for store in (self.keys, self.values))
            return _pick(self._mix(layer, q, keys, values, hidden, own=(k, v))[0], *place)

        def join(layer: int, resid: Tensor) -> Tensor:
            start, stop = np.searchsorted(layers, [layer, layer + 1])
            return torch.cat([resid, states[None, start:stop].to(resid)], dim=1)

        joins: list[tuple[str, Hook]] = [(resid_post(layer), partial(join, layer)) for layer in np.unique(layers)]
        start = owner[:1] * 0
        return self._forward(start, start, attend, rotation, joins)[1:]

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Tensor,
        attend: Attend,
        rotation: Callable[[int, Rotation], Rotation] = lambda _layer, given: given,
    ) -> Step:
        states: dict[str, Tensor] = {}
        hooks = keep_states(self.sites, states, len(tokens), read)
        hooks.append((FINAL_NORM, lambda normed: normed[:, read.to(normed.device)]))
        return Step(self._forward(tokens, positions, attend, rotation, hooks), states)

    def _forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rotation: Callable[[int, Rotation], Rotation],
        hooks: list[tuple[str, Hook]],
    ) -> Float[Tensor, "read vocab"]:
        model, d_head = self.backend.model, self.backend.model.cfg.d_head

        def attention(layer: int, attn: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
            x = args[0] if args else kwargs["hidden_states"]
            q, k, v = (project(x).reshape(x.shape[1], -1, d_head) for project in (attn.q, attn.k, attn.v))
            if "q_norm" in attn.submodules:
                q, k = attn.q_norm(q[None])[0], attn.k_norm(k[None])[0]
            if given := kwargs.get("position_embeddings"):
                cos, sin = rotation(layer, tuple(part[0, :, None] for part in given))
                q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
            z = attend(layer, q * getattr(attn.original_component, "scaling", d_head**-0.5), k, v)
            return attn.hook_out(attn.o(z.reshape(1, x.shape[1], -1))), None

        stand_ins: dict[nn.Module, Callable[..., Any]] = {
            block.attn: partial(attention, layer, block.attn) for layer, block in enumerate(model.blocks)
        }
        unused_mask = torch.zeros(1, 1, 1, 1, dtype=self.backend.dtype, device=tokens.device)
        with forwards_replaced(stand_ins), self.backend.hooked(hooks):
            logits = model(
                tokens[None],
                position_ids=positions[None],
                attention_mask=unused_mask,
                use_cache=False,
                output_attentions=False,
            )
        return logits.reshape(-1, logits.shape[-1]).to(tokens.device)

    def _mix(
        self,
        layer: int,
        queries: Float[Tensor, "row query head d_head"],
        keys: Keys,
        values: Keys,
        hidden: Float[Tensor, "... pos"],
        own: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Float[Tensor, "kv_head row group query d_head"], Float[Tensor, "kv_head row group query key"]]:
        """Attend to the prefix, to what is not `hidden` of the row, and to the query's `own` key and value."""
        q = rearrange(queries, "row query (kv g) d -> kv row g query d", kv=len(keys)).contiguous()
        shape = (*q.shape[:-1], -1)
        scores = [(q.flatten(2, 3) @ keys.mT).view(shape)]
        if self.prefix is not None:
            scores.insert(0, (q.flatten(1, 3) @ self.prefix.keys[layer][:, 0, : self.shared].mT).view(shape))
        if own is not None:
            own_key, own_value = (rearrange(x, "row query kv d -> kv row 1 query d") for x in own)
            scores.append((q * own_key).sum(-1, keepdim=True))
        joined = torch.cat(scores, dim=-1).float()
        if self.softcap:
            joined.div_(self.softcap).tanh_().mul_(self.softcap)
        row = slice(self.shared, self.shared + keys.shape[2])
        joined[..., row] += hidden.to(q.device)
        pattern = joined.softmax(-1)
        weights = pattern.to(q.dtype)
        z = (weights.flatten(2, 3)[..., row] @ values).view(shape)
        if self.prefix is not None:
            before = self.prefix.values[layer][:, 0, : self.shared]
            z.flatten(1, 3).baddbmm_(weights.flatten(1, 3)[..., : self.shared], before)
        if own is not None:
            z.addcmul_(weights[..., -1:], own_value)
        return z, pattern

    def _tensor(self, values: Any) -> Int[Tensor, "..."]:
        return torch.as_tensor(values, dtype=torch.long, device=self.backend.device)


def _grow(prompts: Sequence[Tokens]) -> tuple[list[tuple[int, int, int]], Int[np.ndarray, "row pos"]]:
    """The tree's nodes as (token, a row that holds it, position), and each row's nodes, padded with its last."""
    children: dict[tuple[int, int], int] = {}
    nodes: list[tuple[int, int, int]] = []
    paths = np.empty((len(prompts), max(map(len, prompts))), dtype=np.int64)
    for row, prompt in enumerate(prompts):
        node = -1
        for position, token in enumerate(prompt.tolist()):
            node = children.setdefault((node, token), len(nodes))
            if node == len(nodes):
                nodes.append((token, row, position))
            paths[row, position:] = node
    return nodes, paths


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index.flatten().to(tensor.device)).unflatten(0, index.shape)


def _pick(z: Float[Tensor, "kv_head row group query d_head"], rows: Tensor, queries: Tensor) -> Heads:
    return z.permute(1, 3, 0, 2, 4)[rows.to(z.device), queries.to(z.device)].flatten(1, 2)


def _bias(hidden: Tensor) -> Tensor:
    return torch.where(hidden, -torch.inf, 0.0)


def _rotate(x: Heads, cos: Tensor, sin: Tensor) -> Heads:
    """Rotary embedding of the leading dimensions, as many as `cos` has."""
    width, half = cos.shape[-1], cos.shape[-1] // 2
    out = x[..., :width] * cos
    out[..., :half].addcmul_(x[..., half:width], sin[..., :half], value=-1)
    out[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return out if width == x.shape[-1] else torch.cat([out, x[..., width:]], dim=-1)
