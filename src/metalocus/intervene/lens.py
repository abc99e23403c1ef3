"""The logit lens: what each block's residual would say, were it put straight through the model's own norm and head."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.analysis.groups import Groups, checked_r, effect_of
from metalocus.backends.behaviour import BEHAVIOUR, WEIGHTS
from metalocus.cache.cache import Cache
from metalocus.cache.manifest import DECODING, Manifest, in_words
from metalocus.capturing.capture import capture
from metalocus.capturing.manifest import manifest_of
from metalocus.capturing.session import Session
from metalocus.engine.metrics import Logits, entropy_of, in_pieces, log_probabilities, padded_ids, top_token
from metalocus.errors import InputError, NotTestableError
from metalocus.progress import ProgressBar
from metalocus.questions.prompt import Prompt
from metalocus.stats import LEVEL, cell_means
from metalocus.views.explanations import lens_figure
from metalocus.views.result import Result, blocks_in_words

ROWS_AT_ONCE = 256


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LogitLens(Result):
    """`frame` has a row for each question and block. A `gold_rank` of 1 means that the gold answer is on top."""

    curves: pd.DataFrame
    """For each group and block: mean entropy with its interval, and the gold rank's quartiles."""
    tests: pd.DataFrame
    """For each block, entropy compared between the groups as in `entropy_test`; empty if there are too few."""

    def plot(self) -> Figure:
        return lens_figure(self.curves)


def logit_lens(model: Any, cache_or_questions: Any, *, prompt: Prompt | None = None, seed: int = 0) -> LogitLens:
    """Read the next token's entropy, and the rank of the gold answer's first token, after every block.

    Args:
        cache_or_questions: Given a `Cache`, no block is run again. Questions are captured first.
        prompt: For questions; a cache brings its own.
        seed: The random seed of the test over blocks.

    Example:
        >>> lens = ml.logit_lens(model, cache[:8]).frame
        >>> lens.query("layer == 29")["top_token"].tolist() == cache[:8].frame["first_token"].tolist()
        True
    """
    if isinstance(cache_or_questions, Cache) and prompt not in (None, cache_or_questions.prompt):
        raise InputError("The cache was made with another prompt. Leave prompt out, or pass the questions.")
    cache = (
        cache_or_questions
        if isinstance(cache_or_questions, Cache)
        else capture(model, cache_or_questions, prompt=prompt)
    )
    if not len(cache):
        raise NotTestableError("The cache holds no questions.")
    with Session(model, cache.prompt) as session, session.backend.evaluating():
        entropy, top, rank = _read(session, cache).permute(2, 0, 1).double().numpy()
        distinct, which = np.unique(top.astype(int).ravel(), return_inverse=True)
        words = np.array(session.text.show(distinct), dtype=object)[which]

    n_layers = entropy.shape[1]
    asked = cache.frame[["question", "known"]].loc[np.repeat(np.arange(len(cache)), n_layers)].reset_index(drop=True)
    frame = pd.DataFrame(
        {
            "question": asked["question"],
            "layer": np.tile(np.arange(n_layers), len(cache)),
            "entropy": entropy.ravel(),
            "top_token": words,
            "gold_rank": pd.array(np.where(rank > 0, rank, np.nan).ravel(), dtype="Int64"),
            "known": asked["known"],
        }
    )
    curves = _curves(frame, cache.names)
    caveats: tuple[str, ...]
    try:
        groups = Groups.of(cache)
    except NotTestableError as error:
        tests, comparison, caveats = pd.DataFrame(), f"The groups are not compared. {error}", ()
    else:
        tests = groups.compare(entropy[cache.frame["known"].notna()], adjust=True, seed=seed)
        tests = tests.rename_axis("layer").reset_index()
        comparison, caveats = _compared(groups, tests), groups.caveats
    note = (
        "An early block may hold the answer in a form that the unembedding cannot read, so a flat curve proves nothing."
    )
    finding = " ".join([*_arrival(curves, cache.names[0]), comparison])
    return LogitLens(frame=frame, finding=finding, caveats=(*caveats, note), curves=curves, tests=tests)


def _read(session: Session, cache: Cache) -> Float[Tensor, "question layer 3"]:
    """Entropy, the top token, and the gold rank, which is 0 without a gold answer."""
    backend = session.backend
    _check_is_the_caches_model(session, cache.manifest)
    answers, prompts = [q.gold_answers() for q in cache.questions], session.text.encode(cache.questions)
    gold = padded_ids(list(map(session.text.first_tokens, answers, prompts)), backend.device)

    def after_block(layer: int) -> Float[Tensor, "question 3"]:
        parts = []
        for resid, own in zip(cache.resid(layer).split(ROWS_AT_ONCE), gold.split(ROWS_AT_ONCE), strict=True):
            parts.append(in_pieces(_reduce, backend.driver.unembed(resid.to(backend.device, backend.dtype)), own))
        backend.check_finite(read := torch.cat(parts).cpu())
        return read

    # The last block's reading is the model's own output, so it shows a change to the norm or the head.
    last = after_block(backend.n_layers - 1)
    tolerance = 2e-3 if cache.manifest.dtype == "float32" and backend.dtype == torch.float32 else 0.3
    if np.abs(last[:, 0].numpy() - cache.column("entropy")).mean() > tolerance:
        raise _another_model(cache.manifest, "the entropy that its head gives")
    earlier = ProgressBar(range(backend.n_layers - 1), desc="Reading", unit=" blocks", delay=1)
    return torch.stack([*map(after_block, earlier), last], dim=1)


def _check_is_the_caches_model(session: Session, made: Manifest) -> None:
    """By the stored identity. In another dtype the weights have another hash, so there the name must be the same."""
    live = manifest_of(session, made.sites, made.max_new_tokens, probe=False)
    # An edit makes another model. A plain hook, which is listed by its module's name, may only be watching.
    modules = set(session.backend.modules.values())
    then, now = (replace(each, user_hooks=[h for h in each.user_hooks if h not in modules]) for each in (made, live))
    changed = then.differences(now)
    ignored = [*DECODING, BEHAVIOUR]  # which take a run of the blocks to show, and none is run here
    if made.dtype != live.dtype and (made.model, made.n_layers, made.d_model) == (
        live.model,
        live.n_layers,
        live.d_model,
    ):
        ignored += ["dtype", WEIGHTS]
    if how := in_words(changed, ignore=ignored):
        raise _another_model(made, how)


def _another_model(made: Manifest, how: str) -> InputError:
    return InputError(f"This cache was made by another model ({made.model}), which differs in {how}. Pass that one.")


def _reduce(logits: Logits, gold: Int[Tensor, "row spelling"]) -> Float[Tensor, "row 3"]:
    best_gold = logits.gather(1, gold.clamp(min=0)).masked_fill(gold < 0, -torch.inf).amax(1, keepdim=True)
    rank = (1 + (logits > best_gold).sum(1)) * (gold >= 0).any(1)
    return torch.column_stack([entropy_of(log_probabilities(logits)), top_token(logits).float(), rank.float()])


def _curves(frame: pd.DataFrame, names: tuple[str, str]) -> pd.DataFrame:
    group = frame["known"].astype(object).map({True: names[0], False: names[1]}).fillna("no label")
    rows = frame.assign(group=group, rank=frame["gold_rank"].astype(float)).sort_values(
        "known", ascending=False, kind="stable"
    )
    ranks = rows.groupby(["group", "layer"], sort=False)["rank"]
    quartiles = {
        name: ranks.quantile(q).to_numpy()
        for name, q in (("gold_rank", 0.5), ("gold_rank_low", 0.25), ("gold_rank_high", 0.75))
    }
    curves = cell_means(rows, ["group", "layer"], ["entropy"]).assign(**quartiles)
    return curves.assign(side=curves["group"].map({names[0]: 0, names[1]: 1}).fillna(2).astype(int))


def _arrival(curves: pd.DataFrame, name: str) -> list[str]:
    ranks = curves[curves["group"] == name].set_index("layer")["gold_rank"]
    stays_on_top = (ranks == 1)[::-1].cummin()[::-1]
    if not stays_on_top.any():
        return []
    return [
        f"For most {name} questions, the gold answer's first token ranks first from block {stays_on_top.idxmax()} on."
    ]


def _compared(groups: Groups, tests: pd.DataFrame) -> str:
    top = tests.iloc[int(np.argmax(checked_r(tests).abs()))]
    if np.isnan(top["r_beyond"]):
        return groups.untestable()
    effect, differing = effect_of(top, "r_beyond", "p_beyond_adjusted"), tests[tests["p_beyond_adjusted"] <= LEVEL]
    if differing.empty:
        return (
            f"No difference in entropy was detected at any block between {groups.both_in_words}. The largest effect "
            f"size is {effect}. {groups.method_in_words}"
        )
    sides = differing.groupby(differing["r_beyond"].map(groups.higher), sort=False)
    where = " and ".join(f"for {name} questions at {blocks_in_words(rows['layer'])}" for name, rows in sides)
    return (
        f"Entropy is higher {where}. The difference is largest at block {top['layer']:.0f} (effect size {effect}). "
        f"{groups.method_in_words}"
    )
