"""One answer, with each token coloured by the model's doubt."""

from dataclasses import dataclass, replace

import pandas as pd
from plotly.graph_objects import Figure

from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.sites import is_whole_number
from metalocus.views.parts import View
from metalocus.views.result import Result
from metalocus.views.tokens import ColouredAnswer, token_figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AnswerTokens(Result):
    """`frame` is this answer's part of `Cache.tokens`."""

    question: str
    is_supplied: bool

    def plot(self) -> Figure:
        return token_figure(self.frame)

    def view(self) -> View:
        answer = ColouredAnswer.of(self.question, self.frame, "surprisal" if self.is_supplied else "entropy")
        return replace(super().view(), answer=answer)


def show_tokens(cache: Cache, row: int) -> AnswerTokens:
    """Show where in one answer the model doubts.

    Tokens are coloured by entropy. A supplied response's are coloured by surprisal, since the model may have been
    sure of another token.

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
        caveats.append("Format 1 kept only the first token's text, so the others are shown by their ids.")
        tokens["token"] = tokens["token"].fillna(tokens["token_id"].map(" #{}".format))
    label = "has no label" if pd.isna(about["known"]) else f"is {cache.names[not about['known']]}"
    finding = f"Row {row} {label}" + ("" if pd.isna(about["gold"]) else f"; the gold answer is “{about['gold']}”")
    if tokens.empty:
        finding += ". Its answer is empty."
    else:
        finding += f". The model doubts most at {_peak(tokens, tokens['entropy'])}."
        if question.response is not None:
            finding += f" It is most surprised at {_peak(tokens, -tokens['logprob'])}."
    return AnswerTokens(
        frame=tokens,
        finding=finding,
        caveats=tuple(caveats),
        question=question.text,
        is_supplied=question.response is not None,
    )


def _peak(tokens: pd.DataFrame, nats: pd.Series) -> str:
    token = tokens.loc[nats.idxmax()]
    return f"position {token['position']}, “{token['token']}” ({nats.max():.2f} nats)"
