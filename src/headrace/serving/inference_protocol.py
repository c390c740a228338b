"""The Open Inference Protocol over HTTP, with Triton's extension for binary tensors.

An input is a raw column. Its tensors become the rows of Headrace's own requests, and join the same batches.
"""

import asyncio
import math
from collections.abc import Sequence
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response

from headrace.errors import HeadraceError, unknown_column
from headrace.serving.errors import RequestError
from headrace.serving.item_answers import ItemAnswers
from headrace.serving.live_model import LiveModel
from headrace.serving.messages import (
    MAX_COLUMNS,
    ItemsReply,
    RecommendBody,
    Row,
    RowsBody,
    decode,
    encode,
)
from headrace.serving.rows import is_binary, json_values
from headrace.serving.service import Service
from headrace.serving.tensors import (
    InputTensor,
    Parameters,
    binary_of,
    datatype_for,
    flat_values,
    rows_of,
)
from headrace.version import __version__

MAX_USERS = 1_024
_JSON_LENGTH = "Inference-Header-Content-Length"
_FILTERS = ("allow", "block")


class RequestedOutput(Struct):
    """The parameter `binary_data` says in which form to give it."""

    name: str
    parameters: Parameters = field(default_factory=dict)


class InferRequest(Struct):
    """Recommending reads the parameters `top_k`, `exclude_seen` and `where` (as JSON text)."""

    inputs: Annotated[list[InputTensor], Meta(max_length=MAX_COLUMNS)]
    id: str | None = None
    parameters: Parameters = field(default_factory=dict)
    outputs: Annotated[list[RequestedOutput], Meta(max_length=MAX_COLUMNS)] | None = None


class _Output(NamedTuple):
    datatype: str
    shape: list[int]
    values: Sequence[Any]


class InferenceProtocol:
    """The handlers of the routes under /v2. A model's version is its id."""

    def __init__(self, service: Service) -> None:
        self._service, self._name = service, service.settings.model_name

    async def server_metadata(self, request: Request, body: bytes) -> object:
        """Give the server's name, version and extensions."""
        return {"name": "headrace", "version": __version__, "extensions": ["binary_tensor_data"]}

    async def liveness(self, request: Request, body: bytes) -> object:
        """Succeed while the process is alive."""
        return {"live": True}

    async def readiness(self, request: Request, body: bytes) -> object:
        """Succeed if the model is loaded and its state can be reached."""
        await asyncio.to_thread(self._service.model.check_store)
        return {"ready": True}

    async def model_readiness(self, request: Request, body: bytes) -> object:
        """Succeed if this model is loaded and its state can be reached."""
        await asyncio.to_thread(self._model(request).check_store)
        return {"name": self._name, "ready": True}

    async def index(self, request: Request, body: bytes) -> object:
        """List the one model."""
        return [{"name": self._name, "version": self._service.model.id, "state": "READY"}]

    async def model_metadata(self, request: Request, body: bytes) -> object:
        """Give the model's inputs and outputs."""
        model = self._model(request)
        inputs = {
            name: _Output(_datatype(model, name), [-1, -1] if _takes_lists(model, name) else [-1], ())
            for name in _input_names(model)
        }
        if isinstance(model.answers, ItemAnswers):
            outputs = _item_outputs(model, [], [], -1)
        else:
            outputs = {name: _Output("FP32", [-1], ()) for name in model.answers.score_names}

        def described(tensors: dict[str, _Output]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": each.datatype, "shape": each.shape}
                for name, each in tensors.items()
            ]

        return {
            "name": self._name,
            "versions": [model.id],
            "platform": "headrace",
            "inputs": described(inputs),
            "outputs": described(outputs),
        }

    async def infer(self, request: Request, body: bytes) -> object:
        """Score rows, or recommend items to each user among some events."""
        model, length = self._model(request), request.headers.get(_JSON_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdigit() and len(length) < 10 and int(length) <= len(body)):
            raise RequestError(
                HTTPStatus.BAD_REQUEST, f"{_JSON_LENGTH} must count the bytes of the body's JSON."
            )
        infer = decode(memoryview(body)[: int(length)], InferRequest)
        binary = {name for name, dtype in model.reader.value_types.items() if is_binary(dtype)}
        if isinstance(model.answers, ItemAnswers) and model.answers.roles.item in binary:
            binary.update(_FILTERS)
        flat = flat_values(infer.inputs, memoryview(body)[int(length) :], binary)
        if isinstance(model.answers, ItemAnswers):
            filters = {name: flat.pop(name) for name in _FILTERS if name in flat}
            users, queries = _user_queries(
                model.answers, rows_of(infer.inputs, flat, ()), infer.parameters, filters
            )
            weight = sum(len(each.events or ()) for each in queries) + len(queries)
            replies = await self._service.ask(model, queries, weight)
            outputs = _item_outputs(model, users, replies, len(replies))
        else:
            rows = rows_of(infer.inputs, flat, [name for name in flat if _takes_lists(model, name)])
            (reply,) = await self._service.ask(model, [RowsBody(rows)], len(rows))
            outputs = {
                name: _Output("FP32", [len(scores)], [math.nan if each is None else each for each in scores])
                for name in model.answers.score_names
                for scores in [reply["scores" if name == "score" else name]]
            }
        return self._response(model, infer, outputs)

    def _model(self, request: Request) -> LiveModel:
        model, path = self._service.model, request.path_params
        if path["name"] != self._name:
            raise RequestError(HTTPStatus.NOT_FOUND, f"The model's name is {self._name!r}.")
        if path.get("version", model.id) != model.id:
            raise RequestError(HTTPStatus.NOT_FOUND, f"The model's only version is {model.id!r}.")
        return model

    def _response(self, model: LiveModel, infer: InferRequest, outputs: dict[str, _Output]) -> Response:
        tensors, binaries = list[dict[str, Any]](), list[bytes]()
        requested = {each.name: each for each in infer.outputs or map(RequestedOutput, outputs)}
        for name, wanted in requested.items():
            if name not in outputs:
                raise unknown_column(name, outputs, "the model's outputs")
            if wanted.parameters.get("classification") or "shared_memory_region" in wanted.parameters:
                raise HeadraceError(f"The output {name!r} asks for an extension that the server lacks.")
            datatype, shape, values = outputs[name]
            tensors.append({"name": name, "datatype": datatype, "shape": shape})
            if wanted.parameters.get("binary_data", infer.parameters.get("binary_data_output")):
                binaries.append(binary_of(datatype, values))
                tensors[-1]["parameters"] = {"binary_data_size": len(binaries[-1])}
            else:
                tensors[-1]["data"] = values
        reply = {"model_name": self._name, "model_version": model.id, "outputs": tensors}
        head = encode(reply if infer.id is None else reply | {"id": infer.id})
        if not binaries:
            return Response(head, media_type="application/json")
        headers = {_JSON_LENGTH: str(len(head))}
        return Response(b"".join([head, *binaries]), headers=headers, media_type="application/octet-stream")


def _input_names(model: LiveModel) -> list[str]:
    if not isinstance(model.answers, ItemAnswers):
        return model.answers.names
    roles = model.answers.roles
    return [*roles.names] if roles.user is None else [roles.user, *roles.names]


def _takes_lists(model: LiveModel, name: str) -> bool:
    """A model that recommends items takes events, also if its workflow takes lists of them."""
    is_ranker = not isinstance(model.answers, ItemAnswers)
    return is_ranker and name in model.reader.schema and model.reader.schema[name].is_list


def _datatype(model: LiveModel, name: str) -> str:
    return datatype_for(model.reader.value_types[name])


def _user_queries(
    answers: ItemAnswers, rows: list[Row], parameters: Parameters, filters: dict[str, list[Any]]
) -> tuple[list[Any], list[RecommendBody]]:
    """A query for each user, in their order. Users without items stand for their stored events."""
    roles = answers.roles
    options: dict[str, Any] = filters | {name: parameters.get(name) for name in ("top_k", "exclude_seen")}
    if (where := parameters.get("where")) is not None:
        options["where"] = decode(f'{{"where": {where}}}'.encode(), RecommendBody).where
    shared = decode(encode(options), RecommendBody)
    if not rows or roles.user not in rows[0]:
        return [], [msgspec.structs.replace(shared, events=rows)]
    by_user: dict[Any, list[Row]] = {}
    for row in rows:
        if (user := row[roles.user]) is None or isinstance(user, list | bool):
            raise HeadraceError(f"The input {roles.user!r} must have one id in each row.")
        by_user.setdefault(user, []).append(row)
    if len(by_user if roles.item in rows[0] else rows) > MAX_USERS:
        raise HeadraceError(
            f"The input {roles.user!r} has more than {MAX_USERS:,} users. Send several requests."
        )
    if roles.item in rows[0]:
        queries = [msgspec.structs.replace(shared, events=own) for own in by_user.values()]
        return list(by_user), queries
    users = [row.pop(roles.user) for row in rows]
    return users, [
        msgspec.structs.replace(shared, user=user, context=row) for user, row in zip(users, rows, strict=True)
    ]


def _item_outputs(
    model: LiveModel, users: list[Any], replies: list[ItemsReply], rows: int
) -> dict[str, _Output]:
    """A list that is shorter than the longest is padded, and `lengths` says where it ends."""
    assert isinstance(model.answers, ItemAnswers)
    roles, lengths = model.answers.roles, [len(each.items) for each in replies]
    datatype, width = _datatype(model, roles.item), max(lengths, default=-1)

    def padded(lists: list[list[Any]], padding: object) -> list[Any]:
        return [value for each in lists for value in (*each, *[padding] * (width - len(each)))]

    items = padded([each.items for each in replies], "" if datatype == "BYTES" else 0)
    outputs = {
        "items": _Output(datatype, [rows, width], items),
        "scores": _Output("FP32", [rows, width], padded([each.scores for each in replies], 0.0)),
        "lengths": _Output("INT32", [rows], lengths),
    }
    if roles.user is not None and (users or not replies):
        ids = json_values(model.reader.array(roles.user, users))
        outputs["users"] = _Output(_datatype(model, roles.user), [rows], ids)
    return outputs
