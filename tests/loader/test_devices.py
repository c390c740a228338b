"""Work happens on the rank's own GPU: not on another, and not on the CPU."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.kernels.cpu import decode, gather, hashing, sorting
from headrace.runtime import threads
from tests.loader.fake_gpus import FakeGpus
from tests.loader.numbered import write_numbered
from tests.loader.watching import gpus_named, intercepting_torch, tensors_in

VECTORS = np.ones((300, 2), np.float32)
OPTIONS = {"shuffle": True, "shuffle_window": 64}


def devices_in(batches):
    return {str(tensor.device) for batch in batches for tensor in tensors_in(batch.to_merlin())}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("local_rank", "asked"), [(None, "cuda:1"), ("1", None)])
@pytest.mark.parametrize("file_rows", [[100, 200], [1]], ids=["windows", "empty-batch"])
def test_L12_a_rank_uses_its_own_gpu_and_no_other(tmp_path, monkeypatch, file_rows, local_rank, asked, cache):
    write_numbered(tmp_path, file_rows, 30)
    gpus = FakeGpus(monkeypatch)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    transforms = [hr.Lookup("id", VECTORS)]
    with intercepting_torch(gpus.run):
        loader = hr.Loader(
            hr.Dataset(tmp_path), 10, device=asked, cache=cache, transforms=transforms, **OPTIONS
        )
        assert devices_in(loader) == {"cuda:1"}

    assert {gpu for _, _, gpu, _ in gpus.uses} == {"cuda:1"}
    in_pools = [(what, bound) for thread, what, _, bound in gpus.uses if thread.startswith("headrace")]
    if sum(file_rows) > 1:
        assert {what for what, _ in in_pools} >= {"allocate", "pin", "set_stream", "event"}
        assert {bound for _, bound in in_pools} == {1}
    assert gpus.current() == 0


def test_init_binds_the_local_ranks_gpu(monkeypatch):
    gpus = FakeGpus(monkeypatch)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert hr.init().device == torch.device("cuda:3")
    assert gpus.current() == 3


@pytest.fixture
def raw_file(tmp_path):
    random, rows = np.random.default_rng(0), 30_000
    ids = random.integers(0, 20_000, rows)
    columns = {
        "number": ids,
        "text": [f"item {each}" for each in ids],
        "list": pa.ListArray.from_arrays(np.arange(rows + 1) // 2, ids[: rows // 2]),
        "price": pa.array(random.random(rows), mask=ids % 9 == 0),
    }
    pq.write_table(pa.table(columns), tmp_path / "raw.parquet", row_group_size=12_000)
    return tmp_path / "raw.parquet"


def fit_and_load(path, device, **options):
    dataset = hr.Dataset(path, device=device)
    ids = ["number", "text", "list"] >> ops.Categorify()
    workflow = hr.Workflow(ids + (["price"] >> ops.FillMissing() >> ops.Normalize())).fit(dataset)
    return list(hr.Loader(workflow.transform(dataset), 7000, shuffle=True, shuffle_window=16_000, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [False, True])
def test_every_thread_and_allocation_is_given_the_gpus_index(raw_file, monkeypatch, cache):
    def binding(device):
        bound[threading.current_thread()] = str(device)
        bind(device)

    def noting(function, args, kwargs):
        if names := gpus_named(args, kwargs):
            named.update(names)
            users.add((threading.current_thread(), bound.get(threading.current_thread())))
        return function(*args, **kwargs)

    bind, bound, named, users = threads.bind_device, {}, set(), set()
    monkeypatch.setattr(threads, "bind_device", binding)
    with intercepting_torch(noting):
        batches = fit_and_load(raw_file, "cuda", cache=cache)
    assert named == devices_in(batches) == {"cuda:0"}
    assert {device for thread, device in users if thread is not threading.current_thread()} == {"cuda:0"}


CPU_KERNELS = {
    decode: ["decode_pages"],
    gather: ["gather", "gather_coded", "gather_ranges", "range_positions", "shuffled_positions"],
    hashing: ["hash_strings", "probe", "histogram"],
    sorting: ["radix_order", "words_at"],
}
# Stored bytes wait on the host for their copy, and each window's list offsets are copied back.
HOST_BUFFERS = {"empty", "pin_memory", "cpu"}


@pytest.mark.parametrize("cache", [False, True])
def test_rows_are_decoded_counted_looked_up_and_shuffled_on_the_device(raw_file, monkeypatch, device, cache):
    def noted(name, kernel):
        def run(*arguments):
            # To index a list's pages, the host counts their rows without decoding a value.
            if name != "decode_pages" or (arguments[1]["kind"] != decode.LEVELS_ONLY).any():
                kernels.add(name)
            return kernel(*arguments)

        return run

    def noting(function, args, kwargs):
        result = function(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
        for tensor in tensors_in(result):
            if tensor.is_cpu and tensor.numel() > 1000 and tensor.untyped_storage().data_ptr() not in given:
                made_on_host.add(function.__name__)
        return result

    kernels, made_on_host = set(), set()
    for module, names in CPU_KERNELS.items():
        for name in names:
            monkeypatch.setattr(module, name, noted(name, getattr(module, name)))
    with intercepting_torch(noting):
        batches = fit_and_load(raw_file, device, cache=cache)
    assert sum(batch.num_rows for batch in batches) == 30_000
    if device.type == "cuda":
        assert (kernels, made_on_host - HOST_BUFFERS) == (set(), set())
    else:
        # The same watch does see this work where it happens.
        unused = {"gather_coded"} if cache else set()
        assert kernels == {name for names in CPU_KERNELS.values() for name in names} - unused
        assert made_on_host >= {"index_select", "where"}
