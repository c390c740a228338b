import json
import re
import runpy
from pathlib import Path

import pytest

from tests.distributed.launching import run_python, torchrun
from tests.loader.numbered import flat

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["train_ddp.py", "train_lightning.py", "train_torchrec.py"])
def test_an_example_learns_and_evaluates_every_row(tmp_path, device, example):
    ranks, arguments = 2 if device.type == "cpu" else 1, [tmp_path]
    if "lightning" in example:
        pytest.importorskip("lightning")
        arguments += ["--devices", ranks]
    if "torchrec" in example:
        pytest.importorskip("torchrec")
    runpy.run_path(EXAMPLES / "click_data.py")["write_clicks"](tmp_path)
    output = torchrun(EXAMPLES / example, *arguments, ranks_by_node=[ranks], device=device)
    loss, rows = re.findall(r"log loss (\S+) over (\d+) rows", output)[-1]
    # Guessing gives 0.69.
    assert 0.3 < float(loss) < 0.52
    assert rows == "1501"


def test_lightnings_own_launcher_divides_the_rows_and_its_checkpoints_resume(tmp_path):
    pytest.importorskip("lightning")
    run_python([Path(__file__).with_name("lightning_job.py"), tmp_path], device="cpu")
    by_rank = [json.loads((tmp_path / f"report-{rank}.json").read_text()) for rank in range(2)]
    epochs = [flat(flat(runs[0][step : step + 4] for runs in by_rank)) for step in (0, 4, 8)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(37))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    for unbroken, from_inside_an_epoch, from_its_end in by_rank:
        assert (from_inside_an_epoch, from_its_end) == (unbroken[6:], unbroken[8:])
