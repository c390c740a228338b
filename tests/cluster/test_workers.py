"""Who does what, what travels, and what happens when things fail."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from distributed import Client, get_worker

import headrace as hr
from benchmarks.cluster import socket_bytes
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.execution.dask import worker as on_worker
from headrace.execution.dask.tasks import WorkerTask
from headrace.runtime.threads import core_count
from tests.cluster.comparing import assert_equal, features

pytestmark = pytest.mark.timeout(120)


def workers_of(client, path, **settings):
    with lazy_table_of(hr.Dataset(path, client=client, **settings)).executor.job("Looking", None) as job:
        return job.workers()


def dying_once(mark):
    """A function of a column, whose first caller kills its own worker unless `mark` exists."""

    def function(column):
        if int(column.max()) > 100_000 and not mark.exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return column

    return function


def test_each_worker_finds_its_own_budget(client, logs):
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    large, small = workers_of(client, path=logs)
    resident = client.run(lambda: psutil.Process().memory_info().rss)
    # Work may exceed its budget by a quarter, and Dask pauses a worker at 80%.
    for each in (large, small):
        assert 0 < 1.25 * each.budget.host < 0.8 * limits[each.name] - resident[each.name] / 2
    assert small.budget.host + 10**9 < large.budget.host
    between = small.budget.host + 10**6
    capped = workers_of(client, path=logs, memory_limit=between)
    assert [worker.budget.host for worker in capped] == [between, small.budget.host]


def test_a_faster_worker_takes_more_and_each_has_one_task_at_a_time(client, logs, tmp_path):
    def work(slow, worker, number):
        # The slow worker's task lasts until the other has done all the rest, however busy the machine is.
        while worker.name == slow and len(list(tmp_path.iterdir())) < 19:
            time.sleep(0.01)
        (tmp_path / str(number)).touch()
        state = get_worker().state
        return worker.name, len(state.executing) + len(state.ready), core_count()

    slow = workers_of(client, path=logs)[0].name
    with lazy_table_of(hr.Dataset(logs, client=client)).executor.job("Pausing", slow) as job:
        addresses, queued, cores = zip(*job.map(work, range(20)), strict=True)
    assert addresses.count(slow) == 1
    assert set(queued) == set(cores) == {1}
    assert not any(client.run(lambda: "LOCAL_WORLD_SIZE" in os.environ).values())


def test_what_the_small_worker_refuses_goes_to_the_large_one(client, logs):
    def picky(least, worker):
        if worker.budget.host < least:
            raise hr.HeadraceError("It does not fit.")
        return worker.name

    large = workers_of(client, path=logs)[0]
    with lazy_table_of(hr.Dataset(logs, client=client)).executor.job("Choosing", large.budget.host) as job:
        assert job.run([WorkerTask(picky)] * 4) == [large.name] * 4


def test_results_that_a_worker_holds_count_against_its_room(client, logs):
    large, small = workers_of(client, path=logs)
    tasks = [WorkerTask(lambda _, worker: worker.name, needs=small.budget.host // 2)] * 4
    with lazy_table_of(hr.Dataset(logs, client=client)).executor.job("Choosing", None) as job:
        assert small.name in job.run(tasks, {small.name: small.budget.host // 4})
        full = {worker.name: worker.budget.host for worker in (large, small)}
        assert job.run(tasks, full) == [large.name] * 4


def test_what_fits_nowhere_is_refused(client, logs):
    small = hr.Dataset(logs, client=client, memory_limit="2MB")
    workflow = hr.Workflow(["row"] >> ops.Categorify())
    with pytest.raises(hr.HeadraceError, match=r"would take about .* largest budget of any worker is 2\.0MB"):
        hr.Workflow(["price"] >> ops.QuantileBins(9)).fit(small)
    with pytest.raises(hr.HeadraceError, match="The fitted statistics would take"):
        workflow.fit(hr.Dataset(logs)).transform(small).to_arrow()


def cached(client):
    """For each worker, the bytes of each item that it holds for the others, and the labels of all it has."""

    def look(dask_worker):
        cache = dask_worker.plugins[name]
        return [sum(map(len, each)) for each in cache.held.values()], {*cache.held, *cache.opened}

    name = f"headrace-{client.id}"
    return client.run(look)


@pytest.mark.parametrize("fitted_on", ["workers", "client"])
def test_a_vocabulary_passes_the_client_once_and_the_scheduler_never(client, logs, tmp_path, fitted_on):
    def count_fetches(dask_worker):
        serve = dask_worker.plugins[cache]._served
        dask_worker.fetched = []

        def counting(labels):
            dask_worker.fetched += labels
            return serve(labels)

        dask_worker.handlers[cache] = counting

    raw, vocabulary_bytes, cache = hr.Dataset(logs, client=client), 240_000 * 16, f"headrace-{client.id}"
    gc.collect()
    raw.head()
    earlier = cached(client)  # What other tests' workflows still need.
    client.run(count_fetches)
    before = socket_bytes()
    workflow = hr.Workflow(["row"] >> ops.Categorify()).fit(
        raw if fitted_on == "workers" else hr.Dataset(logs)
    )
    for name in ("first", "second"):
        workflow.transform(raw).to_parquet(tmp_path / name, output_files=8)
        assert pq.read_table(tmp_path / name)["row"].to_pylist() == list(range(3, 240_003))
    # The scheduler is in this process, so what passed it would count at least twice.
    assert vocabulary_bytes < socket_bytes() - before < 1.5 * vocabulary_bytes
    fetched = [each for own in client.run(lambda dask_worker: dask_worker.fetched).values() for each in own]
    assert len(fetched) == len(set(fetched)) > 0
    held, held_earlier = (
        Counter(size for sizes, _ in each.values() for size in sizes) for each in (cached(client), earlier)
    )
    assert [size // vocabulary_bytes for size in (held - held_earlier).elements()] == [1]
    del workflow
    gc.collect()
    raw.head()
    assert cached(client) == earlier


def test_a_client_that_talks_only_to_the_scheduler_works_and_leaves_nothing(client, logs):
    def kept(name):
        on_workers = client.run(lambda dask_worker: name in dask_worker.plugins).values()
        return any(on_workers) or client.get_metadata([name], None) is not None

    with Client(client.scheduler.address, set_as_default=False) as other:
        raw = hr.Dataset(logs, client=other)
        on_workers, here = (
            hr.Workflow(["row"] >> ops.Categorify()).fit(each) for each in (raw, hr.Dataset(logs))
        )
        for workflow in (on_workers, here):
            assert workflow.transform(raw.slice(9, 11)).to_arrow()["row"].to_pylist() == [12, 13]
        assert kept(f"headrace-{other.id}")
    while kept(f"headrace-{other.id}"):
        time.sleep(0.01)
    assert on_workers.decode("row", [12]).tolist() == [9]


def test_statistics_make_room_for_those_of_another_workflow(client, logs):
    raw = hr.Dataset(logs, client=client, memory_limit="30MB")
    workflows = [hr.Workflow(["row"] >> ops.Categorify()).fit(hr.Dataset(logs)) for _ in range(2)]
    for workflow in [*workflows, workflows[0]]:
        assert workflow.transform(raw).head(2)["row"].to_pylist() == [3, 4]
        assert len(set.union(*(labels for _, labels in cached(client).values()))) == 1


def test_no_data_passes_through_the_client(client, tmp_path, monkeypatch):
    random, rows = np.random.default_rng(0), 1_500_000
    table = pa.table(
        {"key": random.integers(100, size=rows), "x": random.random(rows), "y": random.random(rows)}
    )
    pq.write_table(table, tmp_path / "raw.parquet", row_group_size=100_000)
    monkeypatch.setattr("headrace.execution.passes.Pass.__init__", None)
    raw, before = hr.Dataset(tmp_path / "raw.parquet", client=client), socket_bytes()
    graph = (["key"] >> ops.Categorify()) + (["x", "y"] >> ops.Normalize())
    written = hr.Workflow(graph).fit_transform(raw).to_parquet(tmp_path / "out", shuffle=True)
    assert written.num_rows == rows
    assert socket_bytes() - before < table.nbytes / 20
    raw.to_arrow()
    assert socket_bytes() - before > table.nbytes


def test_an_error_on_a_worker_reaches_the_caller_as_itself(client, events, tmp_path):
    pq.write_table(events, tmp_path / "raw.parquet")
    messages = []
    for each in (client, None):
        narrow = hr.Dataset(tmp_path / "raw.parquet", dtypes={"user": "int8"}, client=each)
        with pytest.raises(hr.HeadraceError, match="'user'") as raised:
            narrow.to_parquet(tmp_path / "out", output_files=4)
        messages.append(str(raised.value)[:60])
        assert not (tmp_path / "out").exists()
    assert messages[0] == messages[1]


def test_refusals(client, logs, events, tmp_path):
    with pytest.raises(hr.HeadraceError, match=r"The worker tcp://127.* cannot use device='cuda'"):
        hr.Dataset(logs, client=client, device="cuda").head()
    with pytest.raises(hr.HeadraceError, match="A frame is in this process's memory"):
        hr.Dataset(events, client=client)
    with pytest.raises(hr.HeadraceError, match="must be a blocking Dask client, not str"):
        hr.Dataset(logs, client=client.scheduler.address)
    lock = threading.Lock()
    locked = hr.Workflow(["row"] >> ops.LambdaOp(lambda column: lock and column))
    with pytest.raises(hr.HeadraceError, match="cannot be sent to the workers"):
        locked.transform(hr.Dataset(logs, client=client)).head()


def test_a_missing_extra_is_named(logs, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for call in (hr.local_cluster, lambda: hr.Dataset(logs, client=object())):
        with pytest.raises(hr.HeadraceError, match=r"headrace\[dask\]"):
            call()


@pytest.mark.parametrize("during", ["fit", "exchange", "write"])
def test_a_killed_worker_loses_and_doubles_no_row(client, logs, tmp_path, during):
    mark = tmp_path / "killed"

    def run(dataset, out):
        rows = ["row"] >> ops.LambdaOp(dying_once(mark), dtype="int64")
        graph = {
            "fit": rows >> ops.Categorify(),
            "exchange": rows + "user" >> ops.Groupby("user", aggs={"row": "list"}),
            "write": rows + "item",
        }[during]
        hr.Workflow(graph).fit_transform(dataset).to_parquet(out, output_files=12)
        return pq.read_table(out)

    client.wait_for_workers(2, timeout=60)
    workers = client.run(os.getpid).values()
    actual = run(hr.Dataset(logs, client=client), tmp_path / "workers")
    assert int(mark.read_text()) in workers
    assert_equal(actual, run(hr.Dataset(logs), tmp_path / "alone"))
    assert len(list((tmp_path / "workers").iterdir())) == 12
    client.wait_for_workers(2, timeout=60)


def test_statistics_that_a_worker_has_lost_are_sent_again(client, logs):
    raw = hr.Dataset(logs, client=client)
    workflow = hr.Workflow(["row"] >> ops.Categorify()).fit(raw)
    client.run(lambda name, dask_worker: dask_worker.plugins[name].held.clear(), f"headrace-{client.id}")
    assert workflow.transform(raw).to_arrow()["row"].to_pylist() == list(range(3, 240_003))


def test_a_worker_without_room_for_any_work_is_named(client, logs):
    def set_kernel_bytes(nbytes):
        before, on_worker._KERNEL_BYTES = on_worker._KERNEL_BYTES, nbytes
        on_worker._own_share.cache_clear()
        return before

    address = workers_of(client, logs)[0].name
    before = client.run(set_kernel_bytes, 4 * 10**9, workers=[address])[address]
    try:
        with pytest.raises(hr.HeadraceError, match=rf"{address} has a memory limit of 4\.0GB.* at least"):
            hr.Dataset(logs, client=client, memory_limit="123MB").head()
    finally:
        client.run(set_kernel_bytes, before, workers=[address])


def test_local_cluster_listens_on_loopback_and_stops_with_its_client(logs, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    earlier = set(psutil.Process().net_connections())
    with hr.local_cluster() as client:
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        sockets = [each for process in [psutil.Process(), *workers] for each in process.net_connections()]
        assert {each.laddr.ip for each in set(sockets) - earlier if each.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }
        assert len(workers) == torch.cuda.device_count() or not torch.cuda.is_available()
        dataset = hr.Dataset(logs, client=client)
    assert psutil.wait_procs(workers, timeout=10)[1] == []
    assert os.environ["OMP_NUM_THREADS"] == "2"
    with pytest.raises(hr.HeadraceError, match="client is closed"):
        features().fit(dataset)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_connect_for_itself(client, logs):
    def child(sender):
        with pytest.raises(hr.HeadraceError) as refusal:
            dataset.head()
        sender.send(str(refusal.value))

    dataset, forking = hr.Dataset(logs, client=client), multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    process = forking.Process(target=child, args=(sender,))
    process.start()
    try:
        assert receiver.poll(60)
        assert "Connect another here" in receiver.recv()
    finally:
        process.kill()
        process.join()


def test_a_warning_on_a_worker_reaches_the_client(client, logs):
    executor = lazy_table_of(hr.Dataset(logs, client=client)).executor
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        executor.call("Warning", lambda scratch: warnings.warn("Mind this.", stacklevel=1))
        while not any("Mind this." in str(each.message) for each in caught):
            time.sleep(0.01)
    assert {each.category for each in caught if "Mind this." in str(each.message)} == {UserWarning}


def test_each_worker_of_a_local_cluster_binds_and_measures_its_own_gpu(monkeypatch):
    def environments_of(workers, **_):
        raise LookupError([each["options"]["env"] for each in workers.values()])

    # CUDA has been asked already, as by the main script, so the workers all see both GPUs.
    bound, free = [], [10**9, 3 * 10**9]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": bound.append,
        "mem_get_info": lambda device: (free[device.index],) * 2,
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "get_per_process_memory_fraction": lambda index: 1.0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr("distributed.SpecCluster", environments_of)
    state, manager = SimpleNamespace(nthreads=1), SimpleNamespace(memory_limit=None)
    monkeypatch.setattr(
        on_worker, "get_worker", lambda: SimpleNamespace(address="", state=state, memory_manager=manager)
    )
    monkeypatch.setattr(on_worker, "share_cores", lambda sharers: None)
    monkeypatch.setattr(on_worker, "_own_share", on_worker._own_share.__wrapped__)
    with pytest.raises(LookupError) as stopped:
        hr.local_cluster()
    for index, environment in enumerate(stopped.value.args[0]):
        ((name, value),) = environment.items()
        monkeypatch.setenv(name, value)
        for asked in (None, "cuda"):
            context = on_worker._context(asked, None)
            assert bound[-1] == context.device == torch.device("cuda", index)
            assert context.budget.device == int(0.6 * free[index])
        assert on_worker._context("cpu", None).device.type == "cpu"
    assert index == 1
