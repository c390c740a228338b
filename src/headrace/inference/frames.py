"""Predictions for a frame in memory."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext

import pyarrow as pa

from headrace.dataset import Dataset, lazy_table_of
from headrace.dataset.incremental_writer import OutputChunk
from headrace.inference.lockstep import Alone
from headrace.inference.predictor import CHUNK_ROWS, Predictor

# Up to this many rows, starting threads would cost more than they save.
_SMALL_FRAME_ROWS = 1 << 15


def predict_arrays(predictor: Predictor, arrays: Mapping[str, pa.Array], rows: int) -> pa.Table:
    """Only a sharded model involves the other ranks, each of which brings a frame of its own."""
    inputs, schema = predictor.inputs, predictor.schema

    def as_arrow(slabs: Iterable[OutputChunk]) -> pa.Table:
        tables = [table.to_arrow(schema) for table, _ in slabs if table.num_rows]
        return pa.concat_tables(tables) if tables else schema.to_arrow().empty_table()

    with predictor.lockstep() if predictor.is_collective else nullcontext(Alone()) as ranks:
        if rows <= _SMALL_FRAME_ROWS:
            return as_arrow(predictor.slabs([inputs.of_arrays(arrays, rows, predictor.device)], ranks))
        dataset = inputs.rows(lazy_table_of(Dataset(pa.table(arrays), device=predictor.device)))
        with dataset.start_pass(range(dataset.num_rows), max_rows=CHUNK_ROWS) as scan:
            return as_arrow(predictor.slabs(scan.map("Scoring", inputs.of_chunk), ranks, scan.pool))
