"""A client for an OpenAI-compatible endpoint that the user names, such as a judge or a server's fallback."""

import os
from typing import Any, TypeVar
from unittest.mock import patch

import openai

Client = TypeVar("Client", openai.OpenAI, openai.AsyncOpenAI)


def endpoint_client(kind: type[Client], url: str, key: str | None, *, retries: int, timeout: float | None) -> Client:
    """It sends only `key`, and only to `url`: no `OPENAI_*` variable is read, and no redirect is followed."""
    http: Any = openai.DefaultAsyncHttpxClient if kind is openai.AsyncOpenAI else openai.DefaultHttpxClient
    others = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    with patch.dict(os.environ, others, clear=True):
        return kind(
            base_url=url,
            api_key=key or "none",
            max_retries=retries,
            timeout=timeout,
            http_client=http(follow_redirects=False),
        )
