"""Why a loss is not a finite number: a column whose values the model cannot take, or else the learning rate.

All the data is searched only after a loss has gone bad, so a healthy fit pays nothing for that.
"""

import logging
from collections.abc import Mapping

import pyarrow as pa
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import is_later_rank
from headrace.loader import Loader
from headrace.models.features import MAX_MAGNITUDE
from headrace.schema import ColumnSchema, Tags
from headrace.tasks.registry import family_of

_log = logging.getLogger(__name__)

_BATCH_ROWS = 8192
_ROWS_CHECKED_FIRST = 1 << 18
_LOWER_THE_RATE = (
    "Lower learning_rate (--learning-rate), and check that the continuous columns are standardised."
)


def warn_of_huge_values(model: nn.Module, train: Dataset) -> None:
    """A model that takes missing values may take infinity as an outlier too, and then no loss goes bad.

    Only float64 columns are read: the ops that scale give float32, and report such values themselves.
    """
    unscaled = [
        each.name
        for each in train.schema
        if Tags.CONTINUOUS in each.tags and each.value_dtype == pa.float64()
    ]
    if unscaled and family_of(model).takes_missing_values:
        too_large, _ = _unusable_columns(train.select(unscaled).slice(0, _ROWS_CHECKED_FIRST))
        for name, value in {} if is_later_rank() else too_large.items():
            _log.warning(
                "The column %r of the training data holds %g, which is too large to learn from. Mend or "
                "drop such rows, or bound the column with ops.Clip.",
                *(name, value),
            )


def advice_on_divergence(model: nn.Module, datasets: Mapping[str, Dataset]) -> str:
    """The cause and the fix, in sentences. `datasets` are keyed by their names. Every rank calls it."""
    with_missing = None
    for where, dataset in datasets.items():
        too_large, missing = _unusable_columns(dataset)
        if too_large:
            name, value = next(iter(too_large.items()))
            others = "".join(f", as is one in {other!r}" for other in list(too_large)[1:4])
            return (
                f"The column {name!r} of {where} holds {value:g}, which is too large for float32 "
                f"arithmetic{others}. Mend or drop such rows, leave the column out (--ignore), or bound it "
                "with ops.Clip."
            )
        if missing and not family_of(model).takes_missing_values:
            with_missing = with_missing or f"{', '.join(map(repr, missing))} of {where}"
    if with_missing:
        return (
            f"Missing values in {with_missing} reach the model as NaN. Fill them with ops.FillMissing. "
            f"If the model allows for them: {_LOWER_THE_RATE}"
        )
    return _LOWER_THE_RATE


def _unusable_columns(dataset: Dataset) -> tuple[dict[str, float], list[str]]:
    """The columns with values that are too large, each with one such value, and the columns with NaN."""

    def search(loader: Loader) -> tuple[dict[str, float], set[str]]:
        too_large: dict[str, float] = {}
        missing: set[str] = set()
        for batch in loader:
            for name, column in batch.items():
                values = column if isinstance(column, Tensor) else column.values
                if len(found := values[values.double().abs() > MAX_MAGNITUDE]):
                    too_large[name] = float(found[0])
                if values.isnan().any():
                    missing.add(name)
            if too_large:
                break
        return too_large, missing

    # Ids and times are large integers, and no built-in model reads those as magnitudes.
    suspects = [column.name for column in dataset.schema if _holds_magnitudes(column)]
    if not suspects:
        return {}, []
    with Loader(dataset.select(suspects), _BATCH_ROWS) as loader:
        found = on_every_rank(lambda: search(loader))
    too_large = {name: value for own, _ in found for name, value in own.items()}
    return too_large, [name for name in suspects if any(name in own for _, own in found)]


def _holds_magnitudes(column: ColumnSchema) -> bool:
    return Tags.CONTINUOUS in column.tags or bool(pa.types.is_floating(column.value_dtype))
