"""The larger model that is asked what ours withholds."""

import asyncio
import os
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import openai
from pydantic import BaseModel, Field, ValidationError

from metalocus.serve.reply import ESCALATED, Outcome
from metalocus.serve.settings import Settings


class _Message(BaseModel):
    content: str


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Completion(BaseModel):
    """As much of a reply as is relayed. The client library checks none of it."""

    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None
    usage: _Usage | None = None


class Fallback:
    """Its reply is awaited whole, also for a stream, so that one which dies leaves an abstention and no half answer."""

    def __init__(self, settings: Settings) -> None:
        self.model, self.timeout = settings.fallback_model, settings.fallback_timeout
        # The library would send its own variables, such as OPENAI_API_KEY, to this address.
        others = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
        with patch.dict(os.environ, others, clear=True):
            self._client = openai.AsyncOpenAI(
                base_url=settings.fallback,
                api_key=settings.fallback_key or "none",
                max_retries=0,
                timeout=None,
                http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
            )

    async def answer(self, withheld: Outcome, model: str, body: dict[str, Any]) -> Outcome:
        """Its answer, or else `withheld` with the reason. That names neither its address nor what it said."""
        try:
            async with asyncio.timeout(self.timeout):
                raw = await self._client.chat.completions.with_raw_response.create(model=self.model or model, **body)
            reply = _Completion.model_validate_json(raw.http_response.content)
        except TimeoutError:
            cause = f"did not answer within {self.timeout:g} s"
        except openai.APIStatusError as error:
            cause = f"answered with HTTP status {error.status_code}"
        except openai.APIError:
            cause = "could not be reached, or broke off"
        except ValidationError:
            cause = "sent something that is not a chat completion with text"
        else:
            choice, usage = reply.choices[0], reply.usage or _Usage()
            relayed = {"text": choice.message.content, "finish_reason": choice.finish_reason or "stop"}
            parts: dict[str, Any] = relayed | usage.model_dump()
            return replace(withheld, decision=ESCALATED, certified=False, reasons=(), model=reply.model, **parts)
        return replace(withheld, reasons=(*withheld.reasons, f"The fallback {cause}."))

    async def close(self) -> None:
        await self._client.close()
