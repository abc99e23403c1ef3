"""Patching what one part of a model passes to another: which heads feed which?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from metalocus.backends.wiring import Wiring
from metalocus.capturing.reading import warn_if_poorly_reconstructed
from metalocus.capturing.session import Session
from metalocus.errors import InputError, NotTestableError, checked_count, warn
from metalocus.features.features import features_of
from metalocus.intervene.arguments import session_for
from metalocus.intervene.cells import Grid, token_groups
from metalocus.intervene.edge_graph import EdgeGraph, sender_names
from metalocus.intervene.edge_result import MOST_DRAWN, EdgeEffects, EdgeTrace
from metalocus.intervene.edge_runs import check_wiring, estimates, patched_alone, run_edges
from metalocus.intervene.metrics import PairMetric, checked_metric, unused_answers_note
from metalocus.intervene.runner import Measured, PairBatch, Runner, on_host
from metalocus.intervene.token_pairs import (
    DEFAULT_PROMPT_USED,
    TokenPair,
    as_sides,
    encode_pairs,
    lack_a_prompt,
    origins_of,
)
from metalocus.intervene.trace import CHECKED, attention_patterns
from metalocus.questions.prompt import Prompt
from metalocus.views.attention import Folded

STEPS = 5
MOST_GROUPS = 32  # of pairs, whose sums are kept for each edge
MANY_PATCHES = 50_000


def trace_edges(
    model: Any,
    pairs: Any,
    *,
    senders: Any = None,
    receivers: Any = None,
    method: str = "attribution",
    layers: int | Sequence[int] | str = "all",
    positions: str = "all",
    metric: str | Callable[..., Any] = "entropy",
    answers: Any = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    check: int = CHECKED,
    steps: int = STEPS,
    token_budget: int | None = None,
) -> EdgeTrace:
    """Let one receiver at a time read one sender's output from the source, and see how far the target's metric follows.

    An edge joins a sender to a later receiver, at all tokens at once. The other options are those of `trace`.

    Args:
        senders: Names such as `"embedding"`, `"L9H9"` and `"L0 mlp_out"`, or `Site`s, which may be features of the
            residual stream. By default the embedding and every head and MLP. A site that is moved, as by
            `.at("subject")` or `.at(-1)`, sends from those tokens alone, and is named as in `"L9H9@subject"`.
        receivers: Names such as `"L8H6.v"`, `"L8 mlp_in"` and `"logits"`, or `Site`s. A head stands for its query, key
            and value. By default all.
        method: `"attribution"` estimates all edges at once, by EAP-IG. `"patch"` is exact, and runs the model again
            for each edge.
        layers: The blocks of the senders and receivers that are not named.
        positions: Only `"all"`.
        check: How many of an attribution's largest edges are also patched exactly.
        steps: Over how many points an attribution's gradient is averaged. With 1 it is the target's own gradient.

    Example:
        >>> edges = ml.trace_edges(model, pairs, senders=["L22H3", "L23H6"], receivers="logits", method="patch")
        >>> sorted(edges.top(2))
        [L22H3 → logits, L23H6 → logits]
    """
    sides, chosen, method = as_sides(pairs), checked_metric(metric), checked_edge_method(method)
    seed, check = checked_count(seed, "seed", least=0), checked_count(check, "check", least=0)
    steps = checked_count(steps, "steps")
    if not isinstance(positions, str) or positions != "all":
        raise InputError(
            "Edges are patched at all tokens at once. To send from some, move a sender: site.at('subject')."
        )
    with session_for(model, origins_of(sides), prompt, token_budget) as session:
        runner, encoded = Runner(session), encode_pairs(session, sides, answers)
        graph = EdgeGraph.of(Wiring(session.backend), senders, receivers, layers)
        _check_positions(graph, encoded)
        check_wiring(runner, graph.wiring, encoded)
        _warn_if_poorly_reconstructed(session, graph, encoded)
        effects = measure_edges(runner, graph, encoded, chosen, method, steps)
        if method == "attribution" and check:
            effects = _with_largest_patched(runner, graph, encoded, chosen, effects, check)
        patterns = patterns_of(session, encoded, graph.frame(effects.largest(MOST_DRAWN)))
    notes = [DEFAULT_PROMPT_USED] * (prompt is None and lack_a_prompt(sides)) + unused_answers_note(chosen, answers)
    names = graph.frame(np.arange(len(graph)))
    return EdgeTrace(names, effects, chosen.name, graph.drawing(patterns), seed, tuple(notes))


def checked_edge_method(method: object) -> str:
    if not isinstance(method, str) or method not in ("attribution", "patch"):
        raise InputError(
            f"Edges have no method {method!r}. Choose 'attribution' or 'patch'. The direct paths are the edges to "
            "the receiver 'logits'."
        )
    return method


def measure_edges(
    runner: Runner, graph: EdgeGraph, pairs: Sequence[TokenPair], metric: PairMetric, method: str, steps: int = STEPS
) -> EdgeEffects:
    """How far each edge moves the metric. Pairs are summed in a fixed number of groups, which bounds the memory."""
    if method == "patch" and len(graph) * len(pairs) > MANY_PATCHES:
        warn(
            f"This runs the model again for each of {len(graph):,} edges and {len(pairs):,} pairs, which can take "
            "hours. Name fewer senders or receivers, or use method='attribution', which estimates all edges at once."
        )
    units = pd.Series({pair.number: pair.unit for pair in pairs})
    groups = pd.Series(pd.factorize(units)[0] % MOST_GROUPS, index=units.index)
    sums = np.zeros((groups.max() + 1, len(graph)), dtype=np.float32)

    def read(batch: PairBatch) -> dict[int, Measured]:
        unpatched = batch.measured({pair.number: np.zeros(0) for pair in batch.pairs})
        if method == "patch":
            np.add.at(sums, groups[list(unpatched)], patched_alone(graph, batch, np.arange(len(graph))))
            return unpatched
        by_group: dict[int, Any] = {}  # added only once the whole batch is done, since it may be tried again
        for pair, scores in estimates(graph, batch, steps):
            by_group[groups[pair.number]] = by_group.get(groups[pair.number], 0) + scores
        sums[list(by_group)] += on_host(batch.backend, list(by_group.values()))
        return unpatched

    found = run_edges(runner, "Tracing edges", graph, pairs, metric, read)
    facts = pd.DataFrame([own[:3] for own in found.values()], index=list(found), columns=["source", "target", "noise"])
    facts = facts.assign(gap=facts["source"] - facts["target"], unit=units, group=groups)
    return EdgeEffects(method, sums[np.unique(facts["group"])], facts, len(pairs) - len(found))


def patterns_of(session: Session, pairs: Sequence[TokenPair], edges: pd.DataFrame) -> list[Folded]:
    """What a click opens: the attention of the heads in these edges' blocks."""
    blocks = sorted(set(pd.concat([edges["sender_layer"], edges["receiver_layer"]]).dropna().tolist()))
    return attention_patterns(session, pairs, Grid("head", blocks, session.backend.n_heads, {})) if blocks else []


def _check_positions(graph: EdgeGraph, pairs: Sequence[TokenPair]) -> None:
    moved = {site.position: site for site in graph.senders if site.position != "all"}
    for position, site in moved.items():
        if not any(group.changeable for own in token_groups(pairs, [position]).values() for group in own):
            raise NotTestableError(
                f"{sender_names([site])[0]} has nothing to send: no pair's prompts differ at or before that token. Use "
                ".at('subject'), or a later token."
            )


def _warn_if_poorly_reconstructed(session: Session, graph: EdgeGraph, pairs: Sequence[TokenPair]) -> None:
    subjects = [pair.alignment.subject for pair in pairs]
    uses = {(features_of(site), site.position) for site in graph.senders}
    tokens = [(features, [subject.tokens(position) for subject in subjects]) for features, position in uses]
    warn_if_poorly_reconstructed(session, [pair.target for pair in pairs], subjects, tokens)


def _with_largest_patched(
    runner: Runner, graph: EdgeGraph, pairs: Sequence[TokenPair], metric: PairMetric, effects: EdgeEffects, count: int
) -> EdgeEffects:
    """Patch the edges with the largest estimates exactly, so that a poor estimate shows."""
    largest = effects.largest(min(count, int(np.count_nonzero(effects.totals))))
    totals: Float[np.ndarray, " edge"] = np.zeros(len(largest))

    def read(batch: PairBatch) -> dict[int, None]:
        totals[:] += patched_alone(graph, batch, largest).sum(axis=0)
        return dict.fromkeys(pair.number for pair in batch.pairs)

    if len(largest):
        run_edges(runner, "Checking", graph, pairs, metric, read)
    return replace(effects, exact=dict(zip(largest.tolist(), totals.tolist(), strict=True)))
