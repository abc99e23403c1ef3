"""Experiment 5: move an Unknown question's residual towards a Known one's, beside controls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.cache.cache import NAMES
from metalocus.capturing.session import Session
from metalocus.engine.edits import Edit, Trial
from metalocus.errors import InputError, checked_count
from metalocus.intervene.arguments import checked_numbers, session_for
from metalocus.intervene.cells import EACH, Position, checked_positions, token_groups
from metalocus.intervene.controls import Coverage, is_by_construction
from metalocus.intervene.metrics import (
    ENTROPY,
    PairMetric,
    check_metric_is_finite,
    checked_metric,
    left_out_note,
    unused_answers_note,
)
from metalocus.intervene.next_token import read_next_token
from metalocus.intervene.pairs import Pairs, as_pairs, choose_donors
from metalocus.intervene.patch_finding import CONTROLS, PATCH
from metalocus.intervene.patch_result import PatchSweep, summarise
from metalocus.intervene.runner import Job, PairBatch, Runner
from metalocus.intervene.token_pairs import (
    DEFAULT_PROMPT_USED,
    SOURCE,
    TARGET,
    TokenPair,
    changeable_tokens,
    encode_pairs,
    lack_a_prompt,
    matching_stretches,
    origins_of,
)
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import checked_layers, hf_index, resid_post
from metalocus.text.align import Alignment
from metalocus.workers import Workers

ALPHAS = tuple(step / 10 for step in range(11))
PAPER_BLOCK, PAPER_DEPTH = 20, 28
RANDOM = ("noise", "random_direction")


@dataclass(frozen=True)
class _Condition:
    """The patch or one of its controls, on one pair. Its source and its target are two of that pair's texts."""

    name: str
    source: int
    target: int
    source_question: str
    stretches: list[tuple[range, range]]
    """The tokens to patch, in the source and in the target."""


def patch_sweep(
    model: Any,
    pairs: Any,
    *,
    layers: int | Sequence[int] | str | None = None,
    alphas: Sequence[float] = ALPHAS,
    controls: Sequence[str] = CONTROLS,
    positions: int | str = "last",
    metric: Any = "entropy",
    answers: Any = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> PatchSweep:
    """Replace the Unknown question's residual by (1 − α)·own + α·donor's, and read the next token.

    Args:
        pairs: What `make_pairs` returns, (known, unknown) tuples, or a file or table of them.
        layers: Blocks, or `"all"`. By default block 20, or in a shallower model the one at 20/28 of its depth.
        alphas: The steps. `(0, 1)` gives every test over pairs at a tenth of the cost.
        controls: Each costs as much as the patch itself; `()` turns them off. See docs/concepts/methods.md.
        positions: The tokens to patch, all at once: `"last"`, `"subject"`, `"differing"`, `"all"` or an index.
        metric: As in `trace`. The tests and the finding are about it, and the frame gains `value` and `baseline`.
        answers: As in `trace`.
        prompt: As in `capture`. Pairs from `make_pairs` use the prompt of their cache.
        seed: The random seed of the noise, the random directions and the tests.
        token_budget: As in `capture`.

    Example:
        >>> sweep = ml.patch_sweep(model, pairs, layers=[20, 26], alphas=[0, 1], controls=["unknown_donor"])
        >>> sweep.tests[["layer", "condition"]].to_numpy().tolist()
        [[20, 'known_donor'], [26, 'known_donor'], [20, 'unknown_donor'], [26, 'unknown_donor']]
    """
    pairs = as_pairs(pairs)
    with session_for(model, origins_of(pairs), prompt, token_budget) as session:
        result = patch_with(Workers(), session, pairs, layers, alphas, controls, seed, positions, metric, answers)
    notes = [DEFAULT_PROMPT_USED] * (prompt is None and lack_a_prompt(pairs))
    return replace(result, caveats=(*result.caveats, *notes, *unused_answers_note(checked_metric(metric), answers)))


def patch_with(
    workers: Workers,
    session: Session,
    pairs: Pairs,
    layers: object,
    alphas: object,
    controls: Sequence[str],
    seed: int,
    positions: object = "last",
    metric: object = "entropy",
    answers: object = None,
) -> PatchSweep:
    n_layers, seed = session.backend.n_layers, checked_count(seed, "seed", least=0)
    blocks, names, chosen = patched_layers(layers, n_layers), _condition_names(controls), checked_metric(metric)
    steps, position = checked_numbers(alphas, "alphas"), _checked_position(positions)
    runner, encoded = Runner(session, workers), encode_pairs(session, pairs, answers)
    groups = token_groups(encoded, [position])
    jobs, conditions = [], {}
    for pair, donors in zip(encoded, _unknown_donors(runner, pairs, encoded, names, seed), strict=True):
        job, conditions[pair.number] = _job(runner, pair, donors, names, position, chosen)
        jobs.append(job)

    def read(batch: PairBatch) -> dict[int, pd.DataFrame]:
        cases = [(pair, condition) for pair in batch.pairs for condition in conditions[pair.number]]
        rows = _interpolate(session, batch, cases, blocks, steps, chosen, seed)
        return {pair.number: rows[rows["pair"] == pair.number] for pair in batch.pairs}

    kept = [("resid_post", block) for block in blocks]
    by_pair = runner.run_pairs("Patching", jobs, chosen, read, kept=kept, editable_from=blocks[0] + 1)
    frame = pd.concat(by_pair.values(), ignore_index=True)
    hf_indices = {block: hf_index(resid_post(block), n_layers) for block in blocks}
    frame.insert(2, "hf_index", frame["layer"].map(hf_indices).astype("Int64"))

    notes = []
    if layers is None and blocks != [PAPER_BLOCK]:
        notes.append(
            f"This model has {n_layers} blocks, so block {blocks[0]} is patched: as deep as the paper's 20 of 28."
        )
    origin = pairs[0].origin
    if origin and origin.by_wording:
        notes.append("The pairs were matched by wording, as the questions have no categories.")
    notes += left_out_note(len(pairs) - frame["pair"].nunique(), len(pairs))
    patched = [(pair.alignment.subject, group.changeable) for pair in encoded for group in groups[pair.number]]
    covers = Coverage.of(position, patched)
    return summarise(
        frame,
        pairs.frame_under(session.text.prompt),
        names[1:],
        origin.names if origin else NAMES,
        notes,
        seed,
        metric=chosen,
        by_construction=[block for block in blocks if is_by_construction("resid_post", block, covers, n_layers)],
    )


def patched_layers(layers: object, n_layers: int) -> list[int]:
    if layers is not None:
        return checked_layers(layers, n_layers)
    if n_layers > PAPER_BLOCK + 1:
        return [PAPER_BLOCK]
    return [max(0, min(round(n_layers * PAPER_BLOCK / PAPER_DEPTH), n_layers - 2))]


def _checked_position(positions: object) -> Position:
    position, *others = checked_positions(positions)
    if others or position in (EACH, "subject_first", "subject_middle"):
        raise InputError(
            f"patch_sweep patches one place, and positions={positions!r} asks for several. Give 'last', 'subject', "
            "'differing', 'all' or one index; trace gives a cell for each."
        )
    return position


def _condition_names(controls: Sequence[str]) -> list[str]:
    names = [controls] if isinstance(controls, str) or not isinstance(controls, Iterable) else list(controls)
    if strange := [name for name in names if name not in CONTROLS]:
        raise InputError(f"There is no control {strange[0]!r}. Choose from {', '.join(CONTROLS)}, or () for none.")
    return [PATCH, *(name for name in CONTROLS if name in names)]


def _unknown_donors(
    runner: Runner, pairs: Pairs, encoded: Sequence[TokenPair], names: Sequence[str], seed: int
) -> list[dict[str, Question]]:
    """Each pair's, by condition. Without a cache to draw on, the pairs lend each other their Unknown questions."""
    donors = [pair.donors for pair in pairs]
    if {"unknown_donor", "matched_unknown_donor"} & {*names} and not all(pair.origin for pair in pairs):
        entropy = None
        if "matched_unknown_donor" in names:
            unpatched = runner.patch("Matching", encoded, ENTROPY, {pair.number: [] for pair in encoded})
            entropy = {pairs[number][SOURCE]: own.source for number, own in unpatched.items()}
            entropy |= {pairs[number][TARGET]: own.target for number, own in unpatched.items()}
        donors = list(
            choose_donors(pairs, [unknown for _, unknown in pairs], entropy, seed, runner.session.text.prompt)
        )
    return [{name: question for name, question in own.items() if name in names} for own in donors]


def _job(
    runner: Runner,
    pair: TokenPair,
    donors: dict[str, Question],
    names: Sequence[str],
    position: Position,
    metric: PairMetric,
) -> tuple[Job, list[_Condition]]:
    """The pair's texts and its donors', each kept from the first token that any of its conditions touches."""
    lent = list(dict.fromkeys(donors.values()))
    questions: list[Any] = [*pair.sides, *lent]
    prompts = [pair.source, pair.target, *runner.session.text.encode(lent)]
    roles = dict.fromkeys((PATCH, *RANDOM, "norm_only"), (SOURCE, TARGET)) | {"reverse": (TARGET, SOURCE)}
    roles |= {name: (2 + lent.index(question), TARGET) for name, question in donors.items()}

    starts, conditions = [len(prompt) - 1 for prompt in prompts], []
    for name in filter(roles.__contains__, names):
        source, target = roles[name]
        alignment = Alignment.of(prompts[source], prompts[target])
        if position == "all":
            tokens = changeable_tokens(runner.session, prompts[source], prompts[target], pair.answers[SOURCE])
            if runner.session.edits_subject:  # the target's subject is its pair's, and may lie in a donor's opening
                tokens = sorted({*tokens, *range(pair.alignment.subject.start, alignment.subject.start)})
        else:
            tokens = [t for t in alignment.subject.tokens(position) if alignment.counterpart(t) is not None]
        if stretches := matching_stretches(alignment, tokens):
            starts[source] = min(starts[source], stretches[0][SOURCE].start)
            starts[target] = min(starts[target], stretches[0][TARGET].start)
        if stretches or not isinstance(position, int):  # a control's questions may lack that token
            conditions.append(_Condition(name, source, target, questions[source].text, stretches))
    others = [pair.target, pair.source, *[pair.target] * len(lent)]
    texts = [metric.text(pair, *each) for each in zip(prompts, others, starts, strict=True)]
    return runner.pair_job(pair, texts, len(conditions)), conditions


def _interpolate(
    session: Session,
    batch: PairBatch,
    cases: Sequence[tuple[TokenPair, _Condition]],
    layers: list[int],
    alphas: list[float],
    metric: PairMetric,
    seed: int,
) -> pd.DataFrame:
    """A row for each pair and condition of a batch, and each layer and alpha."""
    every_text = list(map(Trial, range(len(batch.batch.texts))))
    unpatched = read_next_token(session, batch.batch, every_text, np.zeros((1, 0), dtype=np.int64)).frame
    texts = np.array([[batch.trial(pair, (), side).text for side in (own.source, own.target)] for pair, own in cases])
    tops = unpatched["top_token_id"].to_numpy()[texts]

    draws, trials = _random_draws(batch, cases, layers, seed), []
    for number, (pair, condition) in enumerate(cases):
        for layer in layers:
            whole = _whole_step(batch, pair, condition, layer, draws.get((number, layer)))
            trials += [Trial(int(texts[number, TARGET]), batch.batch.scaled(whole, alpha), number) for alpha in alphas]
    targets = [batch.trial(pair).target for pair, _ in cases]
    following = read_next_token(
        session, batch.batch, trials, tops, None if metric is ENTROPY else batch.metric, targets
    )

    about = pd.DataFrame(
        {
            "pair": [pair.number for pair, _ in cases],
            "condition": [condition.name for _, condition in cases],
            "donor_token_id": tops[:, SOURCE],
            "recipient_token_id": tops[:, TARGET],
            "donor_entropy": unpatched["entropy"].to_numpy()[texts[:, SOURCE]],
            "donor": [condition.source_question for _, condition in cases],
        }
    )
    if batch.backend.dtype != torch.float32:
        about["noise"] = about["pair"].map(dict(zip([pair.number for pair in batch.pairs], batch.noise(), strict=True)))
    grid = pd.MultiIndex.from_product([layers, alphas], names=["layer", "alpha"]).to_frame(index=False)
    rows, where = about.merge(grid, how="cross"), ["pair", "layer", "condition", "alpha"]
    if metric is not ENTROPY:
        check_metric_is_finite(
            (following.frame["value"] + following.frame["baseline"]).to_numpy(), rows["pair"].to_numpy()
        )
    watched = pd.DataFrame(following.watched, columns=["p_donor", "p_recipient"])
    return pd.concat([rows[where], following.frame, watched, rows.drop(columns=where)], axis=1)


def _random_draws(
    batch: PairBatch, cases: Sequence[tuple[TokenPair, _Condition]], layers: list[int], seed: int
) -> dict[tuple[int, int], Float[Tensor, "token d_model"]]:
    """Gaussian noise by case and layer. It is seeded by pair and layer, so no batching changes it."""
    draws = {}
    for number, (pair, condition) in enumerate(cases):
        shape = sum(len(both[TARGET]) for both in condition.stretches), batch.backend.d_model
        for layer in layers if condition.name in RANDOM else ():
            rng = np.random.default_rng([seed, pair.number, layer, CONTROLS.index(condition.name)])
            draws[number, layer] = torch.from_numpy(rng.standard_normal(shape).astype(np.float32))
    if not draws:
        return {}
    moved = torch.cat(list(draws.values())).to(batch.backend.device).split([len(own) for own in draws.values()])
    return dict(zip(draws, moved, strict=True))


def _whole_step(
    batch: PairBatch, pair: TokenPair, condition: _Condition, layer: int, noise: Tensor | None
) -> list[Edit]:
    """What α = 1 adds to the target."""
    edits, done = [], 0
    for in_source, in_target in condition.stretches:
        source = batch.kept(pair, condition.source, "resid_post", layer, in_source).float()
        target = batch.kept(pair, condition.target, "resid_post", layer, in_target).float()
        if condition.name == "norm_only":
            step = target * (_length(source) / _length(target) - 1)
        elif noise is None:
            step = source - target
        elif condition.name == "noise":
            step = noise[done : done + len(target)] * source.std(dim=-1, keepdim=True) - target
        else:
            direction = noise[done : done + len(target)]
            step = direction * _length(source - target) / _length(direction)
        edits.append(Edit("resid_post", layer, in_target, step, adds=True))
        done += len(target)
    return edits


def _length(vectors: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1"]:
    return vectors.norm(dim=-1, keepdim=True)
