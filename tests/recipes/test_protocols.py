import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops


def workflow_of(*after):
    events = (["i"] >> ops.Categorify()) + ["s", "t"]
    sessions = events >> ops.Groupby("s", sort_cols="t", aggs={"i": "list", "t": ["list", "min"]})
    for op in after:
        sessions = sessions["i_list"] >> op
    return hr.Workflow(sessions)


def events_of(words, device):
    """Session n starts at time 10 n."""
    rows = [(s, item, 10 * s + t) for s, word in enumerate(words) for t, item in enumerate(word)]
    return hr.Dataset(pa.table(dict(zip("sit", zip(*rows, strict=True), strict=True))), device=device)


def walks(ring, sessions):
    return [(2 * ring)[start % len(ring) :][:5] for start in range(sessions)]


def small_model(schema, **arguments):
    torch.manual_seed(0)
    return hr.models.NextItem(schema, width=32, layers=1, dropout=0.0, **arguments)


def test_leave_one_out_cuts_every_list_of_events(device):
    sessions = workflow_of().fit_transform(events_of(["abcd", "ab", "abc"], device))
    train, valid, test = (each.to_arrow().to_pydict() for each in hr.leave_one_out(sessions))
    assert (train["i_list"], train["t_list"]) == ([[3, 4], [3, 4], [3]], [[0, 1], [10, 11], [20]])
    assert (valid["s"], valid["t_list"], valid["t_min"]) == ([0, 2], [[0, 1, 2], [20, 21]], [0, 20])
    assert test["i_list"] == [[3, 4, 5, 6], [3, 4, 5]]


def test_lists_that_cannot_be_cut_alike_are_refused(device):
    events = events_of(["abcd"], device)
    with pytest.raises(hr.HeadraceError, match="padded"):
        hr.leave_one_out(workflow_of(ops.ListSlice(-6, pad=True)).fit_transform(events))
    uneven = hr.Dataset(pa.table({"i": [[1, 2, 3]], "tags": [[1]]}), device=device)
    sessions = hr.Workflow((["i"] >> ops.Categorify()) + "tags").fit_transform(uneven)
    with pytest.raises(hr.HeadraceError, match="'tags' does not have one value for each item"):
        hr.leave_one_out(sessions).test.to_arrow()


@pytest.mark.parametrize("time", ["t_list", "t_min"])
def test_each_window_is_evaluated_before_it_is_trained_on(device, time):
    words = walks("abcdefg", 28) + walks("gfedcba", 28) * 2
    sessions = workflow_of().fit_transform(events_of(words, device))
    windows = hr.time_windows(sessions, time, 280)
    assert list(windows) == ["0", "280", "560"]
    settings = {"epochs": 15, "batch_size": 7, "learning_rate": 0.01, "evaluation": hr.Evaluation(ks=[1])}
    results = hr.fit_over_windows(
        hr.Trainer(small_model(sessions.schema), device=device, **settings), windows
    )
    assert [each["hr@1"] for each in results.windows] == [0, 1], "the order was reversed in the second"
    assert (results.mean["hr@1"], results.mean["rows"]) == (0.5, 56)
    assert results.popularity_mean["hr@1"] == 0, "all the items tie"


def test_training_goes_on_after_partial_fit_adds_items(device, tmp_path):
    old, new = events_of(walks("abcdefg", 28), device), events_of(walks("tuvwxyz", 28), device)
    workflow = workflow_of().fit(old)
    settings = {"epochs": 15, "batch_size": 7, "learning_rate": 0.01, "device": device}
    model = small_model(workflow.output_schema)
    hr.Trainer(model, **settings).fit(workflow.transform(old))
    hr.Recommender(workflow, model).save(tmp_path / "run")

    recommender = hr.Recommender.load(tmp_path / "run", device=device)
    asked = pa.table({"s": [0, 0, 1, 1], "i": [*"abtu"], "t": [0, 1, 0, 1]})
    before = recommender.predict(asked, top_k=1)
    assert before["items"][0].as_py() == ["c"]
    recommender.workflow.partial_fit(new)
    sessions = recommender.workflow.transform(new)
    with pytest.raises(hr.HeadraceError, match="grow"):
        hr.Trainer(recommender.model, **settings).fit(sessions)
    recommender.model.grow(recommender.workflow.output_schema)
    assert recommender.predict(asked, top_k=1)["items"][0].as_py() == ["c"], "what was learnt is kept"

    hr.Trainer(recommender.model, **settings).fit(sessions)
    recommender.save(tmp_path / "run", overwrite=True)
    after = hr.Recommender.load(tmp_path / "run", device=device).predict(asked, top_k=1)
    assert after["items"][1].as_py() == ["v"]
