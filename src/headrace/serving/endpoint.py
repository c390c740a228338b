"""What surrounds every route: the check of the caller, reading the body, errors as JSON, and metrics."""

import asyncio
import hmac
import logging
import time
import zlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import HeadraceError
from headrace.serving.errors import RequestError
from headrace.serving.messages import MAX_BODY_BYTES, ErrorReply, encode
from headrace.serving.service import Service
from headrace.serving.settings import API_KEY_VARIABLE

_log = logging.getLogger(__name__)

BODY_SECONDS = 30
_MAX_ERROR_LENGTH = 1_000
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

Handler = Callable[[Request, bytes], Awaitable[object]]
"""From a request and its body to a Response, or to anything that can be JSON."""


class Endpoint:
    """The ASGI application of one route. An open one needs no API key. Without a `method`, it takes any."""

    def __init__(
        self, service: Service, route: str, method: str | None, handler: Handler, *, is_open: bool
    ) -> None:
        self._method = method
        self._route, self._handler, self._metrics = route, handler, service.metrics
        settings = service.settings
        self._key = None if is_open or not settings.api_key else settings.api_key.encode()
        # Any page that a browser on this machine opens can send a POST to loopback.
        self._refuses_pages = not (is_open or settings.api_key or settings.allow_unauthenticated)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers = time.perf_counter(), dict(scope["headers"])
        try:
            self._check_caller(headers)
            if self._method not in (None, "GET" if scope["method"] == "HEAD" else scope["method"]):
                raise RequestError(HTTPStatus.METHOD_NOT_ALLOWED, f"This route takes {self._method}.")
            body = await _body(headers, receive) if self._method == "POST" else b""
            reply = await self._handler(Request(scope), body)
            response = reply if isinstance(reply, Response) else _json_response(reply)
        except ClientDisconnect:
            return
        except HeadraceError as error:
            status = error.status if isinstance(error, RequestError) else HTTPStatus.UNPROCESSABLE_ENTITY
            response = _error_response(status, str(error))
            if status == HTTPStatus.METHOD_NOT_ALLOWED:
                response.headers["Allow"] = str(self._method)
        except Exception:
            _log.exception("A request to %s failed.", self._route)
            response = _error_response(
                HTTPStatus.INTERNAL_SERVER_ERROR, "The server failed. Its log says why."
            )
        self._metrics.count_request(self._route, response.status_code, time.perf_counter() - start)
        await response(scope, receive, send)

    def _check_caller(self, headers: dict[bytes, bytes]) -> None:
        if self._refuses_pages and b"origin" in headers:
            raise RequestError(
                HTTPStatus.FORBIDDEN,
                f"Requests from web pages are refused, unless the server has a key in {API_KEY_VARIABLE} or "
                "was started with --allow-unauthenticated.",
            )
        if self._key is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            given = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
            if not hmac.compare_digest(given, self._key):
                raise RequestError(
                    HTTPStatus.UNAUTHORIZED, "Give the API key in the header `Authorization: Bearer KEY`."
                )


def _json_response(content: object, status: int = HTTPStatus.OK) -> Response:
    return Response(encode(content), status, media_type="application/json")


def _error_response(status: HTTPStatus, message: str) -> Response:
    if len(message) > _MAX_ERROR_LENGTH:  # It quotes a caller's text. The fix is at its end.
        message = f"{message[: _MAX_ERROR_LENGTH // 2]} ... {message[-_MAX_ERROR_LENGTH // 2 :]}"
    response = _json_response(ErrorReply(message.encode(errors="replace").decode()), status)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    return response


async def _body(headers: dict[bytes, bytes], receive: Receive) -> bytes:
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    parts, size, has_more = [], 0, True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while has_more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                parts.append(message.get("body", b""))
                if (size := size + len(parts[-1])) > MAX_BODY_BYTES:
                    raise _too_large()
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise RequestError(
            HTTPStatus.REQUEST_TIMEOUT, f"The body did not arrive within {BODY_SECONDS} seconds."
        ) from None
    body, encoding = b"".join(parts), headers.get(b"content-encoding", b"identity").lower()
    return body if encoding == b"identity" else _decompressed(body, encoding)


def _decompressed(body: bytes, encoding: bytes) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Encoding must be gzip or deflate.")
    try:
        body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(
            HTTPStatus.BAD_REQUEST, f"The body is not in its Content-Encoding: {error}."
        ) from None
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    return body


def _too_large() -> RequestError:
    return RequestError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"The body has more than {MAX_BODY_BYTES:,} bytes. Send it as several requests.",
    )
