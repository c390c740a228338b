"""Tables sharded by rows on real ranks, against the same work in one process."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import headrace as hr
from headrace import ops
from headrace.distributed.row_shards import RowShard
from headrace.models.embedding_table import tables_of
from headrace.recipes.ranking.synthetic import click_logs
from headrace.recipes.retrieval.synthetic import shop
from tests.distributed import sharded_job as job
from tests.distributed.launching import torchrun
from tests.models.ranking_rows import SCHEMA

FILE_ROWS = {"train": [10, 70, 0, 3, 38], "valid": [3, 38], "later": [30], "one row": [1]}
ROWS = sum(map(sum, FILE_ROWS.values()))
IDS = ["user_id", "item_id", "category", "platform", "seen"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
RANKS = {"cpu": 3, "cuda": 4}
TABLES = {"DLRM": "embedding.table.weight", "next item": "items.ids.weight"}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def write_inputs(folder, rows, graph, key):
    start = 0
    for part, file_rows in FILE_ROWS.items():
        (folder / part).mkdir(parents=True)
        for number, count in enumerate(file_rows):
            table, start = rows.slice(start, count), start + count
            if part == "later":
                table = table.drop_columns(key).append_column(key, pa.array(10**6 + np.arange(count) % 7))
            pq.write_table(table, folder / part / f"{number}.parquet")
    workflow = hr.Workflow(graph).fit(hr.Dataset(folder / "train", device="cpu"))
    workflow.save(folder / "workflow")
    workflow.partial_fit(hr.Dataset(folder / "later", device="cpu")).save(folder / "grown workflow")


def write_clicks(folder):
    logs = click_logs(ROWS)[0]
    items = logs["item_id"].to_pylist()
    seen = [None if row % 11 == 0 else items[row : row + row % 5] for row in range(ROWS)]
    logs = logs.append_column("seen", pa.array(seen)).append_column("earlier", pa.array(seen[::-1]))
    numbers = ["price", "past_visits"] >> ops.LogOp() >> ops.Normalize()
    ids = [[name, "earlier"] if name == "item_id" else name for name in IDS] >> ops.Categorify()
    history = ids["earlier"] >> ops.AddProperties({"history_of": "item_id"})
    graph = ids[IDS] + history + numbers + (["click"] >> ops.AddTags(["target"]))
    write_inputs(folder, logs, graph, "user_id")


def write_sessions(folder):
    """Ten of the items have no events, and some sessions have only an item that is unknown."""
    random = np.random.default_rng(0)
    lists = [(50 * random.random(2 + row % 6) ** 2).astype(int).tolist() for row in range(ROWS)]
    lists[122:150:7] = [[999]] * 4
    rows = {
        "item": lists,
        "page": [[item % 3 for item in items] for items in lists],
        "user": np.arange(ROWS) % 23,
        "bought": np.arange(ROWS) % 2,
        "target_items": [(50 * random.random(3) ** 2).astype(int).tolist() for _ in lists],
    }
    known = dict.fromkeys(["item", "target_items"], pa.array(range(60)))
    graph = (list(known) >> ops.Categorify(vocabs=known)) + (["page", "user"] >> ops.Categorify())
    write_inputs(folder, pa.table(rows), graph + (["bought"] >> ops.AddTags(["target"])), "user")
    items = pa.table({"item": range(60), "brand": np.arange(60) % 13, "price": random.normal(size=60)})
    pq.write_to_dataset(items, folder / "items")
    graph = (["item"] >> ops.Categorify(vocabs={"item": known["item"]})) + (["brand"] >> ops.Categorify())
    hr.Workflow(graph + (["price"] >> ops.Normalize())).fit(items).save(folder / "item workflow")


@pytest.fixture(scope="module")
def run(tmp_path_factory, device):
    folder, alone = tmp_path_factory.mktemp("sharded"), {}
    write_clicks(folder / "clicks")
    write_sessions(folder / "sessions")
    cases = {name: job.Case(folder, device, *each) for name, each in job.EXACT.items()}
    with job.small_and_exact():
        for name, case in cases.items():
            trainer, alone[name] = case.fit_and_go_on()
            hr.Recommender(case.workflow, trainer.model).save(folder / f"plain {name}")
        ranks = RANKS[device.type]
        output = torchrun(Path(job.__file__), folder, ranks_by_node=[ranks], device=device, status=1)
        assert "SIGKILL" in output, output
        for name in job.RESUMED:
            copy = shutil.copytree(folder / f"sharded checkpoints of {name}", folder / f"copy of {name}")
            alone[f"resumed {name}"] = cases[name].resume(copy)
        torchrun(Path(job.__file__), folder, ranks_by_node=[2], device=device)
    two, many = ([torch.load(folder / f"{rank} of {n}.pt") for rank in range(n)] for n in (2, ranks))

    def plain(name):
        return hr.Recommender.load(folder / f"plain {name}", device=device)

    return SimpleNamespace(folder=folder, cases=cases, alone=alone, two=two, many=many, plain=plain)


def assert_same_fit(found, expected, parts=("history", "weights", "one row", "then"), **looser):
    """AdamW scales the rounding error of a gradient near 0 up to a part of its step."""
    for part in parts:
        torch.testing.assert_close(found[part], expected[part], **CLOSE | looser, equal_nan=True)


def assert_same_predictions(found, expected):
    assert found.keys() == expected.keys()
    assert found.get("items") == expected.get("items")
    for own, other in zip(
        *(each.get("scores", each.get("score")) for each in (found, expected)), strict=True
    ):
        np.testing.assert_allclose(own, other, **CLOSE)


@pytest.mark.parametrize("name", job.EXACT)
def test_training_and_validation_agree_with_one_process(run, name):
    found, expected = run.many[0][name], run.alone[name]
    assert_same_fit(found, expected)
    torch.testing.assert_close(
        load_file(run.folder / f"sharded {name}" / "weights.safetensors"), found["then"], equal_nan=True
    )
    untrained = run.cases[name].trainer().model.state_dict()
    for table in found["shapes"]:
        assert (found["weights"][table] - untrained[table].cpu()).abs().max() > 1e-3
    for other in run.many[1:]:
        assert other[name]["history"] == found["history"]


@pytest.mark.parametrize("name", job.RECOMMENDING)
def test_a_full_softmax_gives_each_rank_its_rows_of_the_gradient(run, name):
    with job.small_and_exact():
        loss, gradients = run.cases[name].gradients(run.plain(name).model)
    assert sum(report[name]["gradients"][0] for report in run.many) == pytest.approx(loss, rel=1e-5)
    assert sum(report[name]["rounded loss"] for report in run.many) == pytest.approx(loss, rel=0.02)
    for rank, report in enumerate(run.many):
        for table in report[name]["shapes"]:
            found, whole = report[name]["gradients"][1][table], gradients[table]
            torch.testing.assert_close(
                found, whole[rank :: len(run.many)], rtol=1e-5, atol=1e-6 * float(whole.norm())
            )


def test_each_rank_holds_its_share_of_every_large_table(run):
    assert set(run.many[0]["next item"]["shapes"]) == {
        "items.ids.weight",
        "items.features.encoders.0.weight",
        "inputs.context.encoders.0.weight",
    }
    for name in job.EXACT:
        for table in run.many[0][name]["shapes"]:
            whole = run.alone[name]["weights"][table]
            assert [each[name]["shapes"][table] for each in run.many] == [
                whole[r :: len(run.many)].shape for r in range(len(run.many))
            ]


@pytest.mark.parametrize("name", job.RANDOM)
def test_sampled_and_accumulated_steps_agree_with_replicated_tables(run, name, device):
    # The bias of the attention's keys has no true gradient, and a GPU rounds otherwise in each run.
    assert_same_fit(*run.two[0][name], atol=1e-4 if device.type == "cuda" else CLOSE["atol"])


@pytest.mark.parametrize("case", [*job.EXACT.values(), *job.RANDOM.values()], ids=[*job.EXACT, *job.RANDOM])
def test_a_batch_without_rows_reaches_every_table_in_the_backward_pass(run, device, case):
    """Else its rank would leave the others waiting for their rows' gradients."""
    case = job.Case(run.folder, device, *case)
    model = case.trainer().model.train()
    with torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
        outputs = model(case.batch().slice(0, 0))
    outputs.sum().backward()
    for name in tables_of(model):
        assert not model.get_parameter(name).grad.to_dense().any()


def test_the_search_agrees_with_a_plain_sort(run):
    for rank, report in enumerate(run.many):
        for (ids, scores), search in zip(report["searches"], job.searches(rank), strict=True):
            vectors, first, queries, k, allowed, excluded, boosts = search
            every = (queries @ vectors.T).numpy()
            every[:, :first] = every[:, [] if allowed is None else ~allowed.numpy()] = -np.inf
            assert len(ids) == len(queries)
            for row, own in enumerate(every):
                own[excluded.values[2 * row : 2 * row + 2].numpy()] = -np.inf
                own[int(boosts.ids[row])] += 3 * (boosts.ids[row].item() >= 0)
                best = np.argsort(-own, kind="stable")[: min(k, len(own) - first)]
                assert ids[row] == np.where(own[best] > -np.inf, best, -1).tolist()
                assert scores[row] == own[best].tolist()


@pytest.mark.parametrize("name", job.RECOMMENDING)
def test_each_rank_gets_the_items_for_its_own_rows_and_filters(run, name):
    plain = run.plain(name)
    for rank, report in enumerate(run.many):
        with job.small_and_exact():
            alone = run.cases[name].requests(plain, rank)
        for found, expected in zip(report[name]["requests"], alone, strict=True):
            assert_same_predictions(found, expected)
    assert 0 < max(map(len, found["items"])) <= 4


@pytest.mark.parametrize("part", ["train", "one row"])
@pytest.mark.parametrize("name", job.RESUMED)
def test_every_row_is_scored_once_as_in_one_process(run, name, part):
    plain, raw, out = run.plain(name), run.cases[name].raw(part), run.folder / f"{name} of {part}"
    assert_same_predictions(pq.read_table(out).to_pydict(), plain.predict(raw.to_arrow()).to_pydict())
    plain.predict_to_parquet(raw, out, resume=True)  # It would refuse the job of other weights.


@pytest.mark.parametrize("name", job.RESUMED)
def test_checkpoints_pass_between_world_sizes_and_layouts(run, name):
    for resumed in (run.alone[f"resumed {name}"], run.two[0][f"resumed {name}"]):
        assert_same_fit(resumed, run.alone[name], ["history", "weights"])
        assert resumed["rows"] == sum(FILE_ROWS["train"]) * (job.EPOCHS - job.SAVE_AT_STEP)


def test_a_job_that_lost_a_rank_resumes_on_fewer(run):
    assert_same_fit(run.two[0]["killed"], run.alone[job.KILLED], ["history", "weights"])
    assert run.two[0]["killed"]["rows"] == sum(FILE_ROWS["train"]) * (job.EPOCHS - job.SAVE_AT_STEP)


@pytest.mark.parametrize("name", job.RESUMED)
def test_a_table_on_the_meta_device_is_drawn_alike_at_any_world_size(run, name):
    alone = job.whole_weights(run.cases[name].trainer(table_device="meta", shard_tables=True).model)
    torch.testing.assert_close(run.many[0][name]["drawn"], alone, equal_nan=True)
    assert alone[TABLES[name]][:, :-1].std() == pytest.approx(0.025, rel=0.35)


@pytest.mark.parametrize("name", job.RESUMED)
def test_growing_keeps_known_ids_and_training_goes_on(run, name):
    found, model = run.many[0][name], hr.Recommender.load(run.folder / f"sharded {name}", device="cpu").model
    grown = job.workflow_in(run.cases[name].data / "grown workflow").output_schema
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(100)
    model.grow(grown)
    added = 0
    for table, weight in model.named_parameters():
        is_old = weight > 50
        torch.testing.assert_close(found["grown"][table][is_old], weight[is_old] - 100, rtol=0, atol=1e-4)
        added += len(found["grown"][table][~is_old].unique())
    assert added >= 7 * 6
    assert found["later"]["rows"] == 30


def test_recipes_shard_their_tables_and_save_a_folder_that_loads_anywhere(run, device):
    for name in ("next item", "retrieval"):
        assert "items.ids.weight" in run.two[0][f"recipe {name}"]["sharded"]
    loaded, events = hr.Recommender.load(run.folder / "retrieval", device=device), shop(30, seed=0)[0]
    torch.testing.assert_close(
        job.whole_weights(loaded.model), run.two[0]["recipe retrieval"]["weights"], equal_nan=True
    )
    expected = loaded.evaluate(events[-50:], history=events[:-50])["test"]
    assert [each["evaluated"] for each in run.two] == [pytest.approx(expected)] * 2


def test_an_update_agrees_with_that_of_replicated_tables(run):
    sharded, replicated = run.two[0]["updated"]
    torch.testing.assert_close(sharded, replicated, **CLOSE)
    before = run.two[0]["recipe next item"]["weights"]["items.ids.weight"]
    assert not torch.equal(sharded["items.ids.weight"][: len(before)], before)


def test_no_rank_holds_the_whole_table(run):
    whole = job.LARGE_IDS * (job.LARGE_WIDTH + 1) * 4
    peaks = [peak for report in run.many for peak in report["memory"].values()]
    # A shard this small fits one checkpoint file, so a rank holds it twice while it writes.
    assert 0.5 * whole / len(run.many) < min(peaks) <= max(peaks) < whole


def test_what_a_sharded_model_cannot_do_is_refused_on_every_rank(run):
    for report in run.many:
        assert "with the same top_k" in report["refusals"].pop("top_k")
        for call, message in report["refusals"].items():
            assert re.fullmatch(f"{call}.* without shard_tables.", message)


def test_a_model_that_torchrec_sharded_predicts_too(run):
    if not (run.folder / "own scores").exists():
        pytest.skip("needs TorchRec, on the CPU")
    case = run.cases["DLRM"]
    whole = hr.Recommender(case.workflow, job.OwnModel(case.workflow.output_schema))
    expected = whole.predict(case.raw("train").to_arrow())["score"]
    np.testing.assert_allclose(pq.read_table(run.folder / "own scores")["score"], expected, **CLOSE)


def test_the_shards_of_any_rows_make_up_those_rows():
    for ranks, start, stop in [(1, 0, 5), (3, 4, 5), (3, 2, 11), (4, 7, 7), (5, 1, 4)]:
        for rank in range(ranks):
            shard, rows = RowShard(11, rank, ranks), range(start, stop)
            among, places = shard.within(rows)
            assert list(rows[among]) == list(shard.own[places]) == [r for r in rows if r % ranks == rank]


def test_a_tied_table_is_refused():
    model = hr.models.DLRM(SCHEMA)
    model.twin = model.embedding.table.weight
    with pytest.raises(hr.HeadraceError, match="is tied"):
        hr.Trainer(model, device="cpu", shard_tables=True)


def test_a_module_of_ones_own_is_refused():
    with pytest.raises(hr.HeadraceError, match="not for Linear"):
        hr.Trainer(torch.nn.Linear(1, 1), device="cpu", shard_tables=True)
