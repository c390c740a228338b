import inspect
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.compat.merlin import Loader

TABLE = pa.table({"id": range(5), "tags": [[1, 2], [], [3], [4, 5, 6], [7]], "y": [0, 1, 0, 1, 1]})


def prepared(graph, device, table=TABLE):
    return hr.Workflow(graph).fit_transform(hr.Dataset(table, device=device))


def listed(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def ids_of(batches):
    return [each for features, _ in batches for each in features["id"].tolist()]


def test_it_has_merlins_signature():
    names = "dataset batch_size shuffle seed_fn parts_per_chunk global_size global_rank"
    assert list(inspect.signature(Loader).parameters) == [*names.split(), "drop_last", "transforms", "device"]


def test_batches_are_features_and_labels(device):
    padded = ["tags"] >> ops.ListSlice(2, pad=True) >> ops.Rename(name="two")
    loader = Loader(prepared(["id", "tags"] + padded + (["y"] >> ops.AddTags("target")), device), 3)
    (first, labels), (second, _) = loader
    assert listed(first) == {
        "id": [0, 1, 2],
        "tags__values": [1, 2, 3],
        "tags__offsets": [0, 2, 2, 3],
        "two": [[1, 2], [0, 0], [3, 0]],
    }
    assert (labels.tolist(), second["tags__offsets"].tolist(), len(loader)) == ([0, 1, 0], [0, 3, 4], 2)
    assert {tensor.device for tensor in (*first.values(), labels)} == {device}
    assert loader.output_schema.names == ["id", "tags", "two", "y"]


def test_labels_are_none_or_a_dict(device):
    assert next(Loader(prepared(["id"], device), 5))[1] is None
    features, labels = next(Loader(prepared(["id", "y"] >> ops.AddTags("target"), device), 2))
    assert (features, listed(labels)) == ({}, {"id": [0, 1], "y": [0, 1]})


@pytest.mark.parametrize("lists", [[[1], None], [[1, 2], []]])
def test_a_list_that_breaks_its_value_count_is_refused_and_can_be_padded(device, lists):
    graph = ["x"] >> ops.AddProperties({"value_count": {"min": 1, "max": 1}})
    dataset = prepared(graph, device, pa.table({"x": lists}))
    with pytest.raises(hr.HeadraceError, match=r"'x' has a value_count of 1.*hr.Pad\(1, columns=\['x'\]\)"):
        list(Loader(dataset, 2))
    assert listed(next(Loader(dataset, 2, transforms=[hr.Pad(1, columns=["x"])]))[0]) == {"x": [[1], [0]]}


def test_ranks_share_each_shuffled_epoch(device):
    dataset = hr.Dataset(pa.table({"id": np.arange(100)}), device=device)

    def two_epochs(seed):
        ranks = [Loader(dataset, 10, True, lambda: seed, 1, 2, rank) for rank in range(2)]
        return [[each for loader in ranks for each in ids_of(loader)] for _ in range(2)]

    first, second = two_epochs(7)
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    assert two_epochs(torch.tensor(7)) == [first, second] != two_epochs(8)


def test_peek_map_epochs_and_stop(device):
    threads = set(threading.enumerate())
    with pytest.warns(UserWarning, match="ignores parts_per_chunk"):
        loader = Loader(prepared(["id"], device), 2, parts_per_chunk=4, drop_last=True)
    with loader:
        assert ids_of([loader.peek(), loader.peek(), next(loader), next(loader)]) == [0, 1] * 3 + [2, 3]
        assert ids_of(loader) == [0, 1, 2, 3]
        longer = loader.epochs(2).map(lambda features, labels: ({"id": features.pop("id") + 10}, labels))
        assert (len(longer), ids_of(longer)) == (4, [10, 11, 12, 13] * 2)
        assert ids_of([longer.peek(), next(longer)]) == [10, 11] * 2
        assert ids_of([next(iter(loader))]) == [0, 1]
    assert set(threading.enumerate()) <= threads
