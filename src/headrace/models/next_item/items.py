"""One vector for each item, which serves both as input and as output."""

import torch
from torch import Tensor, nn

from headrace.models.next_item.features import FeatureEncoder, IdVectors
from headrace.models.next_item.item_table import ItemTable, blank_rows
from headrace.schema import Schema

# Lists of ids take a vector for each element, so a large catalogue is encoded a part at a time.
_ITEMS_AT_ONCE = 65536


class ItemVectors(nn.Module):
    """The vector of an item's id, plus that of its features in the item table."""

    def __init__(self, cardinality: int, width: int, merge: str, table: ItemTable | None) -> None:
        super().__init__()
        self.ids = IdVectors(cardinality, width)
        self.table_schema = Schema()
        self.features: FeatureEncoder | None = None
        if table is not None:
            self.features = FeatureEncoder(table.schema, width, merge, per_event=False)
            self._hold(table)

    def forward(self, ids: Tensor) -> Tensor:
        vectors: Tensor = self.ids(ids)
        if self.features is not None:
            columns = self._columns()
            vectors = vectors + self.features(lambda name: columns[name].index_select(0, ids))
        return vectors

    def all(self) -> Tensor:
        weight = self.ids.weight
        if self.features is None:
            return weight
        ids = torch.arange(len(weight), device=weight.device)
        return torch.cat([self(part) for part in ids.split(_ITEMS_AT_ONCE)])

    def grow(self, cardinality: int, table: ItemTable | None) -> None:
        """Without a new table, the new items have no features."""
        self.ids.grow(cardinality)
        if self.features is None:
            return
        if table is None:
            columns = [
                torch.cat([old, blank_rows(column, cardinality - len(old)).to(old.device)])
                for column, old in zip(self.table_schema, self._columns().values(), strict=True)
            ]
            table = ItemTable(self.table_schema, columns)
        self.features.grow(table.schema)
        self._hold(table)

    def _hold(self, table: ItemTable) -> None:
        self.table_schema = table.schema
        for index, column in enumerate(table.columns):
            self.register_buffer(f"column_{index}", column.to(self.ids.weight.device))

    def _columns(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(f"column_{at}") for at, name in enumerate(self.table_schema.names)}
