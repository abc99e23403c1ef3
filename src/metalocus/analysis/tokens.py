"""Doubt along answers: how early right and wrong answers part ways, and where in one answer the model doubts."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from metalocus.analysis.groups import Groups, checked_cache, checked_effect, strongest
from metalocus.cache.cache import NAMES, Cache
from metalocus.errors import InputError
from metalocus.sites import is_whole_number
from metalocus.stats import LEVEL, cell_means
from metalocus.views.parts import Table, View
from metalocus.views.result import Result
from metalocus.views.tokens import ColouredAnswer, token_figure, token_sweep_figure

FEWEST_GOING = 5  # answers of a group that reach a token, for its mean to be drawn


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TokenSweep(Result):
    """`frame` compares the groups in each `measure`'s mean over an answer's first `tokens`, or all that it has."""

    onset: int | None
    """The fewest tokens after which mean entropy tells the groups apart, if it ever does."""
    curves: pd.DataFrame
    """For each group and position, the mean entropy of the answers that reach it."""

    def plot(self) -> Figure:
        return token_sweep_figure(self.frame, self.curves)


def token_sweep(cache: Cache, *, by_category: bool = True, seed: int = 0) -> TokenSweep:
    """Compare the groups in entropy and attention locality over the first 1, 2, 3, 4, 6, 8… tokens of the answer.

    Args:
        by_category: As in `entropy_test`.
        seed: The random seed of the permutations, which correct for every length and both measures at once.

    Example:
        >>> ml.token_sweep(cache).frame["tokens"].tolist()[:3]
        [1, 2, 3]
    """
    groups = Groups.of(cache, by_category=by_category)
    view, tokens = groups.cache, groups.cache.tokens
    counts = view.column("answer_tokens")
    lengths = _lengths(max(1, int(counts.max())))
    means = {"entropy": _running_means(tokens, "entropy", lengths, view.column("entropy"))}
    if len(tokens) and tokens["locality"].notna().all():
        usual = np.full(len(view), tokens["locality"].median())
        means["locality"] = _running_means(tokens, "locality", lengths, usual)
    frame = pd.MultiIndex.from_product([means, lengths], names=["measure", "tokens"]).to_frame(index=False)
    frame["n_reaching"] = [int((counts >= length).sum()) for length in frame["tokens"]]
    frame = frame.join(groups.compare(np.hstack(list(means.values())), adjust=True, seed=seed))
    frame["auroc"] = (1 + frame["r"]) / 2
    frame["passes"] = frame["p_beyond_adjusted"] <= LEVEL

    onsets = frame[frame["passes"]].groupby("measure")["tokens"].min()
    if frame["r_beyond"].isna().all():
        finding = groups.untestable()
    else:
        sentences = [_in_words(groups, rows, onsets.get(name)) for name, rows in frame.groupby("measure")]
        finding = " ".join([*sentences, groups.method_in_words])
    lacking = "Attention is left out: the model has no attention, or some answers were captured without it."
    return TokenSweep(
        frame=frame,
        finding=finding,
        caveats=groups.caveats if "locality" in means else (*groups.caveats, lacking),
        onset=int(onsets["entropy"]) if "entropy" in onsets else None,
        curves=_curves(groups, tokens),
    )


def _lengths(longest: int) -> list[int]:
    doubling = [2**power for power in range(longest.bit_length())]
    return sorted({length for length in (*doubling, *(3 * n for n in doubling)) if length < longest} | {longest})


def _running_means(
    tokens: pd.DataFrame, measure: str, lengths: list[int], when_empty: Float[np.ndarray, " question"]
) -> Float[np.ndarray, "question length"]:
    by_length = [tokens[tokens["position"] < length].groupby("row")[measure].mean() for length in lengths]
    means = np.column_stack([own.reindex(range(len(when_empty))) for own in by_length])
    return np.where(np.isnan(means), when_empty[:, None], means)


def _in_words(groups: Groups, rows: pd.DataFrame, onset: int | None) -> str:
    """Entropy's sentences open the finding, so they name the groups."""
    is_entropy = rows["measure"].iloc[0] == "entropy"
    noun, both = ("entropy", groups.both_in_words) if is_entropy else ("attention to nearby tokens", "them")
    if onset is None:
        return (
            f"No difference in {noun} was detected between {both} at any point of the answer. The largest effect size "
            f"is {checked_effect(strongest(rows))}."
        )
    passing = rows[rows["passes"]]
    first, best = passing.iloc[0], strongest(passing)
    when = "at the answer's first token" if onset == 1 else f"within the answer's first {onset} tokens"
    most = "the difference grows no larger later"
    if best["tokens"] != onset:
        most = f"the difference is largest over the first {best['tokens']} tokens ({checked_effect(best)})"
    return (
        f"{noun.capitalize()} starts to differ between {both} {when}. There it is higher for "
        f"{groups.higher(first['r_beyond'])} (effect size {checked_effect(first)}), and {most}."
    )


def _curves(groups: Groups, tokens: pd.DataFrame) -> pd.DataFrame:
    rows = tokens.assign(side=(~groups.known[tokens["row"]]).astype(int))
    rows = rows[rows.groupby(["side", "position"])["row"].transform("size") >= FEWEST_GOING]
    if rows.empty:
        return pd.DataFrame(columns=["side", "position", "entropy", "entropy_low", "entropy_high", "group"])
    curves = cell_means(rows, ["side", "position"], ["entropy"]).sort_values(["side", "position"], ignore_index=True)
    return curves.assign(group=[groups.names[side] for side in curves["side"]])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AnswerTokens(Result):
    """`frame` is this answer's part of `Cache.tokens`, and `sentences` its part of `Cache.sentences`."""

    question: str
    sentences: pd.DataFrame
    is_supplied: bool

    def plot(self) -> Figure:
        return token_figure(self.frame)

    def view(self) -> View:
        answer = ColouredAnswer.of(self.question, self.frame, "surprisal" if self.is_supplied else "entropy")
        table = Table("sentences", self.sentences.drop(columns="row"), "A sentence's doubt is its largest surprisal")
        return replace(super().view(), answer=answer, table=table if len(self.sentences) > 1 else None)


def show_tokens(cache: Cache, row: int) -> AnswerTokens:
    """Show where in one answer the model doubts.

    Tokens are coloured by entropy. A supplied response's are coloured by surprisal, since the model may have been
    sure of another token. An answer of several sentences also gets a table of each one's doubt.

    Args:
        row: The question's place in `cache.frame`.

    Example:
        >>> "".join(ml.show_tokens(cache, 0).frame["token"]) == cache.frame["answer"][0]
        True
    """
    size = len(checked_cache(cache))
    if not is_whole_number(row) or not -size <= int(row) < size:
        raise InputError(f"There is no row {row!r} in this cache. Give a whole number from 0 to {size - 1}.")
    row %= size
    one = cache[row]
    about, tokens, (question,) = one.frame.iloc[0], one.tokens.assign(row=row), one.questions
    caveats = ["The answer was cut off at the limit of tokens."] * (about["stop"] == "length")
    if tokens["token"].isna().any():
        caveats.append("This cache kept only the first token's text, so the others are shown by their ids.")
        tokens["token"] = tokens["token"].fillna(tokens["token_id"].map(" #{}".format))
    if tokens.empty:
        finding = "The answer is empty."
    else:
        finding = f"The model doubts most at {_peak(tokens, tokens['entropy'], 'entropy')}."
        if question.response is not None:
            finding += f" It is most surprised at {_peak(tokens, -tokens['logprob'], 'surprisal')}."
    gold = "" if pd.isna(about["gold"]) else f", and the gold answer is “{about['gold']}”"
    finding += f" The answer in row {row} {_label_in_words(about['known'], cache.names)}{gold}."
    sentences = one.sentences.assign(row=row)
    if sentences["doubt"].count() > 1:
        finding += f" Of its {len(sentences)} sentences, number {sentences['doubt'].argmax() + 1} has the most doubt."
    return AnswerTokens(
        frame=tokens,
        finding=finding,
        caveats=tuple(caveats),
        question=question.text,
        sentences=sentences,
        is_supplied=question.response is not None,
    )


def _label_in_words(known: bool | None, names: tuple[str, str]) -> str:
    if pd.isna(known):
        return "has no label"
    return f"is marked {('right', 'wrong')[not known]}" if names == NAMES else f"is in the group “{names[not known]}”"


def _peak(tokens: pd.DataFrame, nats: pd.Series, measure: str) -> str:
    token = tokens.loc[nats.idxmax()]
    return f"the token “{token['token']}” (position {token['position']}, {measure} {nats.max():.2f} nats)"
