"""The servers that a team would write around `predict`. It runs as a script, on any release of Headrace.

python peers.py fastapi|litserve MODEL PORT DEVICE [SESSION COLUMN]
"""

import sys
import warnings
from itertools import accumulate, pairwise
from typing import Any

import litserve
import msgspec
import pyarrow as pa
import uvicorn
from fastapi import FastAPI, Request, Response


class _Model:
    """Answers a list of bodies with one call to `predict`."""

    def __init__(self, folder: str, device: str, session: str | None) -> None:
        import headrace as hr

        warnings.simplefilter("ignore")
        self._recommender, self._session = hr.Recommender.load(folder, device=device), session
        self._schema = self._recommender.workflow.input_schema.to_arrow()

    def __call__(self, bodies: list[Any]) -> list[dict[str, Any]]:
        if self._session is None:
            scores = self._predict([row for body in bodies for row in body["rows"]])["score"].to_pylist()
            ends = accumulate((len(body["rows"]) for body in bodies), initial=0)
            return [{"scores": scores[start:stop]} for start, stop in pairwise(ends)]
        rows = [row | {self._session: place} for place, body in enumerate(bodies) for row in body["events"]]
        return list(self._predict(rows).select(["items", "scores"]).to_pylist())

    def _predict(self, rows: list[dict[str, Any]]) -> pa.Table:
        return self._recommender.predict(pa.Table.from_pylist(rows, self._schema))


class BatchingApi(litserve.LitAPI):
    """LitServe's dynamic batching around the model."""

    arguments: tuple[str, str, str | None]

    def setup(self, device: str) -> None:
        self._model = _Model(*self.arguments)

    def decode_request(self, request: Request) -> Any:
        return request

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, bodies: list[Any]) -> list[dict[str, Any]]:
        return self._model(bodies)


def main(peer: str, folder: str, port: str, device: str, session: str | None = None) -> None:
    route = "/v1/score" if session is None else "/v1/recommend"
    if peer == "litserve":
        # Its batches fill, and it is fastest, with the queue of ZeroMQ and a long wait.
        api = BatchingApi(max_batch_size=64, batch_timeout=0.05, api_path=route)
        api.arguments = (folder, device, session)
        server = litserve.LitServer(
            api, accelerator="cpu", timeout=False, fast_queue=True, healthcheck_path="/readyz"
        )
        server.run("127.0.0.1", int(port), log_level="warning", generate_client_file=False)
        return

    app, model = FastAPI(), _Model(folder, device, session)

    # FastAPI at its fastest: no thread pool, no pydantic, and the same JSON library as `headrace serve`.
    @app.post(route)
    async def answer(request: Request) -> Response:
        (reply,) = model([msgspec.json.decode(await request.body())])
        return Response(msgspec.json.encode(reply), media_type="application/json")

    app.get("/readyz")(lambda: {})
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
