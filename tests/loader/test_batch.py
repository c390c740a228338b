import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.loader import conversions
from tests.loader.numbered import ids_of, numbered_table

COLUMNS = {
    "a": pa.array([0, 0, 1.5, 2.5], pa.float32()),
    "b": pa.array([0, 0, 3.5, 4.5], pa.float32()),
    "user": pa.array([0, 0, 1, 2], pa.int32()),
    "item": pa.array([0, 0, 3, 5], pa.int32()),
    "u": pa.array([[0], [], [7], [8, 9]], pa.list_(pa.int32())),
    "v": pa.array([[0], [0], [], [4]], pa.list_(pa.int32())),
    "click": pa.array([0, 0, 1, 0], pa.int8()),
}
VALUES = {name: array.to_pylist()[2:] for name, array in COLUMNS.items()}


def tagged_batch(device, continuous=("a", "b"), categorical=("user", "item", "u", "v"), target=("click",)):
    """The second batch of its window, so that its views do not start their storage."""
    roles = {"continuous": continuous, "categorical": categorical, "target": target}
    first, *others = [list(names) >> ops.AddTags([tag]) for tag, names in roles.items() if names]
    dataset = hr.Dataset(pa.table(COLUMNS), device=device)
    return list(hr.Loader(hr.Workflow(sum(others, first)).fit_transform(dataset), 2))[1]


def as_lists(arrays):
    def rows(column):
        if not isinstance(column, tuple):
            return column.tolist()
        values, offsets = column.values.tolist(), column.offsets.tolist()
        return [values[offsets[row] : offsets[row + 1]] for row in range(len(offsets) - 1)]

    return {name: rows(column) for name, column in arrays.items()}


def test_a_batch_is_a_mapping(device):
    batch = tagged_batch(device)
    assert as_lists(batch) == VALUES
    assert (batch.num_rows, "a" in batch, batch.get("z")) == (2, True, None)
    with pytest.raises(hr.HeadraceError, match="Did you mean 'user'"):
        batch["usr"]
    with pytest.raises(hr.HeadraceError, match="'z' has 3 rows, but the batch has 2"):
        batch.with_columns({"z": torch.zeros(3)})


def test_stack_is_a_view_of_neighbours_and_a_copy_of_others(device):
    batch = tagged_batch(device)
    assert batch.stack(["a", "b"]).tolist() == [[1.5, 3.5], [2.5, 4.5]]
    assert batch.stack(["a", "b"]).data_ptr() == batch["a"].data_ptr()
    assert batch.stack(["item", "user"]).tolist() == [[3, 1], [5, 2]]
    assert batch.with_columns({"b": -batch["b"]}).stack(["a", "b"]).tolist() == [[1.5, -3.5], [2.5, -4.5]]
    assert (batch.stack([]).shape, batch.stack([]).device) == ((2, 0), device)
    with pytest.raises(hr.HeadraceError, match="'u' is a list"):
        batch.stack(["a", "u"])


def test_to_moves_every_tensor_and_only_if_needed(device):
    batch = tagged_batch("cpu")
    moved = batch.to(device)
    assert as_lists(moved) == as_lists(moved.to("cpu")) == VALUES
    assert moved["a"].device == moved["u"].values.device == moved["u"].offsets.device == device
    assert moved.to(device) is moved
    assert batch.to("meta")["u"].offsets.is_meta


def test_to_keeps_the_rows_of_a_batch_that_is_partly_there():
    class Elsewhere(torch.Tensor):
        device = torch.device("meta")

    batch = tagged_batch("cpu").with_columns({"added": torch.ones(2).as_subclass(Elsewhere)})
    assert as_lists(batch.to("cpu")) == VALUES | {"added": [1, 1]}


def test_a_pickled_batch_leaves_its_window_behind(device):
    batch = next(iter(hr.Loader(hr.Dataset(numbered_table(range(20_000)), device=device), 5)))
    assert len(pickle.dumps(batch)) < 5000
    assert ids_of(pickle.loads(pickle.dumps(batch))) == [0, 1, 2, 3, 4]


def test_to_merlin(device):
    batch = tagged_batch(device, categorical=["u"])
    features, labels = batch.to_merlin()
    assert as_lists(features) == {
        "a": [1.5, 2.5],
        "b": [3.5, 4.5],
        "u__values": [7, 8, 9],
        "u__offsets": [0, 1, 3],
    }
    assert labels.tolist() == [1, 0]
    assert features["u__values"].data_ptr() == batch["u"].values.data_ptr()
    assert labels.data_ptr() == batch["click"].data_ptr()
    assert tagged_batch(device, target=[]).to_merlin()[1] is None
    _, labels = tagged_batch(device, continuous=["a"], target=["click", "b"]).to_merlin()
    assert as_lists(labels) == {"click": [1, 0], "b": [3.5, 4.5]}


def test_to_numpy(device):
    batch = tagged_batch(device)
    arrays = batch.to_numpy()
    assert as_lists(arrays) == VALUES
    assert arrays["click"].dtype == np.int8
    assert (arrays["b"].ctypes.data == batch["b"].data_ptr()) == (device.type == "cpu")


def test_to_cupy(device):
    batch = tagged_batch(device)
    if device.type == "cpu":
        with pytest.raises(hr.HeadraceError, match="needs a batch on a GPU"):
            batch.to_cupy()
        return
    arrays = batch.to_cupy()
    assert as_lists(arrays) == VALUES
    assert arrays["b"].data.ptr == batch["b"].data_ptr()
    assert arrays["u"].values.data.ptr == batch["u"].values.data_ptr()


@pytest.fixture
def jax(monkeypatch):
    # JAX would take most of the GPU from the other tests.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def test_to_jax(jax, device):
    arrays = tagged_batch(device).to_jax()
    assert as_lists(arrays) == VALUES
    # These views start at odd addresses, which only a computation finds out.
    assert (arrays["a"] + arrays["click"]).tolist() == [2.5, 2.5]
    assert [each.platform == "cpu" for each in arrays["a"].devices()] == [device.type == "cpu"]


def test_to_jax_shares_aligned_memory_and_never_cuts_ids(jax, device):
    table = pa.table({"a": np.arange(64, dtype="f4"), "id": np.arange(64) + 2**40})
    (batch,) = hr.Loader(hr.Dataset(table, device=device), 64, columns=["a"])
    assert batch.to_jax()["a"].unsafe_buffer_pointer() == batch["a"].data_ptr()
    (batch,) = hr.Loader(hr.Dataset(table, device=device), 64)
    with pytest.raises(hr.HeadraceError, match="'id' to 32 bits"):
        batch.to_jax()


@pytest.mark.parametrize(
    ("keys", "values", "lengths"),
    [
        (["u", "v"], [7, 8, 9, 4], [1, 2, 0, 1]),
        (["user", "item"], [1, 2, 3, 5], [1, 1, 1, 1]),
        (["item", "v"], [3, 5, 4], [1, 1, 0, 1]),
    ],
)
def test_to_torchrec_is_key_major_and_feeds_its_embeddings(device, keys, values, lengths):
    torchrec = pytest.importorskip("torchrec")
    batch = tagged_batch(device, categorical=keys)
    converted = batch.to_torchrec()
    sparse = converted.sparse_features
    assert (sparse.keys(), sparse.values().tolist(), sparse.lengths().tolist()) == (keys, values, lengths)
    assert sparse.length_per_key_or_none() == [sum(lengths[:2]), sum(lengths[2:])]
    assert (converted.dense_features.tolist(), converted.labels.tolist()) == (
        [[1.5, 3.5], [2.5, 4.5]],
        [1, 0],
    )
    assert converted.dense_features.data_ptr() == batch["a"].data_ptr()

    table = torchrec.EmbeddingBagConfig(name="ids", num_embeddings=10, embedding_dim=1, feature_names=keys)
    bags = torchrec.EmbeddingBagCollection([table], device=device)
    bags.embedding_bags["ids"].weight.data.copy_(torch.arange(10.0)[:, None])
    sums = [[np.sum(VALUES[key][row]) for key in keys] for row in range(2)]
    assert bags(sparse).values().tolist() == sums


def test_to_torchrec_refuses_what_it_cannot_split(device):
    pytest.importorskip("torchrec")
    ragged = tagged_batch(device, continuous=["a", "u"], categorical=["user"])
    with pytest.raises(hr.HeadraceError, match=r"as 'u' is\. Apply hr\.Pad"):
        ragged.to_torchrec()
    assert hr.Pad(2)(ragged).to_torchrec().dense_features.tolist() == [[1.5, 7, 0], [2.5, 8, 9]]
    with pytest.raises(hr.HeadraceError, match="needs columns tagged"):
        tagged_batch(device, continuous=[], categorical=[]).to_torchrec()


@pytest.mark.parametrize(
    ("pytorch", "fbgemm", "message"),
    [
        ("2.11.0", "1.8.0", "FBGEMM 1.8.0 was not built for PyTorch 2.11"),
        ("2.14.1+cpu", "1.8.0+cpu", "was not built for PyTorch 2.14"),
        ("2.14.0", "1.9.1", "needs TorchRec, .*undefined symbol"),
    ],
)
def test_a_pytorch_and_an_fbgemm_that_belong_together_are_named(monkeypatch, pytorch, fbgemm, message):
    def crash(module):
        raise OSError("undefined symbol")

    batch = tagged_batch("cpu")
    conversions._torchrec.cache_clear()
    monkeypatch.setattr(conversions, "distributions", lambda name: [SimpleNamespace(version=fbgemm)])
    monkeypatch.setattr(conversions, "import_module", crash)
    monkeypatch.setattr(torch, "__version__", pytorch)
    for use in (batch.to_torchrec, lambda: hr.torchrec_tables(batch.schema)):
        with pytest.raises(hr.HeadraceError, match=f"{message}.* PyTorch 2.13 with FBGEMM and TorchRec 1.8"):
            use()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(hr.HeadraceError, match="needs JAX"):
        tagged_batch("cpu").to_jax()
