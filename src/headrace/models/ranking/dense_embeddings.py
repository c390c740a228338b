"""Embeddings that are computed rather than looked up: of pretrained vectors, and of continuous features.

Each gives rows as the embedding table does, so they interact with the ids' vectors on equal terms.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.errors import HeadraceError
from headrace.loader import Batch, Ragged
from headrace.schema import Schema

# About that of a trained id's vector, so that no kind of feature swamps another at the start.
_INITIAL_STD = 0.1


class VectorEmbeddings(nn.Module):
    """Maps a Batch to [rows, columns, row length], by a linear map of each column's pretrained vectors.

    A missing vector is all NaN, and has a learnt row.
    """

    def __init__(self, columns: Schema, width: int, row_length: int) -> None:
        super().__init__()
        self.lengths = {column.name: column.fixed_length or 0 for column in columns}
        self.projections = nn.ModuleList(
            nn.Linear(length + 1, row_length, bias=False) for length in self.lengths.values()
        )
        for weight in self.parameters():
            nn.init.normal_(weight, std=_INITIAL_STD)
            nn.init.zeros_(weight[width:])

    def forward(self, batch: Batch) -> Tensor:
        rows = []
        for (name, length), projection in zip(self.lengths.items(), self.projections, strict=True):
            vectors = _as_matrix(batch[name], name, length).float()
            # At a length of about 1, a step moves the result equally far for any number of dimensions.
            known = vectors.nan_to_num().asinh() * length**-0.5
            rows.append(projection(torch.cat([known, vectors.isnan().all(1, keepdim=True)], dim=1)))
        return torch.stack(rows, dim=1)


class ContinuousEmbeddings(nn.Module):
    """Maps PiecewiseLinear's encoding to [rows, features, row length], with a vector for each feature.

    These are the piecewise linear embeddings of Gorishniy et al. (2022). Their weights in the regression are
    0, since the model has a curve for each feature already.
    """

    def __init__(self, features: int, encoded_width: int, width: int, row_length: int) -> None:
        super().__init__()
        self.extra = row_length - width
        self.weight = nn.Parameter(torch.empty(features, encoded_width // features, width))
        nn.init.normal_(self.weight, std=_INITIAL_STD / 2)

    def forward(self, encoded: Tensor) -> Tensor:
        features, pieces, _ = self.weight.shape
        values, missing, ramps = encoded[:, : features * pieces].tensor_split([features, 2 * features], dim=1)
        parts = [values.unsqueeze(2), missing.unsqueeze(2), ramps.unflatten(1, (features, pieces - 2))]
        return pad(torch.einsum("rfp,fpw->rfw", torch.cat(parts, dim=2), self.weight), (0, self.extra))


def _as_matrix(vectors: Tensor | Ragged, name: str, length: int) -> Tensor:
    if isinstance(vectors, Ragged) or vectors.shape[1:] != (length,):
        raise HeadraceError(
            f"Column {name!r} must hold vectors of {length} numbers. Pass it through ops.AsVector({length})."
        )
    return vectors
