"""One chat request over HTTP, from its body to the last byte of its reply, or to the caller's leaving."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from metalocus.serve.batching import Batcher
from metalocus.serve.fallback import Fallback
from metalocus.serve.metrics import Metrics
from metalocus.serve.reply import ABSTAINED, Outcome, Reply, event
from metalocus.serve.request import ChatRequest, Refusal
from metalocus.serve.ticket import Call, News

BODY_SECONDS = 30
NO_BUFFERING = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Desk:
    """Takes as many requests as there is room for."""

    def __init__(self, batcher: Batcher, model: str) -> None:
        self.batcher, self.model, self.settings = batcher, model, batcher.settings
        self.fallback = Fallback(self.settings) if self.settings.fallback else None
        self.metrics = Metrics(batcher, has_fallback=self.fallback is not None)
        self.n_in_flight = 0
        self.metrics.in_flight.set_function(lambda: self.n_in_flight)

    async def take(self, http: Request) -> Response:
        return _Later(partial(self._exchange, ChatRequest.read(await self._body(http))))

    async def _body(self, http: Request) -> bytes:
        limit, body = self.settings.max_body_bytes, bytearray()
        too_large = Refusal(413, f"The body is larger than the limit of {limit:,} bytes.", code="request_too_large")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in http.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
        return bytes(body)

    async def _exchange(self, request: ChatRequest, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.batcher.is_alive():
            raise Refusal(503, "The model has stopped.")
        if self.n_in_flight >= self.settings.max_batch + self.settings.max_queue:
            raise Refusal(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
        inbox: asyncio.Queue[News] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def tell(news: News) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, news)

        call = Call(request, request.question(self.batcher.abstainer.prompt), tell)
        self.n_in_flight += 1
        self.batcher.submit(call)
        replying = asyncio.create_task(self._reply(request, self._news(call, inbox), scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
            else:
                self.metrics.disconnects.inc()
        finally:
            self.n_in_flight -= 1
            call.is_abandoned = True
            replying.cancel()
            leaving.cancel()

    async def _news(self, call: Call, inbox: asyncio.Queue[News]) -> AsyncIterator[News]:
        """The model's, with an abstention escalated."""
        began = time.monotonic()
        while isinstance(news := await inbox.get(), str):
            yield news
        if isinstance(news, Outcome):
            if news.decision == ABSTAINED and self.fallback:
                body = call.request.for_fallback(call.question)
                news = await self.fallback.answer(news, call.request.model or self.model, body)
            self.metrics.record(news, time.monotonic() - began)
        yield news

    async def _reply(
        self, request: ChatRequest, news: AsyncIterator[News], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The status line waits for the first news, so that a refusal is an HTTP error in a stream too."""
        first, reply = await anext(news), Reply(self.model)
        if isinstance(first, Refusal):
            raise first
        if isinstance(first, Outcome) and not request.stream:
            return await JSONResponse(reply.completion(first))(scope, receive, send)

        async def events(latest: News) -> AsyncIterator[str]:
            while isinstance(latest, str):
                yield reply.chunks(latest)
                latest = await anext(news)
            if isinstance(latest, Refusal):
                self.metrics.errors.labels(latest.status).inc()
                yield event(latest.body)
            else:
                options = request.stream_options
                yield reply.last_chunks(latest, with_usage=bool(options and options.include_usage))

        stream = StreamingResponse(events(first), media_type="text/event-stream", headers=NO_BUFFERING)
        return await stream.stream_response(send)


class _Later(Response):
    """A response that is worked out while it has the connection, and so can see the caller leave."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)
