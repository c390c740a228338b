"""Each job runs once. Its ranks' reports are compared with one process working in NumPy and plain PyTorch."""

import json
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from pandas.testing import assert_frame_equal

import headrace as hr
from tests.distributed import exchanges, shared_reading
from tests.distributed import job as script
from tests.distributed.launching import torchrun
from tests.distributed.machines import torchrun_on_two_machines
from tests.loader.numbered import damage_first_page, flat

FILE_ROWS = {"train": [1000, 5000, 0, 300, 2500, 701], "valid": [1001], "damaged": [100] * 6}
ROWS = sum(FILE_ROWS["train"])


def write_logs(folder):
    random, tables = np.random.default_rng(0), {}
    for part, file_rows in FILE_ROWS.items():
        rows = np.arange(sum(file_rows))
        # The values drift, so statistics from one rank's rows alone would be wrong.
        items = random.integers(0, 10, len(rows)) + rows * 20 // len(rows)
        tables[part] = pa.table(
            {
                "row": rows,
                "item": [f"item {item}" for item in items],
                "price": random.normal(rows / len(rows), 1),
                "click": random.random(len(rows)) < items / 30,
            }
        )
        (folder / part).mkdir()
        for number, count in enumerate(file_rows):
            piece = tables[part].slice(sum(file_rows[:number]), count)
            pq.write_table(piece, folder / part / f"part-{number}.parquet", row_group_size=900)
    damage_first_page(folder / "damaged" / "part-5.parquet", column=1)
    return tables


def features_of(table, fitted_on):
    counts, prices = Counter(fitted_on["item"].to_pylist()), fitted_on["price"].to_numpy()
    ids = {
        item: 3 + place for place, item in enumerate(sorted(counts, key=lambda item: (-counts[item], item)))
    }
    return {
        "row": torch.tensor(table["row"].to_pylist()),
        "item": torch.tensor([ids.get(item, 2) for item in table["item"].to_pylist()]),
        "price": torch.tensor((table["price"].to_numpy() - prices.mean()) / prices.std(ddof=1)),
        "click": torch.tensor(table["click"].to_pylist()),
    }


def rows_of(features, rows):
    return {name: column[rows] for name, column in features.items()}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(([2], "cpu", "default"), id="2-ranks"),
        pytest.param(([3], "cpu", "default"), id="3-ranks"),
        pytest.param(([1, 1], "cpu", "default"), id="2-machines"),
        pytest.param(([2], "cuda:0", "gloo"), id="2-ranks-on-one-gpu", marks=pytest.mark.gpu),
        pytest.param(([1], "cuda:0", "default"), id="nccl", marks=pytest.mark.gpu),
    ],
)
def job(request, tmp_path_factory):
    (ranks_by_node, device, backend), folder = request.param, tmp_path_factory.mktemp("job")
    tables, size = write_logs(folder), sum(ranks_by_node)
    exchanges.write_events(folder)
    shared_reading.write_text(folder)
    fails = size == 3
    arguments = (folder, backend, "fails" if fails else "succeeds")
    if len(ranks_by_node) > 1:
        private = [folder / name for name in ("tmp", "together", "apart")]
        output = torchrun_on_two_machines(script.__file__, *arguments, private=private, device=device)
    else:
        output = torchrun(
            script.__file__, *arguments, ranks_by_node=ranks_by_node, device=device, status=int(fails)
        )
    return SimpleNamespace(
        folder=folder,
        size=size,
        fails=fails,
        output=output,
        device=device,
        backend="nccl" if (device, backend) == ("cuda:0", "default") else "gloo",
        local_ranks=flat(map(range, ranks_by_node)),
        reports=[json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(size)],
        train=features_of(tables["train"], tables["train"]),
        valid=features_of(tables["valid"], tables["train"]),
    )


def test_a_job(job):
    """One test, since parallel test workers would each start the job again for a test of their own."""
    check_init(job)
    check_fit_and_output(job)
    check_training_and_metrics(job)
    check_resuming_in_one_process(job)
    check_failures(job)
    check_exchanges(job)
    check_shared_reading(job)
    check_ending(job)


def check_exchanges(job):
    def written(name):
        return pq.read_table(sorted((job.folder / name).glob("*.parquet"))).to_pydict()

    for name in exchanges.CASES:
        assert written(name) == exchanges.transformed(job.folder, name, device="cpu").to_arrow().to_pydict()
    assert written("after one rank") == written("sums")
    hr.Dataset(job.folder / "events.parquet", device="cpu").to_parquet(job.folder / "alone", shuffle=True)
    assert written("shuffled") == written("alone")

    reports = [report["exchanges"] for report in job.reports]
    assert all(report[name]["result"] for report in reports for name in exchanges.CASES)
    assert all("division by zero" in report["failed"]["result"] for report in reports)
    assert all("rows of the key {'user': 40}" in report["refused"]["result"] for report in reports)
    for name, passes in {
        "lists": 1,
        "shuffled": 1,
        "sums": 1,
        "lags": 2,
        "history": 2,
        "after one rank": 0,
    }.items():
        # A GPU shares only what would spill.
        is_shared = job.size > 1 and (job.device == "cpu" or exchanges.CASES.get(name))
        shares = [report[name]["partitioned"] for report in reports]
        assert shares == [[exchanges.ROWS // job.size] * (passes if is_shared else 0)] * job.size, name


def check_shared_reading(job):
    events, reports = pq.read_table(job.folder / "events.parquet"), [each["reading"] for each in job.reports]
    for name in ("csv", "json"):
        assert hr.Dataset(job.folder / f"from {name}", device="cpu").to_arrow().equals(events)
        surveyed = sorted(flat(report[name] for report in reports))
        assert surveyed == sorted(set(surveyed))
        assert len(surveyed) > 20
    assert reports[-1]["alone"] == exchanges.ROWS
    assert [report["table"] for report in job.reports] in ([[1]] * job.size, [None] * job.size)
    assert all("line 20002" in report["malformed"] for report in reports)
    early = events.filter(pc.field("time") < 1000)
    assert hr.Dataset(job.folder / "filtered", device="cpu").to_arrow().equals(early)
    assert [report["counted"] for report in reports] == [exchanges.ROWS // job.size] * job.size

    alone = shared_reading.fitted_features(job.folder, device="cpu").to_pandas()
    for rank, report in enumerate(reports):
        for name in shared_reading.FIT_BUDGETS:
            assert_frame_equal(pq.read_table(job.folder / f"{name}-{rank}.parquet").to_pandas(), alone)
            assert report[name]["summarised"] == 2 * exchanges.ROWS // job.size
            assert bool(report[name]["divided"]) == ("by ranges" in name and job.size > 1)
            is_shared = name == "by ranges" and job.size > 1 and job.device == "cpu"
            assert bool(report[name]["shared"]) == is_shared


def check_ending(job):
    assert ("ValueError: the last rank's own error" in job.output) == job.fails
    assert len(list(job.folder.glob("left-*"))) == (0 if job.fails else job.size)
    assert (job.folder / f"cleaned-{job.size - 1}").exists()


def check_init(job):
    for rank, report in enumerate(job.reports):
        assert report["place"] == [rank, job.size, job.local_ranks[rank]]
        assert report["device"] == report["training"]["batch device"] == job.device
        assert (report["backend"], report["group before init"], report["again"]) == (job.backend, False, True)


def check_fit_and_output(job):
    for report in job.reports:
        assert report["rows before init"] == report["rows after init"] == ROWS
        assert report["features"] == job.reports[0]["features"]
    for name in ("before-init", "after-init"):
        written = pq.read_table(sorted((job.folder / name).iterdir()))
        for column, expected in job.train.items():
            assert_close(np.array(written[column].to_pylist(), float), expected.double())
    files = sorted((job.folder / "before-init").iterdir())
    assert [pq.read_metadata(file).num_rows for file in files] == [1901, 1900, 1900, 1900, 1900]


def check_training_and_metrics(job):
    length = math.ceil(ROWS / (job.size * script.BATCH_SIZE))
    assert [report["training"]["length"] for report in job.reports] == [length] * job.size
    steps = list(map(flat, zip(*(report["training"]["steps"] for report in job.reports), strict=True)))
    assert sorted(flat(steps[:length])) == sorted(flat(steps[length:])) == list(range(ROWS))

    model = script.Model()
    for rows in steps:
        (model(rows_of(job.train, rows)) / len(rows)).backward()
        script.descend(model)
    for report in job.reports:
        assert_close(report["weights"], torch.cat(list(model.parameters())).tolist())
        for name, (rows, batch_size) in script.VALID_SLICES.items():
            metrics = report["metrics"][name]
            assert (metrics["rows"], metrics["steps"]) == (rows, math.ceil(rows / (job.size * batch_size)))
            assert_close(metrics["loss"], model(rows_of(job.valid, slice(rows))).item() / rows)


def check_resuming_in_one_process(job):
    (state,) = {json.dumps(report["state"]) for report in job.reports}
    raw = hr.Dataset(job.folder / "train", device="cpu")
    loader = hr.Loader(script.fitted(raw).transform(raw), 1000, shuffle=True)
    loader.load_state_dict(json.loads(state))
    rest = flat(batch["row"].tolist() for batch in loader)
    assert sorted(flat(report["seen"] for report in job.reports) + rest) == list(range(ROWS))


def check_failures(job):
    last = job.size - 1
    for rank, failures in enumerate(report["failures"] for report in job.reports):
        for name, culprit, cause in [
            ("fit", last, "part-5.parquet"),
            ("to_parquet", last, "part-5.parquet"),
            ("existing", 0, "already exists"),
        ]:
            assert failures[name].startswith("HeadraceError")
            assert cause in failures[name]
            assert (f"Rank {culprit} failed" in failures[name]) == (rank != culprit)
        if job.size > 1:
            assert "given different datasets" in failures["different"]
            assert "cannot pickle" in failures["unsendable"]
    assert not list(job.folder.glob("*never*"))
