"""Vocabularies and statistics by key that outgrow the budget."""

import gc
import os
import pickle
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.models.item_ids import ItemIds
from headrace.ops import vocabulary
from tests.distributed.launching import torchrun
from tests.tables import assert_same

ROWS = 60_000


def logs(seed=0):
    random = np.random.default_rng(seed)
    ids = np.where(random.random(ROWS) < 0.2, random.integers(0, 9, ROWS), random.integers(0, 80_000, ROWS))
    missing = random.random(ROWS) < 0.01
    return pa.table(
        {
            "id": pa.array((ids - 40_000) * 10**14, mask=missing),
            "text": pa.array([f"item {each}" for each in ids], mask=missing),
            "shop": pa.array(ids % 3, mask=random.random(ROWS) < 0.1),
            "y": pa.array(random.normal(size=ROWS), mask=random.random(ROWS) < 0.1),
        }
    )


LOGS, LATER = logs(), logs(1)[:9000]


def limited(table, device):
    return hr.Dataset(table, device=device, memory_limit="3MB")


def test_a_vocabulary_larger_than_the_budget_has_the_ids_of_a_count(device, tmp_path, spill_root):
    texts = [f"{text} {'é' * 40}" for text in LOGS["text"].drop_null().to_pylist()]
    counts = Counter(texts)
    ids = {
        text: 3 + place for place, text in enumerate(sorted(counts, key=lambda text: (-counts[text], text)))
    }
    assert sum(len(text.encode()) for text in ids) > 3 * 10**6
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=4000)
    workflow = hr.Workflow(["text"] >> ops.Categorify()).fit(limited(tmp_path, device))
    assert any(spill_root.iterdir())
    given = pa.table({"text": [*texts[:9000], "unseen", None]})
    expected = [*(ids[text] for text in texts[:9000]), 2, 1]
    workflow.save(tmp_path / "workflow")
    loaded = (hr.Workflow.load(tmp_path / "workflow", memory_limit=limit) for limit in ("3MB", None))
    for each in (workflow, *loaded, pickle.loads(pickle.dumps(workflow))):
        assert each.transform(limited(given, device)).to_arrow()["text"].to_pylist() == expected
        assert each.transform(given[-3:], device=device)["text"].to_pylist() == expected[-3:]
        assert each.transform(given[:0], device=device).num_rows == 0
        assert each.decode("text", [*expected[::-7], 0]).tolist() == [None, *texts[8994::-7], None]
        assert each.output_schema["text"].cardinality == len(ids) + 3
    del workflow
    gc.collect()  # Compiling a kernel leaves cycles that hold its callers.
    assert not any(spill_root.iterdir())
    for thread in threading.enumerate():
        if thread.name == "headrace-pages":
            thread.join(120)
            assert not thread.is_alive()


GRAPHS = {
    "plain": ["id", "shop"] >> ops.Categorify(num_buckets=5),
    "threshold": ["id"] >> ops.Categorify(freq_threshold=3),
    "few": ["text"] >> ops.Categorify(max_size=50),
    "many": ["id"] >> ops.Categorify(max_size=30_000),
    "tuples": [["text", "shop"]] >> ops.Categorify(encode_type="combo"),
    "single table": ["shop", "id"] >> ops.Categorify(single_table=True),
    "target": ["id", ["shop", "text"]] >> ops.TargetEncoding("y"),
    "join": ["text"] >> ops.JoinGroupby("y", ["count", "sum", "std", "min"]),
}


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_fit_that_spills_equals_one_in_memory(device, tmp_path, spill_root, kind):
    def results(name, dataset):
        workflow = hr.Workflow(GRAPHS[kind])
        fitted = workflow.fit_transform(dataset(LOGS, device)).slice(0, 9000)
        # Only the few values that max_size leaves are held in memory alone.
        assert any(spill_root.iterdir()) == (dataset is limited and kind != "few")
        workflow.save(tmp_path / name)
        folders = len(list(spill_root.iterdir()))
        loaded = hr.Workflow.load(tmp_path / name, memory_limit="3MB" if dataset is limited else None)
        assert (len(list(spill_root.iterdir())) > folders) == (folders > 0 and kind != "many")
        assert str(loaded) == str(workflow)
        others = (each.transform(dataset(LATER, device)) for each in (workflow, loaded))
        return [result.compute() for result in (fitted, *others)]

    expected = results("whole", lambda table, device: hr.Dataset(table, device=device))
    for found, right in zip(results("spilled", limited), expected, strict=True):
        pd.testing.assert_frame_equal(
            found, right, rtol=1e-5, atol=1e-6, check_exact=kind not in ("target", "join")
        )


def test_medians_and_profiles_of_more_distinct_values_than_fit(device, tmp_path, spill_root):
    def check(workflow, rows):
        frame, nothing = rows.to_pandas(), pa.table({name: pa.nulls(1, rows[name].type) for name in names})
        filled = workflow.transform(nothing).to_pylist()[0]
        ids = sorted(rows["id"].drop_null().to_pylist())
        assert filled["id_filled"] == (ids[(len(ids) - 1) // 2] + ids[len(ids) // 2]) // 2
        assert filled["y_filled"] == pytest.approx(frame["y"].median(), rel=1e-12)
        assert filled["none_filled"] is None
        for name, sizes in [("y", frame["y"]), ("text", frame["text"].str.len())]:
            expected = sizes.agg(["min", "max", "mean", "std"]).to_dict()
            expected |= {"null_share": sizes.isna().mean(), "cardinality": frame[name].nunique()}
            assert workflow.output_schema[name].properties["stats"] == pytest.approx(expected)

    first, then = (rows.append_column("none", pa.nulls(len(rows), pa.int8())) for rows in (LOGS, LATER))
    names, medians = ["id", "y", "none", "text"], ["id", "y", "none"] >> ops.FillMedian()
    graph = (medians >> ops.Rename(postfix="_filled")) + (["y", "text", "none"] >> ops.DataStats())
    workflow = hr.Workflow(graph).fit(limited(first, device))
    assert len(list(spill_root.iterdir())) == 4
    check(workflow, first)
    check(pickle.loads(pickle.dumps(workflow)), first)
    workflow.save(tmp_path / "workflow")
    loaded = hr.Workflow.load(tmp_path / "workflow", memory_limit="3MB")
    check(loaded, first)
    check(loaded.partial_fit(limited(then, device)), pa.concat_tables([first, then]))


def test_summaries_that_spill_but_merge_to_little_come_back_to_memory(device, monkeypatch, spill_root):
    table, sizes, merge = pa.table({"id": np.arange(200_000) % 20_000}), [], ops.Categorify.merge

    def watched(self, summaries):
        sizes.append(len(list(spill_root.iterdir())))
        return merge(self, summaries)

    monkeypatch.setattr(ops.Categorify, "merge", watched)
    workflow = hr.Workflow(["id"] >> ops.Categorify()).fit(limited(table, device))
    assert any(sizes)
    assert not any(spill_root.iterdir())
    np.testing.assert_array_equal(workflow.transform(table)["id"], table["id"].to_numpy() + 3)


def test_keys_that_share_a_word_are_told_apart(device, monkeypatch):
    words = vocabulary.key_words
    monkeypatch.setattr(vocabulary, "key_words", lambda *given: words(*given) % 3)
    workflow = hr.Workflow(GRAPHS["tuples"]).fit(hr.Dataset(LOGS, device=device, memory_limit="6MB"))
    assert_same(
        workflow.transform(LATER, device=device), hr.Workflow(GRAPHS["tuples"]).fit(LOGS).transform(LATER)
    )


def test_waiting_values_are_saved_for_a_later_partial_fit(device, tmp_path):
    hr.Workflow(GRAPHS["threshold"]).fit(limited(LOGS, device)).save(tmp_path / "workflow")
    found = hr.Workflow.load(tmp_path / "workflow").partial_fit(LATER).transform(LOGS)
    assert_same(found, hr.Workflow(GRAPHS["threshold"]).fit(LOGS).partial_fit(LATER).transform(LOGS))


@pytest.mark.parametrize("kind", [kind for kind in GRAPHS if kind != "single table"])
def test_partial_fit_extends_statistics_on_disk_as_it_does_in_memory(device, kind, tmp_path, spill_root):
    def assert_alike(found, expected):
        frames = (each.transform(LATER).to_pandas() for each in (found, expected))
        pd.testing.assert_frame_equal(*frames, atol=1e-6, check_exact=kind not in ("target", "join"))

    is_large_first = list(GRAPHS).index(kind) % 3 > 0
    first, then = (LOGS, LATER) if is_large_first else (LATER, LOGS)
    workflow = hr.Workflow(GRAPHS[kind]).fit(limited(first, device))
    workflow.partial_fit(limited(then, device)).save(tmp_path / "workflow")
    assert any(spill_root.iterdir()) or kind == "few"
    expected = hr.Workflow(GRAPHS[kind]).fit(first).partial_fit(then)
    assert workflow.output_schema == expected.output_schema
    assert_alike(workflow, expected)
    # The counts of the values without ids must have been carried over too.
    again = hr.Workflow.load(tmp_path / "workflow").partial_fit(LATER)
    assert_alike(again, expected.partial_fit(LATER))


def test_a_vocabulary_on_disk_takes_items_without_events_and_then_their_events(device):
    workflow = hr.Workflow(["text"] >> ops.Categorify()).fit(limited(LOGS, device))
    first = workflow.output_schema["text"].cardinality
    grown = ItemIds(workflow, "text").workflow_with(pa.array(["new", "item 3", "newer"]))
    later = pa.table({"text": ["newest", "newer", "newest"]})
    grown.partial_fit(limited(later, device))
    assert grown.decode("text", range(first, first + 3)).tolist() == ["new", "newer", "newest"]
    assert_same(grown.transform(LOGS[:999]), workflow.transform(LOGS[:999]))


def test_a_fit_that_fails_leaves_no_files(device, monkeypatch, spill_root):
    def fail(*arguments):
        assert any(spill_root.iterdir())
        raise ZeroDivisionError

    monkeypatch.setattr(vocabulary, "key_words", fail)
    with pytest.raises(ZeroDivisionError) as failure:
        hr.Workflow(GRAPHS["plain"]).fit(limited(LOGS, device))
    assert failure.traceback
    assert not any(spill_root.iterdir())


def write_encoded(out, device, memory_limit):
    """The first fit spills on a rank with 3MB. The second has small summaries, which the ranks exchange."""
    graph = (["id"] >> ops.Categorify()) + (["id"] >> ops.Categorify(max_size=9) >> ops.JoinGroupby())
    raw = hr.Dataset(LOGS, device=device, memory_limit=memory_limit)
    hr.Workflow(graph).fit(raw).transform(raw).to_parquet(out, output_files=2)


def test_ranks_agree_when_only_one_of_them_spills(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    torchrun(__file__, tmp_path / "ranks", device.type, ranks_by_node=[2], device=device)
    write_encoded(tmp_path / "alone", device, None)
    assert_same(pq.read_table(tmp_path / "ranks"), pq.read_table(tmp_path / "alone"))


@pytest.mark.gpu
def test_a_loaded_vocabulary_too_large_for_the_gpus_budget_stays_on_the_host(tmp_path, monkeypatch):
    workflow, devices, index = hr.Workflow(["text"] >> ops.Categorify()).fit(LOGS), [], vocabulary.HashIndex
    expected = workflow.transform(LATER)
    workflow.save(tmp_path / "workflow")
    monkeypatch.setattr(
        vocabulary, "HashIndex", lambda keys: devices.append(keys.words.device) or index(keys)
    )
    assert_same(
        hr.Workflow.load(tmp_path / "workflow").transform(limited(LATER, "cuda:0")).to_arrow(), expected
    )
    assert devices == [torch.device("cpu")]


if __name__ == "__main__":
    write_encoded(*sys.argv[1:], "3MB" if os.environ["RANK"] == "1" else None)
