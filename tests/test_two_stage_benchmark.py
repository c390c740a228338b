import pytest

from benchmarks import two_stage


@pytest.mark.parametrize(
    ("name", "protocol", "floors"),
    [
        ("ml-100k", two_stage.movielens, {"NDCG@10": 0.177}),
        ("complete-journey", two_stage.complete_journey, {"NDCG@10": 0.3326, "Recall@20": 0.1652}),
    ],
)
def test_the_defaults_match_ease_and_lightgbm_in_the_written_predictions(
    name, protocol, floors, public_data, device, tmp_path
):
    if not (public_data / name).is_dir():
        pytest.skip(f"HEADRACE_TEST_DATA has no {name}/")
    figures = two_stage.run(protocol(public_data / name), tmp_path, str(device), seed=0)
    assert {metric: figures[metric] for metric in floors if figures[metric] < floors[metric]} == {}
