"""The helpers of Merlin Models that its notebooks use to prepare their data."""

import os
from typing import Any

from headrace.compat.merlin.io import Dataset
from headrace.compat.names import complete
from headrace.compat.nvtabular import Workflow
from headrace.schema import Tags

__all__ = ["unique_by_tag", "unique_rows_by_features", "workflow_fit_transform"]


def workflow_fit_transform(
    outputs: Any,
    train: Any,
    valid: Any,
    output_path: str | os.PathLike[str],
    workflow_name: str | None = None,
    save_workflow: bool = True,
) -> None:
    """Fit a graph or Workflow on `train`, and write the folders `train`, `valid` and `workflow_name`."""
    workflow = outputs if isinstance(outputs, Workflow) else Workflow(outputs)
    train, valid = (each if isinstance(each, Dataset) else Dataset(each) for each in (train, valid))
    workflow.fit_transform(train).to_parquet(f"{output_path}/train")
    workflow.transform(valid).to_parquet(f"{output_path}/valid")
    if save_workflow:
        workflow.save(f"{output_path}/{workflow_name or 'workflow'}")


def unique_by_tag(dataset: Dataset, features_tag: Any, grouping_tag: Any = Tags.ID) -> Dataset:
    """The columns with `features_tag`, in the first row of each id. The result is in memory."""
    schema = dataset.schema.select_by_tag(features_tag)
    key = schema.select_by_tag(grouping_tag).first.name
    rows = dataset.to_ddf(schema.names).map_partitions(lambda frame: frame.drop_duplicates(key))
    return Dataset(rows.compute().drop_duplicates(key), schema=schema)


unique_rows_by_features = unique_by_tag

complete(__name__)
