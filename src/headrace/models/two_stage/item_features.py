"""The item table of a two-stage model, and how well each candidate's features suit a user's history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from headrace.models.next_item.columns import first_item
from headrace.models.next_item.items import ItemTable, blank_rows
from headrace.models.two_stage.pairs import LASTING, PairCounts
from headrace.schema import ColumnSchema, Schema, Tags

# The columns of a pair's counts that weigh a history: all of it, its recent part, and its latest days.
_WEIGHTS = [0, LASTING, 1]
_MIN_SHARE = 0.003


class ItemFeatures(nn.Module):
    """Encoded features with a row for each item id. It has no weights, so a new item needs no training.

    For a column of ids, a candidate gets the shares that its values have of the user's events and of all
    events. For a number, it gets that and its distance from the user's mean. For a vector, it gets the
    cosine with the user's mean.
    """

    def __init__(self, table: ItemTable) -> None:
        super().__init__()
        self.table_schema = Schema()
        self._hold(table, None)

    def columns(self) -> dict[str, Tensor]:
        return {name: getattr(self, f"column_{at}") for at, name in enumerate(self.table_schema.names)}

    def grow(self, cardinality: int, table: ItemTable | None) -> None:
        """Without a new table, the new items have no features."""
        held = list(self.columns().values())
        if table is None:
            columns = [
                torch.cat([old, blank_rows(column, cardinality - len(old)).to(old.device)])
                for column, old in zip(self.table_schema, held, strict=True)
            ]
            table = ItemTable(self.table_schema, columns)
        self._hold(table, held[0].device if held else None)

    def names(self) -> list[str]:
        """Those of the columns of `features`."""
        names = []
        for column in self.table_schema:
            if _has_ids(column):
                kinds = [*(f"affinity_{at}" for at in _WEIGHTS), "share"]
            else:
                kinds = ["cosine"] if column.is_list else ["value", "distance", "missing"]
            names += [f"table_{column.name}_{kind}" for kind in kinds]
        return names

    def numbers_per_user(self, candidates: int) -> int:
        """A bound on the memory that `features` takes for one column."""
        sizes = [
            2 * len(_WEIGHTS) * (column.cardinality or 0) + candidates * values[0].numel() * len(_WEIGHTS)
            for column, values in zip(self.table_schema, self.columns().values(), strict=True)
        ]
        return max(sizes, default=0)

    def prepared(self, popularity: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each column, the part of `features` that depends on no user."""
        found = []
        for column, values in zip(self.table_schema, self.columns().values(), strict=True):
            if _has_ids(column):
                ids = values.view(len(values), -1).long()
                parts = ids >= first_item(column)
                parts = parts / parts.sum(1, keepdim=True).clamp(min=1)
                shares = (parts * (popularity / popularity.sum()).unsqueeze(1)).double()
                totals = shares.new_zeros(column.cardinality or 0).index_add_(
                    0, ids.view(-1), shares.view(-1)
                )
                found.append((parts, totals.float()))
            elif column.is_list:
                known = ~values.isnan().any(1, keepdim=True)
                mean = values.nan_to_num().sum(0) / known.sum().clamp(min=1)
                found.append((normalize(torch.where(known, values - mean, 0.0)), known))
            else:
                found.append((values.nan_to_num().unsqueeze(1), values.isnan().unsqueeze(1)))
        return found

    def features(self, prepared: list[tuple[Tensor, Tensor]], past: PairCounts, ids: Tensor) -> list[Tensor]:
        """For some items of each user, as [users, any], tensors of [users, any, features]."""
        items, rows, offsets = past.pairs.items, past.pairs.rows, past.pairs.offsets
        weights = past.counts[:, _WEIGHTS] * (past.strengths / past.counts[:, 0]).unsqueeze(1)
        weights = weights / (past.totals[rows][:, _WEIGHTS] + 1)

        def summed(values: Tensor) -> Tensor:
            own = weights[:, 1].contiguous()
            return embedding_bag(
                items, values, offsets, mode="sum", per_sample_weights=own, include_last_offset=True
            )

        found, users = [], torch.arange(len(ids), device=ids.device).view(-1, 1, 1)
        for column, values, (own, other) in zip(
            self.table_schema, self.columns().values(), prepared, strict=True
        ):
            if _has_ids(column):
                values, size = values.view(len(values), -1), len(other)
                terms = (own[items].unsqueeze(2) * weights.unsqueeze(1)).flatten(0, 1).double()
                places = (rows.unsqueeze(1) * size + values[items]).view(-1)
                shares = terms.new_zeros(len(ids) * size, len(_WEIGHTS)).index_add_(0, places, terms)
                wanted = values[ids]
                both = torch.cat([shares[users * size + wanted].float(), other[wanted].unsqueeze(3)], 3)
                found.append(((both / _MIN_SHARE).log1p_() * own[ids].unsqueeze(3)).sum(2))
            elif column.is_list:
                found.append(own[ids] @ normalize(summed(own)).unsqueeze(2))
            else:
                mean = (summed(own) / summed((~other).float()).clamp(min=1e-30)).unsqueeze(1)
                found.append(torch.cat([own[ids], (own[ids] - mean).abs(), other[ids]], 2))
        return found

    def similarities(self, prepared: list[tuple[Tensor, Tensor]], ids: Tensor) -> Tensor:
        """How alike the features of some items are to those of every item, at most 1, as [ids, all]."""
        total = torch.zeros((), device=ids.device)
        for column, values, (own, other) in zip(
            self.table_schema, self.columns().values(), prepared, strict=True
        ):
            if _has_ids(column):
                values = values.view(len(values), -1).long()
                held = own.new_zeros(len(ids), len(other)).scatter_add_(1, values[ids], own[ids].sqrt())
                total = total + (held[:, values] * own.sqrt()).sum(2)
            elif column.is_list:
                total = total + own[ids] @ own.T
            else:
                total = total + (-(own[ids] - own.T).abs()).exp() * ~(other[ids] | other.T)
        return total / len(prepared)

    def _hold(self, table: ItemTable, device: torch.device | None) -> None:
        self.table_schema = table.schema
        for index, column in enumerate(table.columns):
            self.register_buffer(f"column_{index}", column.to(device))


def _has_ids(column: ColumnSchema) -> bool:
    return Tags.CATEGORICAL in column.tags
