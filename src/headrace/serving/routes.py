"""The ASGI application: Headrace's own routes, those for operations, and the OpenAPI document of both."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from headrace.serving.endpoint import Endpoint, Handler
from headrace.serving.errors import RequestError
from headrace.serving.inference_protocol import InferenceProtocol, InferRequest
from headrace.serving.live_model import Query
from headrace.serving.messages import (
    ErrorReply,
    ItemsReply,
    RecommendBody,
    RowsBody,
    ScoresReply,
    SimilarBody,
    StatusReply,
    StoredReply,
    decode,
)
from headrace.serving.metrics import CONTENT_TYPE
from headrace.serving.service import Service
from headrace.version import __version__


class _ApiRoute(NamedTuple):
    """A route. The docstring of its handler describes it in the OpenAPI document."""

    method: str
    path: str
    handler: Handler
    body: type | None = None
    reply: type = dict
    is_open: bool = False


class _Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def score(self, request: Request, body: bytes) -> object:
        """Score raw rows with a ranking model."""
        query = decode(body, RowsBody)
        return await self._answer_to(query, len(query.rows))

    async def recommend(self, request: Request, body: bytes) -> object:
        """Recommend items to one user. A user without events gets popular items."""
        query = decode(body or b"{}", RecommendBody)
        return await self._answer_to(query, len(query.events or ()))

    async def similar(self, request: Request, body: bytes) -> object:
        """Give the items that are most like one item."""
        return await self._answer_to(decode(body, SimilarBody), 1)

    async def events(self, request: Request, body: bytes) -> object:
        """Store events, which count in users' histories and in rolling features."""
        posted = decode(body, RowsBody)
        reply = await self._service.events.submit(posted, len(posted.rows))
        self._service.metrics.stored_rows.labels("events").inc(reply.stored)
        return reply

    async def items(self, request: Request, body: bytes) -> object:
        """Add items, or change some of their columns."""
        posted = decode(body, RowsBody)
        reply = await self._service.items.submit(posted, len(posted.rows))
        self._service.metrics.stored_rows.labels("items").inc(reply.stored)
        return reply

    async def health(self, request: Request, body: bytes) -> object:
        """Succeed while the process is alive."""
        return self._service.model.status()

    async def readiness(self, request: Request, body: bytes) -> object:
        """Succeed if the model is loaded and its state can be reached."""
        await asyncio.to_thread(self._service.model.check_store)
        return self._service.model.status()

    async def metrics(self, request: Request, body: bytes) -> object:
        """Give the metrics in Prometheus' text format."""
        return Response(self._service.metrics.exposition(), media_type=CONTENT_TYPE)

    async def _answer_to(self, query: Query, rows: int) -> object:
        return (await self._service.ask(self._service.model, [query], rows))[0]


def application(service: Service) -> Router:
    """While it runs, the service watches the model's folder. It closes the service at its end."""
    own, protocol = _Handlers(service), InferenceProtocol(service)

    async def openapi(request: Request, body: bytes) -> object:
        """Give this document."""
        return _openapi(operations)

    async def not_found(request: Request, body: bytes) -> object:
        raise RequestError(HTTPStatus.NOT_FOUND, "There is no such route. See /openapi.json.")

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        service.start_watching()
        yield
        await asyncio.to_thread(service.close)

    operations = [
        _ApiRoute("POST", "/v1/recommend", own.recommend, RecommendBody, ItemsReply),
        _ApiRoute("POST", "/v1/score", own.score, RowsBody, ScoresReply),
        _ApiRoute("POST", "/v1/similar", own.similar, SimilarBody, ItemsReply),
        _ApiRoute("POST", "/v1/events", own.events, RowsBody, StoredReply),
        _ApiRoute("POST", "/v1/items", own.items, RowsBody, StoredReply),
        _ApiRoute("GET", "/healthz", own.health, reply=StatusReply, is_open=True),
        _ApiRoute("GET", "/readyz", own.readiness, reply=StatusReply, is_open=True),
        _ApiRoute("GET", "/metrics", own.metrics, reply=str),
        _ApiRoute("GET", "/openapi.json", openapi),
        _ApiRoute("GET", "/v2", protocol.server_metadata),
        _ApiRoute("GET", "/v2/health/live", protocol.liveness, is_open=True),
        _ApiRoute("GET", "/v2/health/ready", protocol.readiness, is_open=True),
        _ApiRoute("POST", "/v2/repository/index", protocol.index, reply=list),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        operations += [
            _ApiRoute("POST", f"{model}/infer", protocol.infer, InferRequest),
            _ApiRoute("GET", model, protocol.model_metadata),
            _ApiRoute("GET", f"{model}/ready", protocol.model_readiness, is_open=True),
        ]
    routes = [
        Route(each.path, Endpoint(service, each.path, each.method, each.handler, is_open=each.is_open))
        for each in operations
    ]
    other = Endpoint(service, "other", None, not_found, is_open=True)
    return Router(routes, redirect_slashes=False, default=other, lifespan=lifespan)


def _openapi(operations: list[_ApiRoute]) -> dict[str, Any]:
    kinds = list({ErrorReply, *(kind for each in operations for kind in (each.body, each.reply) if kind)})
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")

    def content(kind: type) -> dict[str, Any]:
        return {"text/plain" if kind is str else "application/json": {"schema": schemas[kinds.index(kind)]}}

    paths = {}
    for each in operations:
        names = [name for name in ("name", "version") if f"{{{name}}}" in each.path]
        described = {
            "summary": inspect.getdoc(each.handler) or "",
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
            ],
            "security": [] if each.is_open else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Success.", "content": content(each.reply)},
                "default": {"description": "A refusal.", "content": content(ErrorReply)},
            },
        }
        if each.body is not None:
            described["requestBody"] = {"required": True, "content": content(each.body)}
        paths[each.path] = {each.method.lower(): described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": dict(sorted(components.items())),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
