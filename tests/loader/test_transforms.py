import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import ops

VECTORS = np.arange(15, dtype=np.float32).reshape(5, 3)


def load(device, *transforms, **columns):
    table = pa.table(columns)
    (batch,) = hr.Loader(hr.Dataset(table, device=device), len(table), transforms=iter(transforms))
    return batch


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 2**62), max_size=6), min_size=1, max_size=6),
    st.integers(1, 7),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, "left", "right"]),
    st.sampled_from([(pa.int64(), -1), (pa.uint64(), 2**64 - 1), (pa.int64(), 0)]),
)
def test_pad_matches_python_lists(device, rows, length, side, truncate, padding):
    dtype, value = padding

    def padded(row):
        kept = row[-length:] if (truncate or side) == "left" else row[:length]
        filler = [value] * (length - len(kept))
        return filler + kept if side == "left" else kept + filler

    pad = hr.Pad(length, side=side, truncate=truncate, value=value)
    batch = load(device, pad, items=pa.array(rows, pa.list_(dtype)))
    assert (batch["items"].tolist(), batch["items"].device) == ([padded(row) for row in rows], device)


def test_pad_takes_named_columns_and_fixed_lengths(device):
    columns = {
        "id": [1, 2],
        "items": [[3], [4, 5]],
        "pair": pa.array([[6, 7], [8, 9]], pa.list_(pa.int64(), 2)),
    }
    batch = load(device, hr.Pad(3, columns="pair", side="left"), **columns)
    assert batch["pair"].tolist() == [[0, 6, 7], [0, 8, 9]]
    assert batch["items"].to_padded().tolist() == [[3, 0], [4, 5]]
    with pytest.raises(hr.HeadraceError, match="'id' is not a list"):
        load(device, hr.Pad(3, columns=["id"]), **columns)


@pytest.fixture(params=["array", "tensor", "path", "memmap"])
def vectors(request, tmp_path):
    path = tmp_path / "vectors.npy"
    np.save(path, VECTORS)
    kinds = {"array": VECTORS, "tensor": torch.tensor(VECTORS), "path": path}
    return kinds.get(request.param, np.load(path, mmap_mode="r"))


def test_lookup_of_flat_ragged_and_padded_ids(device, vectors):
    batch = load(
        device,
        hr.Lookup("item", vectors),
        hr.Lookup("items", vectors, name="ragged"),
        hr.Lookup("items", vectors, name="padded_after"),
        hr.Pad(2, columns=["items", "padded_after"]),
        hr.Lookup("items", vectors, name="padded_before"),
        item=pa.array([4, 0, 4], pa.uint8()),
        items=[[1, 2], [], [3]],
    )
    zeros, rows = [0, 0, 0], VECTORS.tolist()
    assert (batch["item_vectors"].tolist(), batch["item_vectors"].device) == (
        VECTORS[[4, 0, 4]].tolist(),
        device,
    )
    assert batch["ragged"].tolist() == [rows[1:3], [], rows[3:4]]
    assert batch["padded_after"].tolist() == [rows[1:3], [zeros, zeros], [rows[3], zeros]]
    assert batch["padded_before"].tolist() == VECTORS[np.array([[1, 2], [0, 0], [3, 0]])].tolist()


def test_lookup_of_no_ids(device, vectors):
    batch = load(device, hr.Lookup("items", vectors), items=pa.array([[]], pa.list_(pa.int32())))
    assert batch["items_vectors"].values.shape == (0, 3)


def test_a_npy_file_is_read_row_by_row(tmp_path, device):
    np.save(tmp_path / "vectors.npy", VECTORS)
    lookup = hr.Lookup("item", tmp_path / "vectors.npy")
    assert load(device, lookup, item=[1])["item_vectors"].tolist() == [[3, 4, 5]]
    np.load(tmp_path / "vectors.npy", mmap_mode="r+")[2] = -1
    assert load(device, lookup, item=[2])["item_vectors"].tolist() == [[-1, -1, -1]]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([0, 5], "has the id 5.*only 5"), ([-1, 2], "has the id -1"), ([0.5], "is .*not ids")],
)
def test_an_id_without_a_vector_is_refused(device, vectors, ids, message):
    with pytest.raises(hr.HeadraceError, match=f"'item' {message}"):
        load(device, hr.Lookup("item", vectors), item=ids)


def test_vectors_must_cover_a_vocabulary_with_its_reserved_ids(device):
    raw = hr.Dataset(pa.table({"item": ["a", "b", "a"]}), device=device)
    encoded = hr.Workflow(["item"] >> ops.Categorify()).fit_transform(raw)
    (batch,) = hr.Loader(encoded, 3, transforms=[hr.Lookup("item", VECTORS)])
    assert batch["item_vectors"].tolist() == VECTORS[[3, 4, 3]].tolist()
    with pytest.raises(hr.HeadraceError, match="the reserved ones included"):
        list(hr.Loader(encoded, 3, transforms=[hr.Lookup("item", VECTORS[:2])]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hr.Pad(0), "length must be a whole number"),
        (lambda: hr.Pad(2, side="up"), "side='up'"),
        (lambda: hr.Pad(2, truncate="up"), "truncate='up'"),
        (lambda: hr.Lookup("item", "missing.npy"), r"missing\.npy cannot be read"),
        (lambda: hr.Lookup("item", np.zeros(3)), r"'item' must be numbers of shape \[ids, width\]"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(hr.HeadraceError, match=message):
        make()


def test_padding_that_is_no_id_is_not_looked_up(device):
    raw = hr.Dataset(pa.table({"items": [[5], [5, 6]]}), device=device)
    encoded = hr.Workflow(["items"] >> hr.ops.Categorify()).fit_transform(raw)
    transforms = [hr.Pad(2, value=-1), hr.Lookup("items", np.ones((5, 3), np.float32))]
    with pytest.raises(hr.HeadraceError, match="'items' has the id -1"):
        list(hr.Loader(encoded, 2, transforms=transforms))
