"""One trip of some tokens through the blocks, as a flat sequence: no matrix product is spent on padding."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.attention import Projected
from metalocus.backends.backend import Backend
from metalocus.backends.bridge import BlockCall, BridgeDriver
from metalocus.engine.taps import Numbers, Taps
from metalocus.sites import FINAL_NORM, block_of, hook_name, kind_of, resid_post

Attend = Callable[[int, Projected], Float[Tensor, "token head d_head"]]
_STREAM_KINDS = ("embedding", "resid_pre", "resid_post", "final_norm")


@dataclass(frozen=True)
class Wave:
    tokens: Int[np.ndarray, " node"]
    positions: Int[np.ndarray, " node"]
    numbers: Numbers
    """What the taps call each node."""
    wanted: Int[np.ndarray, " wanted"]
    """The nodes whose last residual is needed, ascending."""
    joins: Int[np.ndarray, " node"] | None = None
    """The block before which each node enters, ascending. Without it, all start from their embedding."""
    entering: Callable[[int, slice], Float[Tensor, "node d_model"]] | None = None
    """The residuals with which some nodes enter a block."""


class _Attended(Exception):
    """Ends a block once its tokens have met."""


def run_wave(backend: Backend, wave: Wave, taps: Taps, attend: Attend) -> Float[Tensor, "wanted d_model"]:
    """The last block's output at the wanted nodes."""
    driver, device, n_layers = backend.driver, backend.device, backend.n_layers
    assert isinstance(driver, BridgeDriver)
    resid, calls = driver.embed(
        *(torch.as_tensor(x, dtype=torch.long, device=device) for x in (wave.tokens, wave.positions))
    )
    inner_hooks = defaultdict(list)
    for name in taps.names:
        if kind_of(name) not in _STREAM_KINDS:
            inner_hooks[block_of(name)].append(name)
    window = taps.over(wave.numbers)
    if wave.joins is not None:
        resid = resid[:0]

    for layer in range(0 if wave.joins is None else wave.joins[0], n_layers + 1):
        n_entered = len(resid) if wave.joins is None else int(wave.joins.searchsorted(layer, side="right"))
        if wave.entering and n_entered > len(resid):
            resid = torch.cat([resid, wave.entering(layer, slice(len(resid), n_entered)).to(resid)])
            window = taps.over(wave.numbers[:n_entered])
        if layer:
            resid = window.visit(resid_post(layer - 1), resid)
        if layer == n_layers:
            break
        resid = window.visit(hook_name("resid_pre", layer), resid)
        mix, wanted = partial(attend, layer), wave.wanted[wave.wanted < len(resid)]
        if layer == n_layers - 1 and 0 < 2 * len(wanted) <= len(resid):
            with backend.hooked(taps.over(wave.numbers[wanted]).hooks(inner_hooks[layer])):
                resid = _last_block(driver, resid, calls[layer], torch.as_tensor(wanted, device=resid.device), mix)
        else:
            with backend.hooked(window.hooks(inner_hooks[layer])):
                resid = driver.block(layer, resid, calls[layer], slice(len(resid)), mix)

    last = resid[torch.as_tensor(wave.wanted, device=resid.device)].to(device)
    if FINAL_NORM in taps.kept_hooks and len(last):
        with backend.hooked(taps.over(wave.numbers[wave.wanted]).hooks([FINAL_NORM])):
            driver.unembed(last, torch.zeros(len(last), 1, dtype=torch.long, device=device))
    return last


def _last_block(
    driver: BridgeDriver,
    resid: Float[Tensor, "node d_model"],
    call: BlockCall,
    wanted: Int[Tensor, " wanted"],
    mix: Callable[[Projected], Tensor],
) -> Float[Tensor, "node d_model"]:
    """Here the other nodes matter only as keys and values, so they stop there, and their rows are left unfinished."""
    layer, mixed = len(driver.blocks) - 1, []

    def mix_and_stop(projected: Projected) -> Tensor:
        mixed.append(mix(projected))
        raise _Attended

    with suppress(_Attended):
        driver.block(layer, resid, call, slice(len(resid)), mix_and_stop)
    finished = driver.block(layer, resid[wanted], call, wanted, lambda _: mixed[0][wanted.to(mixed[0].device)])
    return resid.index_copy(0, wanted, finished.to(resid))
