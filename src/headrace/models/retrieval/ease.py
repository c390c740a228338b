"""EASE: the baseline that predicts each item from a history's other items, by ridge regression.

It is Harald Steck's "Embarrassingly Shallow Autoencoder" (2019). With X the matrix of users by items and P
the inverse of X'X + penalty * I, the weight from item i to another item j is -P[i, j] / P[j, j].
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from headrace.errors import HeadraceError
from headrace.kernels.cooccurrence import SparseRows, add_products
from headrace.models.retrieval.baseline import Baseline, Interactions, positive_or_none
from headrace.schema import Schema

# The inverse in float64, the weights in float32, and those of the best fit so far.
_BYTES_PER_WEIGHT = 16
_PENALTY_PER_ENTRY = 4
_MIN_BLOCK, _MAX_BLOCK, _BLOCKS = 8, 1024, 32


class EASE(Baseline):
    """Scores an item by summing its weights from the items of the history. Every pair of items has one.

    Args:
        schema, item, weight, exclude_seen: As for Popularity.
        penalty: The L2 penalty on the weights.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> workflow = hr.Workflow(["item"] >> hr.ops.Categorify())
    >>> rows = workflow.fit_transform(hr.Dataset(pa.table({"item": [["tent", "gas"], ["pen", "ink"]]})))
    >>> model = EASE(rows.schema, penalty=3)
    >>> _ = hr.Trainer(model).fit(rows)
    >>> hr.Recommender(workflow, model).predict(pa.table({"item": [["pen"]]}), top_k=1).to_pylist()
    [{'items': ['ink'], 'scores': [0.25]}]
    """

    fitted_ids: Tensor
    """The ascending ids of the items that had an event. Only they have a row and a column of `weights`."""
    weights: Tensor
    title = "EASE"
    limit = (
        f"It takes {_BYTES_PER_WEIGHT} bytes times the square of the number of items that have an event. "
        "Use item-kNN (--model item-knn) or the two-tower model, or leave out the events of rare items"
    )

    def __init__(
        self,
        schema: Schema,
        *,
        item: str | None = None,
        weight: str | None = None,
        penalty: float | None = None,
        exclude_seen: bool = False,
    ) -> None:
        super().__init__(schema, item=item, weight=weight, exclude_seen=exclude_seen)
        self.settings = {"penalty": positive_or_none("penalty", penalty)}
        self.register_buffer("fitted_ids", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("weights", torch.zeros(0, 0))

    def default_settings(self, data: Interactions) -> dict[str, Any]:
        """The longer the histories, the more weights add their noise to a score."""
        return {"penalty": _PENALTY_PER_ENTRY * float(data.squares.sum()) / data.users}

    def needed_bytes(self, entries: int, items: int, settings: Mapping[str, Any]) -> int:
        return self.bytes_for(items)

    @staticmethod
    def bytes_for(items: int) -> int:
        return _BYTES_PER_WEIGHT * items**2

    def solve(self, data: Interactions, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        ids, places = data.sums.nonzero().view(-1), ((data.sums > 0).cumsum(0) - 1).int()
        matrix, max_pairs = data.sums.new_zeros(len(ids), len(ids)), data.max_pairs(12 * len(ids) ** 2)
        for rows in data.read():
            add_products(matrix, rows._replace(ids=places[rows.ids]), max_pairs=max_pairs)
        matrix.diagonal().add_(settings["penalty"])
        try:
            _negative_inverse_in_place(matrix)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            raise HeadraceError(
                f"penalty={settings['penalty']!r} is too small for these events: the weights are not "
                "determined. Raise it, or leave it out to have it chosen."
            ) from None
        weights = matrix.div_(-matrix.diagonal()).float().fill_diagonal_(0)
        return super().solve(data, settings) | {"fitted_ids": ids, "weights": weights}

    def _scores_per_row(self, longest: int) -> int:
        return len(self.popularity)

    def _candidates(self, rows: SparseRows, popular: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.searchsorted(self.fitted_ids, rows.ids.long()).clamp_(max=len(self.weights) - 1)
        sums = embedding_bag(
            places,
            self.weights,
            rows.offsets,
            mode="sum",
            per_sample_weights=rows.values * (self.fitted_ids[places] == rows.ids),
            include_last_offset=True,
        )
        scores = prior.repeat(rows.num_rows, 1).scatter_add_(1, self.fitted_ids.expand_as(sums), sums)
        return torch.arange(len(prior), device=prior.device)[None], scores


def _negative_inverse_in_place(matrix: Tensor) -> None:
    """Sweep each diagonal block of a positive definite matrix in turn, by its Cholesky factor.

    It takes as many operations as `cholesky` and `cholesky_inverse`, but those hold two more such matrices.
    Only the blocks on and below the diagonal are kept up to date, and they are mirrored at the end.
    """
    size = min(_MAX_BLOCK, max(_MIN_BLOCK, len(matrix) // (_BLOCKS * _MIN_BLOCK) * _MIN_BLOCK))
    blocks = [slice(start, start + size) for start in range(0, len(matrix), size)]
    for pivot in blocks:
        factor = torch.linalg.cholesky(matrix[pivot, pivot])
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
        panel = torch.cat([matrix[pivot, : pivot.start].T, matrix[pivot.start :, pivot]]) @ whitening.T
        for block in blocks:
            matrix[block, : block.stop].addmm_(panel[block], panel[: block.stop].T, alpha=-1)
        panel = panel @ whitening
        matrix[pivot, : pivot.start] = panel[: pivot.start].T
        matrix[pivot.stop :, pivot] = panel[pivot.stop :]
        matrix[pivot, pivot] = -whitening.T @ whitening
    for block in blocks:
        matrix[: block.start, block] = matrix[block, : block.start].T.clone()
