"""Token ids that a user gives in place of text."""

from typing import Any

import numpy as np

from metalocus.errors import InputError
from metalocus.text.render import Tokens


def as_ids(value: Any) -> Tokens:
    listed = value.tolist() if hasattr(value, "tolist") else value
    listed = listed if isinstance(listed, list | tuple) else [listed]
    if len(listed) == 1 and isinstance(listed[0], list):  # to_tokens gives a batch of one
        listed = listed[0]
    if not listed or not all(type(token) is int or isinstance(token, np.integer) for token in listed):
        raise InputError("Token ids must be one row of whole numbers, such as model.to_tokens(text) gives.")
    return np.clip(listed, -1, 2**31 - 1).astype(np.int32)
