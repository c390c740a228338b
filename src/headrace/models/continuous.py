"""Continuous columns in a form from which a linear layer can learn a curve for each."""

import torch
from torch import Tensor, nn

from headrace.loader import Batch
from headrace.models.layers import joined_and_aligned, working_dtype
from headrace.schema import Schema

# Ramps that together cover two standard deviations either side of the mean.
_RAMPS = 8
_LOWEST = -2.0
_RAMP_LENGTH = 0.5


class PiecewiseLinear(nn.Module):
    """Maps a Batch of standardised columns to [rows, `width`], widened with zeros.

    Each column gives its value, whether it is missing (NaN), and how far it is along each ramp.
    """

    ramp_centres: Tensor

    def __init__(self, columns: Schema) -> None:
        super().__init__()
        self.names = columns.names
        self.width = len(columns) * (2 + _RAMPS)
        centres = _LOWEST + _RAMP_LENGTH * (torch.arange(_RAMPS) + 0.5)
        self.register_buffer("ramp_centres", centres, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        values = batch.stack(self.names).float().contiguous()
        ramps = ((values.unsqueeze(2) - self.ramp_centres) / _RAMP_LENGTH).clamp(-0.5, 0.5).nan_to_num()
        # asinh leaves ordinary values nearly as they are, and keeps an outlier from swamping the rest.
        parts = [values.nan_to_num().asinh(), values.isnan().float(), ramps.flatten(1)]
        return joined_and_aligned(parts).to(working_dtype(values))


class Unchanged(nn.Module):
    """Maps a Batch to its columns' values, widened with zeros. A missing value is 0."""

    def __init__(self, columns: Schema) -> None:
        super().__init__()
        self.names = columns.names
        self.width = len(columns)

    def forward(self, batch: Batch) -> Tensor:
        return joined_and_aligned([batch.stack(self.names).float().nan_to_num()])
