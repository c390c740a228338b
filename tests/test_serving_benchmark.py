"""The checks of the serving benchmarks pass right replies, and can fail."""

import pytest

pytest.importorskip("uvicorn")

from benchmarks.serving.resilience import Writes, train
from benchmarks.serving.servers import Client
from benchmarks.serving.workloads import agrees, workload_of, write_large_catalogue
from tests.serving.harness import serving


def test_a_reply_to_another_request_does_not_agree(tmp_path):
    model, rows = write_large_catalogue(tmp_path, items=300, width=8)
    workload = workload_of(model, rows, "cpu")
    with serving(model) as server:
        _, reply = Client(server.port).send(workload.route, workload.bodies[0])
    assert [agrees(reply, expected) for expected in workload.expected[:3]] == [True, False, False]


def test_a_lost_event_is_found(tmp_path):
    train().save(tmp_path / "model")
    writes = Writes()
    with serving(tmp_path / "model") as server:
        writes.post(Client(server.port), 1)
        assert writes.check("test", server.port)
        writes.acknowledged.append(2)
        assert not writes.check("test", server.port)
