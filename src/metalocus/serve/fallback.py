"""The larger model that is asked what ours withholds."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

import openai
from pydantic import BaseModel, Field, ValidationError

from metalocus.endpoints import endpoint_client
from metalocus.serve.completion import ESCALATED, Completion
from metalocus.serve.protocol import ChatBody
from metalocus.serve.settings import Settings

log = logging.getLogger("metalocus.serve")
FORWARDED = {"temperature", "top_p", "seed", "stop", "max_tokens", "max_completion_tokens"}
FORWARDED |= {"frequency_penalty", "presence_penalty"}  # but no logit_bias: its ids are our model's
# Other servers' finish reasons in OpenAI's words. Any that is not here is "stop".
FINISH_REASONS = dict.fromkeys(("length", "max_tokens", "model_length", "abort", "error"), "length")
FINISH_REASONS["content_filter"] = "content_filter"
TEXT_PARTS = ("text", "output_text")


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: Any = None

    @property
    def text(self) -> str:
        """Without any parts that hold a thought."""
        content = self.message.content or ""
        return content if isinstance(content, str) else "".join(own.text for own in content if own.type in TEXT_PARTS)


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(BaseModel):
    """As much of its chat completion as is relayed. The client library checks none of it."""

    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None
    usage: _Usage | None = None


class Fallback:
    """A client of the larger model. Its reply is awaited whole, also for a stream, so no failure leaves half of one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = endpoint_client(
            openai.AsyncOpenAI, str(settings.fallback), settings.fallback_key, retries=0, timeout=None
        )

    async def answer(self, abstention: Completion, body: ChatBody, our_model: str) -> Completion:
        """Its answer, or else `abstention` with the reason. That names neither its address nor what it said."""
        timeout, its_words = self._settings.fallback_timeout, ""
        try:
            async with asyncio.timeout(timeout):
                response = await self._ask(body, self._settings.fallback_model or body.model or our_model)
        except TimeoutError:
            cause = f"did not answer within {timeout:g} s"
        except openai.APIStatusError as error:
            cause, its_words = f"answered with HTTP status {error.status_code}", self._for_the_log(error, body)
        except openai.APIError:
            cause = "could not be reached, or broke off"
        except ValidationError:
            cause = "sent something that is not a chat completion with text"
        else:
            escalated = _relayed(abstention, response, body.stops)
            if escalated.text.strip():
                return escalated
            is_cut_off = escalated.finish_reason == "length"
            cause = "used up its limit of tokens before it wrote a word" if is_cut_off else "sent an empty reply"
        log.warning("The fallback %s.%s", cause, its_words)
        return replace(abstention, reasons=[*abstention.reasons, f"The fallback {cause}."])

    async def close(self) -> None:
        await self._client.close()

    async def _ask(self, body: ChatBody, model: str) -> _Response:
        """OpenAI's reasoning models refuse most options, so after a refusal only the limit of tokens is sent."""
        create: Any = self._client.chat.completions.with_raw_response.create
        messages, options = body.plain_messages(), body.model_dump(include=FORWARDED, exclude_none=True)
        fewest = {"max_completion_tokens": body.limit} if body.limit else {}
        try:
            raw = await create(model=model, messages=messages, **options)
        except (openai.BadRequestError, openai.UnprocessableEntityError):
            if options == fewest:
                raise
            raw = await create(model=model, messages=messages, **fewest)
        return _Response.model_validate_json(raw.http_response.content)

    def _for_the_log(self, error: openai.APIStatusError, body: ChatBody) -> str:
        """Its own message, without the key or any text of the request that it repeats."""
        message = str(error.body.get("message", "") if isinstance(error.body, dict) else "")[:10_000]
        for private in filter(None, [self._settings.fallback_key, *body.texts]):
            message = message.replace(private, "…")
        return f" It said: {message[:300]!r}" if message else ""


def _relayed(abstention: Completion, response: _Response, stops: list[str]) -> Completion:
    choice, usage = response.choices[0], response.usage or _Usage()
    found = [at for stop in stops if (at := choice.text.find(stop)) >= 0]  # it may not have been told of them
    return replace(
        abstention,
        decision=ESCALATED,
        certified=False,
        reasons=(),
        model=response.model,
        text=choice.text[: min(found, default=None)],
        finish_reason="stop" if found else FINISH_REASONS.get(str(choice.finish_reason).lower(), "stop"),
        prompt_tokens=usage.prompt_tokens or 0,
        completion_tokens=usage.completion_tokens or 0,
    )
