"""Transformers4Rec's helper that splits sessions by day."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import headrace.dataset
from headrace.compat.merlin.io import Dataset
from headrace.compat.names import complete
from headrace.dataset import dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.io.commit.folders import folder_committer

__all__ = ["save_time_based_splits"]

_SPLITS = ("train.parquet", "valid.parquet", "test.parquet")


def save_time_based_splits(
    data: Any,
    output_dir: str | os.PathLike[str],
    partition_col: str = "day_idx",
    timestamp_col: str = "ts/first",
    test_size: float = 0.1,
    val_size: float = 0.1,
    overwrite: bool = True,
    cpu: bool = False,
) -> None:
    """Write `<day>/train.parquet`, `valid.parquet` and `test.parquet` for each value of `partition_col`.

    A day's rows are sorted by `timestamp_col`, and split by NumPy's generator with the seed 1, as
    Transformers4Rec does on the CPU. One day is in memory at a time. The folder appears only when whole,
    and `overwrite` replaces nothing but earlier splits.
    """
    if min(test_size, val_size, 1 - val_size - test_size) < 0:
        raise HeadraceError(
            f"val_size is {val_size} and test_size {test_size}. Give two shares of at most 1 in all."
        )
    source = data if isinstance(data, headrace.dataset.Dataset) else Dataset(data)
    dataset = dataset_of(lazy_table_of(source))
    dataset.select([timestamp_col])
    if not isinstance(partition_col, str):
        if len(partition_col) != 1:
            raise HeadraceError(f"partition_col is {partition_col}. Give the name of one column.")
        (partition_col,) = partition_col
    with folder_committer(output_dir, overwrite=overwrite, is_ours=_is_day) as committer:
        with TemporaryDirectory(dir=committer.staging) as scratch:
            dataset.to_parquet(Path(scratch, "days"), partition_on=partition_col)
            for day in Path(scratch, "days").glob("*=*"):
                rows = headrace.dataset.Dataset(sorted(day.iterdir()), device="cpu").to_arrow()
                shutil.rmtree(day)
                rows = rows.select([name for name in dataset.schema.names if name != partition_col])
                rows = rows if timestamp_col == partition_col else rows.sort_by(timestamp_col)
                draws, train_size = np.random.RandomState(1).rand(len(rows)), 1 - val_size - test_size
                splits = np.digitize(draws, [train_size, train_size + val_size], right=True)
                folder = committer.staging / day.name.partition("=")[2]
                folder.mkdir()
                for number, name in enumerate(_SPLITS):
                    pq.write_table(rows.filter(splits == number), folder / name)
        committer.commit()


def _is_day(entry: Any) -> bool:
    return bool(entry.is_dir()) and all(file.name in _SPLITS for file in entry.iterdir())


complete(__name__)
