"""The questions' own columns of `Cache.frame`. A missing value is that of its column's dtype, and never `None`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from metalocus.questions.question import Question


def text_column(values: Sequence[str | None]) -> pd.api.extensions.ExtensionArray:
    """Of pandas' `str` dtype, also when every value is missing."""
    return pd.array(values, dtype=pd.StringDtype(na_value=np.nan))


def with_other_columns(frame: pd.DataFrame, questions: Sequence[Question]) -> pd.DataFrame:
    """`frame`, then the questions' groups if there are any, then the other columns of their file."""
    if any(question.group is not None for question in questions):
        frame = frame.assign(group=text_column([question.group for question in questions]))
    rows = [{name: np.nan if value is None else value for name, value in q.extra.items()} for q in questions]
    extra = pd.DataFrame(rows, index=frame.index).rename(columns=str)
    return frame.merge(extra, "left", left_index=True, right_index=True, suffixes=("", "_source"))
