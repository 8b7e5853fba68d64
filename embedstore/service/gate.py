"""What every request passes first: the access rules, the limits on size and number, and the clock."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from embedstore.service import limits
from embedstore.service.access import Access
from embedstore.service.limits import RefusalError
from embedstore.service.messages import error_reply
from embedstore.service.metrics import Metrics

DOCS_FILES, WEB_FILES = "/docs/files", "/web"
UNCOUNTED_BYTES = 8 * 2**20  # this much can be parsed whatever it holds

_PUBLIC = {"/", "/health", "/docs", "/openapi.json"}
_POLICY = b"default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
_DOCS_POLICY = (
    _POLICY + b"; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
)  # Swagger UI's needs


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, received, values, has_more = time.perf_counter(), 500, 0, 0, True

        async def receive_within_limits() -> Message:
            nonlocal received, values, has_more
            try:
                async with asyncio.timeout(limits.BODY_PAUSE_SECONDS if has_more else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The body stopped arriving; send it again.") from None
            has_more = message.get("more_body", False)
            if chunk := message.get("body", b""):
                received += len(chunk)
                self._bytes += len(chunk)
                self._check_size(received)
            if (
                received > UNCOUNTED_BYTES
                and (values := values + sum(map(chunk.count, b",[{"))) > limits.JSON_VALUES
            ):
                raise HTTPException(
                    413, f"The body holds more than {limits.JSON_VALUES:,} values; send less at once."
                )
            return message

        async def send_with_policy(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, policy = message["status"], _DOCS_POLICY if scope["path"] == "/docs" else _POLICY
                added = (b"content-security-policy", policy), (b"x-content-type-options", b"nosniff")
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        self._requests += 1
        try:
            await (self._refusal(scope) or self._app)(scope, receive_within_limits, send_with_policy)
        finally:
            self._requests -= 1
            self._bytes -= received
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.latency.labels(route, status).observe(time.perf_counter() - start)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers, path = Headers(scope=scope), scope["path"]
        is_public = scope["method"] in ("GET", "HEAD") and (
            path in _PUBLIC or path.startswith((f"{DOCS_FILES}/", f"{WEB_FILES}/"))
        )
        try:
            self._access.check(headers, is_public=is_public)
            if size := int(headers.get("content-length", 0)):
                self._check_size(size)
            if self._requests > limits.REQUESTS_IN_FLIGHT and path != "/health":
                raise HTTPException(
                    429, f"The server is at its limit of {limits.REQUESTS_IN_FLIGHT} requests; try again."
                )
        except (RefusalError, HTTPException) as error:
            return error_reply(error)
        return None

    def _check_size(self, size: int) -> None:
        """While FastAPI reads a body, it passes on only an HTTPException."""
        if size > limits.BODY_BYTES:
            raise HTTPException(
                413, f"The body is over the limit of {limits.BODY_BYTES // 2**20} MB; send less at once."
            )
        if self._bytes > limits.BODY_BYTES_IN_FLIGHT:
            raise HTTPException(429, "The server holds as many uploads as it can; try again.")
