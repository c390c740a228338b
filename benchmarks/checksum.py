"""Show that an epoch delivered every row once and whole, and not in the files' order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL

# The counts, the ids and the label of some rows.
Stacked = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Checksum:
    rows: int
    sum_of_row_hashes: int
    first_row_hashes: list[int]

    def fault(self, stored: "Checksum") -> str | None:
        if self.rows != stored.rows:
            return f"{self.rows:,} rows of {stored.rows:,}"
        if self.sum_of_row_hashes != stored.sum_of_row_hashes:
            return "the rows differ from the files'"
        return "not shuffled" if self.first_row_hashes == stored.first_row_hashes else None


def checksum(batches: Iterable[Stacked], device: str) -> Checksum:
    weights = torch.from_numpy(np.random.default_rng(0).integers(2**63, size=len(COLUMNS)) | 1).to(device)
    hashes = []
    for counts, ids, label in batches:
        # A batch on any other device than the weights' is an error here, as it should be.
        mixed = (torch.cat([counts.view(torch.int32), ids, label[:, None].long()], 1) * weights).sum(1)
        # Without a nonlinear step, values could move between rows unnoticed.
        hashes.append((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D)
    rows = torch.cat(hashes)
    return Checksum(len(rows), int(rows.sum()), rows[:100].tolist())


def stored_rows(files: Sequence[str], device: str) -> Iterator[Stacked]:
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(250_000):
            columns = {name: torch.tensor(batch[name].to_numpy(), device=device) for name in COLUMNS}
            counts, ids = ([columns[name] for name in names] for names in (CONTINUOUS, CATEGORICAL))
            yield torch.stack(counts, 1), torch.stack(ids, 1), columns[LABEL]
