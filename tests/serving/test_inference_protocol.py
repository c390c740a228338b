"""The Open Inference Protocol, as Triton's own client speaks it."""

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from tests.serving.harness import events, offline, serving, to_json

triton = pytest.importorskip("tritonclient.http")

PAST = events(600)
TYPES = {
    "user": np.int32,
    "item": object,
    "time": object,
    "dwell": np.float32,
    "device": object,
    "count": np.int64,
}


def tensor(name, array, binary=True):
    datatype = triton.np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def tensors(rows, binary=True, shape=(-1,)):
    return [
        tensor(name, np.array([row[name] for row in rows], dtype).reshape(shape), binary)
        for name, dtype in TYPES.items()
        if name in rows[0]
    ]


def connected(client):
    return triton.InferenceServerClient(f"127.0.0.1:{client.port}", network_timeout=120)


def test_health_and_metadata(trained):
    with serving(trained("multi-task")) as server, connected(server) as client:
        version = server.get("/readyz")["model"]
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("shop")
        assert client.is_model_ready("shop", version)
        assert not client.is_model_ready("other")
        assert not client.is_model_ready("shop", "0")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_repository_index() == [{"name": "shop", "version": version, "state": "READY"}]
        metadata = client.get_model_metadata("shop")
    inputs = {each["name"]: each["datatype"] for each in metadata["inputs"]}
    assert inputs == {"user": "INT64", "item": "BYTES", "dwell": "FP64", "device": "BYTES", "count": "INT64"}
    assert [each["name"] for each in metadata["outputs"]] == ["score", "score_click", "score_buy"]


def test_scores_as_binary_and_as_json(trained):
    model, rows = hr.Recommender.load(trained("multi-task"), device="cpu"), PAST[:4]
    with serving(trained("multi-task")) as server, connected(server) as client:
        for binary, shape, compression in (
            (True, (-1,), None),
            (False, (-1, 1), "gzip"),
            (True, (-1, 1), "deflate"),
        ):
            outputs = [
                triton.InferRequestedOutput("score_buy", binary),
                triton.InferRequestedOutput("score", False),
            ]
            result = client.infer(
                "shop",
                tensors(rows, binary, shape),
                outputs=outputs,
                request_id="7",
                request_compression_algorithm=compression,
            )
            assert result.get_response()["id"] == "7"
            assert ("data" in result.get_output("score_buy")) != binary
            for name in ("score", "score_buy"):
                assert result.as_numpy(name) == pytest.approx(offline(model, rows)[name], abs=1e-6)

        given = [rows[0] | {"dwell": np.nan, "item": ""}, rows[1]]
        inputs = [*tensors(given), tensor("count__nulls", np.array([False, True]))]
        meant = [rows[0] | {"dwell": None, "item": None}, rows[1] | {"count": None}]
        assert client.infer("shop", inputs).as_numpy("score") == pytest.approx(offline(model, meant)["score"])
        with pytest.raises(triton.InferenceServerException, match=r"422.*'user'"):
            client.infer("shop", tensors(rows)[1:])
        with pytest.raises(triton.InferenceServerException, match="'user' has 2"):
            client.infer("shop", [tensors(rows[:2])[0], *tensors(rows)[1:]])


def test_lists_as_rectangles_or_as_values_and_offsets(tmp_path):
    workflow = hr.Workflow(["tags"] >> ops.Categorify()).fit(pa.table({"tags": [[1, 2], [3]]}))
    model = hr.Recommender(workflow, hr.models.DCN(workflow.output_schema))
    model.save(tmp_path / "shop")
    ragged = [tensor("tags__values", np.array([3, 1, 2])), tensor("tags__offsets", np.array([0, 1, 1, 3]))]
    with serving(tmp_path / "shop") as server, connected(server) as client:
        for inputs, lists in (
            (ragged, [[3], [], [1, 2]]),
            ([tensor("tags", np.array([[1], [3]]))], [[1], [3]]),
        ):
            expected = pytest.approx(offline(model, {"tags": lists})["score"])
            assert client.infer("shop", inputs).as_numpy("score") == expected
            assert server.post("score", rows=[{"tags": each} for each in lists])["scores"] == expected
        with pytest.raises(triton.InferenceServerException, match="tags__offsets"):
            client.infer("shop", [ragged[0], tensor("tags__offsets", np.array([0, 9]))])


@pytest.mark.parametrize("binary", [True, False])
def test_recommendations_for_several_users(copied, binary):
    model = hr.Recommender.load(folder := copied("two-tower"), device="cpu")
    rows = [row for row in PAST if row["user"] in (3, 8) and row["dwell"]]
    allowed = [rows[0]["item"], "i50", "i51", "i52", "i53"]
    expected = offline(model, rows, top_k=9, exclude_seen=True, allow=allowed, where=[("stock", ">", 0)])
    parameters = {"top_k": 9, "exclude_seen": True, "where": '[["stock", ">", 0]]'}
    allow = tensor("allow", np.array(allowed, object), binary)
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("users", "items", "scores", "lengths")]
    with serving(folder) as server, connected(server) as client:
        server.post("events", rows=rows)
        for inputs in (tensors(rows, binary), tensors([{"user": 8}, {"user": 3}], binary)):
            result = client.infer("shop", [*inputs, allow], outputs=outputs, parameters=parameters)
            found = list(zip(*(result.as_numpy(each.name()) for each in outputs), strict=True))
            assert sorted(each[0] for each in found) == [3, 8]
            for user, items, scores, length in found:
                row = expected["user"].index(user)
                assert [each.decode() if binary else each for each in items[:length]] == expected["items"][
                    row
                ]
                assert scores[:length] == pytest.approx(expected["scores"][row], rel=1e-4)
        popular = [each.decode() for each in client.infer("shop", []).as_numpy("items")[0]]
        assert popular == server.post("recommend")["items"]


@pytest.mark.parametrize(
    ("datatype", "size", "raw"),
    [
        ("INT64", 8, b"1234"),
        ("INT64", 4, b"1234"),
        ("INT8", 1, b"12"),
        ("BYTES", 5, b"\xff\0\0\0a"),
        ("BYTES", 5, b"\1\0\0\0\xff"),
        ("BYTES", 2, b"ab"),
    ],
)
def test_binary_data_that_does_not_fit_is_refused(trained, datatype, size, raw):
    described = {"name": "item", "shape": [1], "datatype": datatype, "parameters": {"binary_data_size": size}}
    head, path = to_json({"inputs": [described]}), "/v2/models/shop/infer"
    with serving(trained("ranking")) as client:
        status, reply = client.request(
            "POST", path, head + raw, {"Inference-Header-Content-Length": len(head)}
        )
        assert status == 422
        assert "'item'" in reply["error"] or "binary_data_size" in reply["error"]
        assert client.request("POST", path, head, {"Inference-Header-Content-Length": 999})[0] == 400
