"""Experiment 5: move an Unknown question's residual towards a Known one's, beside controls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.cache.cache import NAMES
from metalocus.causal.options import checked_numbers, session_for
from metalocus.causal.pairs import Pairs, as_pairs, choose_donors
from metalocus.causal.patch_result import CONTROLS, PATCH, PatchSweep, summarise
from metalocus.engine.intervene import Bench, Edits
from metalocus.engine.session import Session
from metalocus.errors import InputError, checked_count
from metalocus.questions.prompt import Prompt
from metalocus.sites import checked_index, hf_index, resid_post
from metalocus.text.render import Tokens
from metalocus.workers import Workers

ALPHAS = tuple(step / 10 for step in range(11))
PAPER_BLOCK, PAPER_DEPTH = 20, 28
Cast = dict[str, tuple[str, str]]  # for each condition of one pair: the recipient's text and the donor's


def patch_sweep(
    model: Any,
    pairs: Any,
    *,
    layers: int | Sequence[int] | str | None = None,
    alphas: Sequence[float] = ALPHAS,
    controls: Sequence[str] = CONTROLS,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> PatchSweep:
    """Replace the Unknown question's last-token residual by (1 − α)·own + α·donor's, and read the next token.

    Args:
        pairs: What `make_pairs` returns, (known, unknown) tuples, or a file or table of them.
        layers: Blocks, or `"all"`. By default block 20, or in a shallower model the one at 20/28 of its depth.
        alphas: The steps. `(0, 1)` gives every test over pairs at a tenth of the cost.
        controls: Each costs as much as the patch itself; `()` turns them off. See docs/methods.md.
        prompt: Pairs from `make_pairs` bring their own.
        seed: Of the noise, the random directions and the tests.
        token_budget: As in `capture`.
    """
    pairs = as_pairs(pairs)
    session = session_for(model, [pair.origin.manifest for pair in pairs if pair.origin], prompt, token_budget)
    result = patch_with(Workers(), session, pairs, layers, alphas, controls, seed)
    if prompt is None and not any(pair.origin for pair in pairs):
        note = "These pairs brought no prompt, so the default was used. Pass prompt= if their labels came from another."
        return replace(result, caveats=(*result.caveats, note))
    return result


def patch_with(
    workers: Workers, session: Session, pairs: Pairs, layers: object, alphas: object, controls: Sequence[str], seed: int
) -> PatchSweep:
    n_layers, seed = session.backend.n_layers, checked_count(seed, "seed", least=0)
    blocks, steps, conditions = (
        checked_layers(layers, n_layers),
        checked_numbers(alphas, "alphas"),
        _conditions(controls),
    )
    texts = [q.text for pair in pairs for q in (*pair, *pair.donors.values())]
    tokens = dict(zip(texts, session.text.encode(texts), strict=True))
    session.text.warn_if_thinking()
    casts = _casts(session, pairs, conditions, tokens, seed)

    def cost(cast: Cast) -> int:
        sizes = [session.cost(tokens[text], (), 0) for text in {text for both in cast.values() for text in both}]
        return len(sizes) * max(sizes) + len(blocks) * (len(sizes) + len(cast)) // 4  # keys, then stored vectors

    costs = list(map(cost, casts))
    order = workers.share(sorted(range(len(pairs)), key=lambda number: -costs[number]))  # budgets may differ
    batches = session.batches(order, [costs[number] for number in order])
    parts: list[pd.DataFrame] = []
    with workers.progress(total=sum(map(len, batches)), desc="Patching", unit=" pairs", delay=1) as progress:
        for batch in batches:
            parts += session.attempt(batch, partial(_patch, session, tokens, casts, blocks, steps, seed))
            progress.update(len(batch))
    frame = pd.concat(workers.gather(parts)).sort_values("pair", kind="stable", ignore_index=True)
    frame.insert(
        2, "hf_index", frame["layer"].map({b: hf_index(resid_post(b), n_layers) for b in blocks}).astype("Int64")
    )

    notes = []
    if layers is None and blocks != [PAPER_BLOCK]:
        notes.append(
            f"This model has {n_layers} blocks, so block {blocks[0]} is patched: the same relative depth as 20 of 28."
        )
    origin = pairs[0].origin
    if origin and origin.by_wording:
        notes.append("The pairs were matched by wording, as the questions have no categories.")
    return summarise(frame, pairs.frame, conditions[1:], origin.names if origin else NAMES, notes, seed)


def checked_layers(layers: object, n_layers: int) -> list[int]:
    if layers is None:
        deep = n_layers > PAPER_BLOCK + 1
        return [PAPER_BLOCK if deep else max(0, min(round(n_layers * PAPER_BLOCK / PAPER_DEPTH), n_layers - 2))]
    if isinstance(layers, str) and layers == "all":
        return list(range(n_layers))
    listed = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    if not listed:
        raise InputError("layers is empty. Give a block number, a list of them, or 'all'.")
    return sorted({checked_index(layer, n_layers, "layer") for layer in listed})


def _conditions(controls: Sequence[str]) -> list[str]:
    names = [controls] if isinstance(controls, str) or not isinstance(controls, Iterable) else list(controls)
    if strange := [name for name in names if name not in CONTROLS]:
        raise InputError(f"There is no control {strange[0]!r}. Choose from {', '.join(CONTROLS)}, or () for none.")
    return [PATCH, *(name for name in CONTROLS if name in names)]


def _casts(session: Session, pairs: Pairs, conditions: list[str], tokens: dict[str, Tokens], seed: int) -> list[Cast]:
    donors = [pair.donors for pair in pairs]
    if {"unknown_donor", "matched_unknown_donor"} & {*conditions} and not all(pair.origin for pair in pairs):
        # Without a cache to draw on, the pairs lend each other their Unknown questions.
        entropy = _entropies(session, tokens) if "matched_unknown_donor" in conditions else None
        donors = list(choose_donors(pairs, [unknown for _, unknown in pairs], entropy, seed))
    casts = []
    for (known, unknown), others in zip(pairs, donors, strict=True):
        cast = dict.fromkeys((PATCH, "noise", "random_direction", "norm_only"), (unknown.text, known.text))
        cast |= {"reverse": (known.text, unknown.text)} | {role: (unknown.text, q.text) for role, q in others.items()}
        casts.append({condition: cast[condition] for condition in conditions if condition in cast})
    return casts


def _entropies(session: Session, tokens: dict[str, Tokens]) -> dict[str, float]:
    def read(texts: list[str]) -> dict[str, float]:
        return dict(zip(texts, Bench(session, [tokens[text] for text in texts], []).entropy, strict=True))

    texts = sorted(tokens, key=lambda text: -len(tokens[text]))
    batches = session.batches(texts, [max(16, session.cost(tokens[text], (), 0)) for text in texts])
    return {text: value for batch in batches for part in session.attempt(batch, read) for text, value in part.items()}


def _patch(
    session: Session,
    tokens: dict[str, Tokens],
    casts: list[Cast],
    layers: list[int],
    alphas: list[float],
    seed: int,
    numbers: list[int],
) -> pd.DataFrame:
    texts = dict.fromkeys(text for number in numbers for both in casts[number].values() for text in both)
    place = {text: index for index, text in enumerate(texts)}
    bench = Bench(session, [tokens[text] for text in texts], layers)
    cells, shifts = [], []
    for number in numbers:
        for condition, (recipient, donor) in casts[number].items():
            own, other = bench.states[place[recipient]], bench.states[place[donor]]
            shifts.append(_shift(condition, own, other, [(seed, number, layer) for layer in layers]))
            cells += [(number, layer, condition, place[recipient], place[donor]) for layer in layers]
    grid = pd.DataFrame(cells, columns=["pair", "layer", "condition", "recipient", "donor"]).reset_index(names="shift")
    frame = grid.merge(pd.DataFrame({"alpha": alphas}), how="cross")
    shift, recipient, donor = (frame.pop(name).to_numpy(copy=True) for name in ("shift", "recipient", "donor"))
    firsts = np.stack([bench.top[donor], bench.top[recipient]], axis=1)
    edits = Edits(recipient, frame["layer"].to_numpy(), shift, frame["alpha"].to_numpy(), torch.cat(shifts), firsts)
    read, watched = bench.read(edits)
    frame = frame.join(read)
    frame[["p_donor", "p_recipient"]] = watched
    frame[["donor_token_id", "recipient_token_id"]] = firsts
    frame["donor_entropy"] = bench.entropy[donor]
    frame["donor"] = np.array(list(texts), dtype=object)[donor]
    return frame


def _shift(
    condition: str,
    own: Float[Tensor, "layer d_model"],
    donor: Float[Tensor, "layer d_model"],
    seeds: list[tuple[int, ...]],
) -> Float[Tensor, "layer d_model"]:
    """What α = 1 adds to the recipient. Noise is seeded by pair and layer, so no batching changes it."""
    if condition == "norm_only":
        return own * (donor.norm(dim=-1, keepdim=True) / own.norm(dim=-1, keepdim=True) - 1)
    if condition not in ("noise", "random_direction"):
        return donor - own
    draws = [np.random.default_rng([*seed, CONTROLS.index(condition)]).standard_normal(own.shape[-1]) for seed in seeds]
    noise = torch.from_numpy(np.stack(draws).astype(np.float32)).to(own.device)
    if condition == "noise":
        return noise * donor.std(dim=-1, keepdim=True) - own
    return noise * (donor - own).norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
