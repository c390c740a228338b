"""The models that the serving benchmarks load, and requests for them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from headrace import ops
from headrace.serving.event_roles import EventRoles
from headrace.tasks.registry import family_of

SESSION_LENGTH, BODIES = 20, 500


class Workload(NamedTuple):
    """Requests for one route, and what `predict` answers to the first few. `session` groups the events."""

    route: str
    bodies: list[dict[str, Any]]
    expected: list[dict[str, Any]]
    session: str | None


def workload_of(model: Path, rows: Path, device: str) -> Workload:
    """A request is one of the raw `rows`, or the last 20 events of a session that has as many."""
    recommender, table = hr.Recommender.load(model, device=device), pq.read_table(rows)
    if family_of(recommender.model).recommends is None:
        bodies = [{"rows": [row]} for row in table.slice(0, BODIES).to_pylist()]
        expected = [{"scores": recommender.predict(body["rows"])["score"].to_pylist()} for body in bodies[:8]]
        return Workload("/v1/score", bodies, expected, None)
    session, by_session = EventRoles.of(recommender).user, dict[object, list[dict[str, Any]]]()
    for row in table.to_pylist():
        by_session.setdefault(row[session], []).append(row)
    long = [each[-SESSION_LENGTH:] for each in by_session.values() if len(each) >= SESSION_LENGTH][:BODIES]
    expected = [recommender.predict(events).to_pylist()[0] for events in long[:8]]
    return Workload("/v1/recommend", [{"events": events} for events in long], expected, session)


def agrees(reply: dict[str, Any], expected: dict[str, Any], tolerance: float = 1e-4) -> bool:
    """Items whose scores are within the tolerance of each other may change places."""
    same_items = set(reply.get("items", ())[:5]) <= set(expected.get("items", ()))
    return same_items and np.allclose(reply["scores"], expected["scores"], tolerance, tolerance)


def write_large_catalogue(folder: Path, items: int, width: int) -> tuple[Path, Path]:
    """An untrained next-item model of one layer, and sessions for it. Training would not change its speed."""
    random = np.random.default_rng(0)

    def events(item: np.ndarray) -> pa.Table:
        places = np.arange(len(item))
        return pa.table({"session": places // SESSION_LENGTH, "item": item, "time": places})

    graph = (["item"] >> ops.Categorify() >> ops.TagAsItemID(["sequence"])) + "session"
    workflow = hr.Workflow(graph >> ops.Groupby("session", sort_cols="time", aggs={"item": "list"}))
    workflow.fit(hr.Dataset(events(np.arange(items)), device="cpu"))
    model = hr.models.NextItem(workflow.output_schema.select(["item_list"]), width=width)
    hr.Recommender(workflow, model).save(folder / "model")
    pq.write_table(events(random.integers(items, size=BODIES * SESSION_LENGTH)), folder / "rows.parquet")
    return folder / "model", folder / "rows.parquet"
