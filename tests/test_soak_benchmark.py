"""The soak's checks pass a right output, and can fail."""

import pyarrow.parquet as pq
import pytest

import headrace as hr
from benchmarks.soak.logs import Logs
from benchmarks.soak.run import misses, new_recommender, scores_by_loader, wrong_rows
from benchmarks.soak.watching import Sample, by_tenth, growth, watching


def test_lost_misplaced_and_wrongly_scored_rows_are_counted(device, tmp_path):
    logs, out = Logs(tmp_path, 6000, 100), tmp_path / "scores"
    logs.generate()
    assert sorted(pq.read_metadata(file).num_rows for file in logs.files.iterdir()) == [100] * 10 + [5000]
    recommender = new_recommender(logs, device)
    with watching(device) as samples:
        recommender.predict_to_parquet(hr.Dataset(logs.files, device=device), out, keep=["request"])
    assert by_tenth(samples)[-1].share_done == 1
    expected = scores_by_loader(recommender, logs, device)
    assert wrong_rows(out, logs, expected) == 0
    assert wrong_rows(out, logs, expected + 1e-3) == 6000

    (file,) = out.iterdir()
    table = pq.read_table(file)
    pq.write_table(table.take([1, 0, *range(2, 5997)]), file)
    assert wrong_rows(out, logs, expected) == 2 + 3


@pytest.mark.parametrize(
    ("last", "missed"),
    [
        (Sample(1.0, 1019, 1019, 550), []),
        (Sample(1.0, 1021, 1000, 500), ["MISSED host memory"]),
        (Sample(1.0, 1000, 1021, 500), ["MISSED GPU memory"]),
        (Sample(1.0, 1000, 1000, 600), ["MISSED GPU tensors memory"]),
    ],
)
def test_each_kind_of_growth_is_missed(last, missed):
    samples = [*(Sample(tenth / 10 + 0.05, 1000, 1000, 500) for tenth in range(9)), last]
    assert misses({"growth": growth(by_tenth(samples)), "wrong_rows": 0}) == missed
