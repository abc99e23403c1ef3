"""The report's table of questions, each with its answer's tokens."""

from itertools import pairwise

import numpy as np
import pandas as pd

MOST_TOKENS = 1_000_000  # the rows after them open without their tokens
LONGEST_PASSAGE = 600


def question_table(frame: pd.DataFrame, tokens: pd.DataFrame, names: tuple[str, str]) -> pd.DataFrame:
    """Seven columns to show, and then what a row opens. `tokens` is `Cache.tokens`."""
    table = frame[["question", "category", "answer", "gold"]].reset_index(names="row")
    table["group"] = frame["known"].astype(object).map({True: names[0], False: names[1]})
    table["entropy"] = frame["entropy"].round(4)
    table["passage"] = frame["context"].astype("string").str[:LONGEST_PASSAGE] if "context" in frame else None

    tokens = tokens[:MOST_TOKENS]
    text = tokens["token"].fillna(tokens["token_id"].map(" #{}".format))
    numbers = tokens["entropy"].round(2), np.exp(tokens["logprob"]).round(3)
    triples = list(zip(text, *numbers, strict=True))
    starts = np.searchsorted(tokens["row"], np.arange(len(table) + 1))
    table["tokens"] = [triples[start:stop] for start, stop in pairwise(starts)]
    return table
