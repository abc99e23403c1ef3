"""Patching any component, at any tokens, and reading any metric: where does the difference between two prompts live?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from metalocus.backends.backend import Backend
from metalocus.capturing.session import Session
from metalocus.engine.edits import Text
from metalocus.errors import InputError, NotTestableError, checked_count
from metalocus.features.features import Features
from metalocus.intervene.arguments import session_for
from metalocus.intervene.attribution import attribute
from metalocus.intervene.cells import Grid, token_roles
from metalocus.intervene.direct import direct_effects
from metalocus.intervene.feature_cells import without_silent_features
from metalocus.intervene.forecast import warn_if_long
from metalocus.intervene.metrics import PairMetric, checked_metric, unused_answers_note
from metalocus.intervene.pairs import Pair
from metalocus.intervene.runner import Measured, Patch, Runner
from metalocus.intervene.token_pairs import (
    DEFAULT_PROMPT_USED,
    TokenPair,
    as_sides,
    encode_pairs,
    lack_a_prompt,
    origins_of,
    subject_beside,
)
from metalocus.intervene.trace_data import PairTrace, TraceData
from metalocus.intervene.trace_result import Trace
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import Site, component_of, heads_that_share
from metalocus.text.render import shared_length
from metalocus.views.attention import Folded

CHECKED = 20
MOST_TOKENS = 512  # of a prompt whose attention is drawn
MOST_WEIGHTS = 2_000_000  # of attention; a byte each in the page, before compression
CONTEXT = 16  # tokens that are drawn before the first that differs


def trace(
    model: Any,
    pairs: Any,
    component: str | Features = "resid_post",
    *,
    layers: int | Sequence[int] | str = "all",
    positions: int | Sequence[int] | str = "last",
    metric: str | Callable[..., Any] = "entropy",
    method: str = "patch",
    answers: Any = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    check: int = CHECKED,
    token_budget: int | None = None,
) -> Trace:
    """Put each source's activation into its target's run, one cell at a time, and see how far the metric follows.

    Args:
        pairs: (source, target), as (known, unknown) or (clean, corrupted). Text and `Question`s are put in the
            prompt; token ids are used as given, less any padding that brought them to one length.
        component: `"resid_pre"`, `"resid_post"`, `"attn_out"`, `"mlp_out"`, `"head"`, `"neuron"`, or a head's
            `"query"`, `"key"` or `"value"`. Or a `Features`: those that fire on neither side of a pair are left out.
        positions: Which tokens to patch: the `"last"`, `"each"` in turn, or `"all"` at once. `"differing"` is those in
            which the two prompts differ, and `"subject"` the last of those. Indices into the target are tried in turn.
        metric: `"entropy"`, `"logit_diff"`, `"gold_logprob"`, `"answer_logprob"`, `"kl"`, or a function from
            `logits [row, vocab]` and `pair [row]`, the pairs' numbers, to a number for each row.
        method: `"patch"` is exact. `"attribution"` estimates all cells from gradients. `"direct"` counts only
            the path straight to the logits.
        answers: (source's, target's) for each pair, as text or token ids. By default each question's first alias, or
            else the model's own top token. Text begins a new word, unless it is a digit after a digit; to continue a
            word, give ids.
        prompt: As in `capture`. Pairs from `make_pairs` use the prompt of their cache.
        seed: The random seed of the intervals and tests.
        check: How many of an attribution's largest cells are also patched exactly.
        token_budget: As in `capture`.

    Example:
        >>> heads = ml.trace(model, pairs, "head", layers=[22, 23], metric="logit_diff")
        >>> len(heads.cells), heads.top(1)[0].layer
        (18, 23)
    """
    sides, chosen = as_sides(pairs), checked_metric(metric)
    with session_for(model, origins_of(sides), prompt, token_budget) as session:
        encoded = encode_pairs(session, sides, answers)
        grid = Grid.of(session.backend, encoded, component, layers, positions)
        data = measure_cells(Runner(session), encoded, chosen, grid, method, seed=seed, check=check)
        patterns, roles = attention_patterns(session, encoded, grid), token_roles(session, encoded, grid)
    notes = [DEFAULT_PROMPT_USED] * (prompt is None and lack_a_prompt(sides)) + unused_answers_note(chosen, answers)
    return Trace(data, patterns, (*notes, *_shared_heads_note(session.backend, grid)), roles)


def _shared_heads_note(backend: Backend, grid: Grid) -> list[str]:
    if grid.component not in ("key", "value") or backend.group_size == 1:
        return []
    layer, last = grid.layers[0], backend.n_kv_heads - 1
    site, heads = Site(grid.component, layer, last), heads_that_share(layer, last, backend.group_size)
    return [f"Heads share keys and values here, so {site} is the {grid.component} of {heads}."]


def measure_cells(
    runner: Runner,
    pairs: Sequence[TokenPair],
    metric: PairMetric,
    grid: Grid,
    method: str,
    *,
    seed: int,
    check: int = 0,
) -> TraceData:
    """How far each of the grid's cells moves each pair's metric."""
    session, measure = runner.session, METHODS[checked_method(method, metric, [grid.component])]
    seed, check = checked_count(seed, "seed", least=0), checked_count(check, "check", least=0)
    if not any(grid.groups[pair.number] for pair in pairs):
        raise NotTestableError("No pair has a token at that position. Use positions='subject'.")
    grid = without_silent_features(runner, pairs, metric, grid)
    if method != "attribution" and runner.workers.leads:
        warn_if_long(session.backend, grid, runner.workers.share(list(pairs)), metric, method)

    found = measure(runner, pairs, metric, grid)
    used = [pair for pair in pairs if pair.number in found]
    data = TraceData(
        component=grid.component,
        layers=grid.layers,
        n_units=grid.n_units,
        n_layers=session.backend.n_layers,
        metric=metric.name,
        method=method,
        seed=seed,
        pairs=[_pair_trace(session, pair, grid, found[pair.number]) for pair in used],
        n_left_out=len(pairs) - len(used),
        noise=float(np.mean([own.noise for own in found.values()])),
    )
    return _with_largest_patched(runner, used, metric, grid, data, check) if method == "attribution" and check else data


def patch_cells(runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric, grid: Grid) -> Mapping[int, Measured]:
    """The exact method: each cell is a patch of its own."""
    lists: dict[object, list[Sequence[Patch]]] = {}  # pairs with the same cells share one, which may hold millions

    def patches(pair: TokenPair) -> list[Sequence[Patch]]:
        groups = grid.active(pair)
        units = [grid.units(group) for group in groups]
        key = tuple((tuple(group.changeable), own.tobytes()) for group, own in zip(groups, units, strict=True))
        if key not in lists:
            lists[key] = [
                [_patch(grid, grid.layers[layer], int(units[group][unit]), groups[group].changeable)]
                for layer, unit, group in np.argwhere(grid.is_a_cell(pair)).tolist()
            ]
        return lists[key]

    def padded(pair: TokenPair, measured: Measured) -> Measured:
        changes = np.zeros(grid.shape(pair), dtype=np.float32)
        changes[grid.is_a_cell(pair)] = measured.changes
        return measured._replace(changes=changes)

    found = runner.patch("Tracing", pairs, metric, {pair.number: patches(pair) for pair in pairs})
    return {pair.number: padded(pair, found[pair.number]) for pair in pairs if pair.number in found}


METHODS = {"patch": patch_cells, "attribution": attribute, "direct": direct_effects}


def checked_method(method: object, metric: PairMetric, components: Sequence[object] = ()) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    if method == "direct" and metric.reads_answer:
        raise InputError("A patch has no direct path to an answer's later tokens. Use metric='gold_logprob'.")
    if method == "direct" and any(isinstance(component, Features) for component in components):
        raise InputError("Features are traced with method='patch' or 'attribution', and not by their direct path.")
    return method


def _patch(grid: Grid, layer: int, unit: int, tokens: Sequence[int]) -> Patch:
    return Patch(grid.component, layer, tokens, (unit,) if component_of(grid.component).has_units else None)


def _pair_trace(session: Session, pair: TokenPair, grid: Grid, measured: Measured) -> PairTrace:
    return PairTrace(
        number=pair.number,
        unit=pair.unit,
        source=measured.source,
        target=measured.target,
        subject=pair.alignment.subject,
        tokens=session.text.show(pair.target, running=True),
        groups=list(grid.groups[pair.number]),
        changes=measured.changes.astype(np.float32, copy=False).reshape(grid.shape(pair)),
    )


def _with_largest_patched(
    runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric, grid: Grid, data: TraceData, count: int
) -> TraceData:
    """Patch the cells with the largest estimates exactly, so that a poor estimate shows."""
    largest = data.largest(count)
    by_cell = {
        pair.number: {
            (place, among, number): [_patch(grid, grid.layers[place], unit, group.changeable)]
            for place, unit, position in largest
            for number, group in enumerate(grid.active(pair))
            if group.position == position
            for among in np.flatnonzero(grid.units(group) == unit).tolist()
        }
        for pair in pairs
    }
    found = runner.patch("Checking", pairs, metric, {number: list(own.values()) for number, own in by_cell.items()})
    exact = {n: dict(zip(by_cell[n], measured.changes.tolist(), strict=True)) for n, measured in found.items()}
    return replace(data, pairs=[replace(pair, exact=exact.get(pair.number, {})) for pair in data.pairs])


def attention_patterns(session: Session, pairs: Sequence[TokenPair], grid: Grid) -> list[Folded]:
    """For a trace of heads, what a click opens: their attention on the shortest pair, unless even that is too long."""
    pair, n_heads = min(pairs, key=lambda pair: len(pair.source) + len(pair.target)), session.backend.n_heads
    both, layers = (pair.source, pair.target), grid.layers
    folded = max(min(map(session.n_shared, both)), shared_length(*both) - CONTEXT)
    n_weights = len(layers) * n_heads * sum((len(tokens) - folded + 2) ** 2 for tokens in both)
    if not component_of(grid.component).attends or max(map(len, both)) > MOST_TOKENS or n_weights > MOST_WEIGHTS:
        return []
    origin = pair.sides.origin if isinstance(pair.sides, Pair) else None
    heads = [f"{layer}.{head}" for layer in layers for head in range(n_heads)]
    sides = []
    names = origin.names if origin else ("source", "target")
    for name, side, tokens, other in zip(names, pair.sides, both, both[::-1], strict=True):
        text = Text(tokens, subject=subject_beside(tokens, other))
        by_block = session.patterns(text, lambda layer, pattern: pattern if layer in layers else pattern[:0])
        words = session.text.show(tokens, running=True)
        title = f"{name.capitalize()}: {side.text if isinstance(side, Question) else ''.join(words[folded:])}"
        sides.append(Folded.of(title, words, heads, torch.cat(list(by_block.values())).numpy(), folded))
    return sides
