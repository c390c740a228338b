"""The module that takes a FusedEmbedding's place in a sharded model."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.loader import Batch
from headrace.models.embeddings import PADDING_ID, Pooling, TableShape, as_ragged
from headrace.training.parallel.sharding.tables import ShardedTables, place_columns


def run_name(table: str, column: str) -> str:
    """The name of a column's rows of the tensor `table`."""
    return f"{table}/{column}"


class ShardedEmbedding(nn.Module):
    """It has no parameters, and its `state_dict` holds this rank's columns as `table.weight/<column>`.

    TorchRec's module is not a child. It stays on its device, and its state is not made of plain tensors.
    """

    is_collective = True

    def __init__(self, shape: TableShape, pooling: Pooling, device: torch.device, *, learns: bool) -> None:
        super().__init__()
        self._learns = learns
        self.shape, self.pooling, self.device = shape, pooling, device
        self.owners = place_columns(shape, dist.get_world_size())
        self.tables = ShardedTables(shape, self.owners, device)

    def forward(self, batch: Batch) -> Tensor:
        rows, flat_count = batch.num_rows, len(self.shape.flat)
        ids = [batch.stack(self.shape.flat).T.flatten().long()]
        lengths = [torch.ones(flat_count, rows, dtype=torch.int32, device=self.device)]
        for name in self.shape.lists:
            lists = as_ragged(batch[name])
            counted = lists.values != PADDING_ID
            ids.append(lists.values[counted].long())
            lengths.append(pad(counted.cumsum(0), (1, 0))[lists.offsets].diff().int().unsqueeze(0))
        counts, all_lengths = [rows] * flat_count + [len(part) for part in ids[1:]], torch.cat(lengths)
        learns = self._learns and torch.is_grad_enabled()
        with torch.autocast(self.device.type, enabled=False), torch.set_grad_enabled(learns):
            sums = self.tables.sums(torch.cat(ids), all_lengths.flatten(), counts, rows)
        if self.shape.lists and self.pooling == "mean":
            return sums / all_lengths.T.clamp(min=1).unsqueeze(2)
        return sums

    @torch.no_grad()
    def grow(self, shape: TableShape) -> None:
        """A collective. Columns stay on their ranks."""
        self.shape.check_grows_to(shape)
        if shape == self.shape:
            return
        grown = ShardedTables(shape, self.owners, self.device)
        for name, old in self.tables.rows.items():
            shape.initialise(grown.rows[name])[: len(old)] = old
        self.shape, self.tables = shape, grown

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, rows in self.tables.rows.items():
            destination[run_name(f"{prefix}table.weight", name)] = rows

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes this rank's columns from its own state, or from that of a model that is not sharded."""
        table = f"{prefix}table.weight"
        whole, shape = state_dict.get(table), (sum(self.shape.sizes), self.shape.row_length)
        if whole is not None and whole.shape != shape:
            error_msgs.append(f"size mismatch for {table}: {list(whole.shape)} and not {list(shape)}.")
            return
        for name, rows in self.tables.rows.items():
            run = self.shape.runs[name]
            saved = state_dict.get(run_name(table, name)) if whole is None else whole[run.start : run.stop]
            if saved is None:
                missing_keys.append(run_name(table, name))
            else:
                rows.copy_(saved)
