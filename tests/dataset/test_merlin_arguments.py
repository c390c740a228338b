import pyarrow as pa
import pytest
import torch

import headrace as hr

ROWS = pa.table({"id": range(10)})


def test_merlins_arguments_map_to_ours_or_warn_once(tmp_path):
    with pytest.warns(UserWarning, match="Dataset ignores engine, part_size") as warned:
        dataset = hr.Dataset(ROWS, cpu=True, engine="parquet", part_size="1GB")
    assert (len(warned), dataset.device.type) == (1, "cpu")
    written = dataset.to_parquet(output_path=tmp_path / "out", out_files_per_proc=3)
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert written.to_arrow().equals(ROWS)


def test_cpu_false_asks_for_a_gpu():
    if torch.cuda.is_available():
        assert hr.Dataset(ROWS, cpu=False).device.type == "cuda"
    else:
        with pytest.raises(hr.HeadraceError, match="A GPU was asked for"):
            hr.Dataset(ROWS, cpu=False)


def test_both_spellings_at_once_are_refused():
    with pytest.raises(hr.HeadraceError, match="both cpu and device"):
        hr.Dataset(ROWS, cpu=True, device="cpu")
