import pytest

from benchmarks.predict import run


@pytest.mark.parametrize(
    ("way", "answer", "passes"),
    [
        ("python", {"items": [[2, 1]], "scores": [[0.5, 0.5]]}, True),
        ("baseline", {"items": [[1, 2]], "scores": [[0.5, 0.4]]}, False),
        ("index", {"items": [[2, 1]]}, True),
        ("index", {"items": [[1, 3]]}, False),
    ],
)
def test_answers_are_compared_with_the_exact_ones(way, answer, passes):
    expected = {0: {"items": [[1, 2]], "scores": [[0.5, 0.5]]}}
    assert run.compared(way, [(0, answer)], expected, 0.95)[1] == passes


@pytest.mark.slow
def test_every_way_is_timed_on_a_small_catalogue(device, tmp_path, monkeypatch, capsys):
    arguments = ["--cases=catalogue", "--items=200", "--width=8", "--calls=5", "--sizes", "1", "3"]
    monkeypatch.setattr("sys.argv", ["predict", *arguments, f"--device={device}", f"--models={tmp_path}"])
    assert run.main() == 0
    ways = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.startswith("catalogue")]
    assert (
        ways
        == [way for way in ("arrow", "python", "index", "plain") if way != "index" or device.type == "cpu"]
        * 2
    )
