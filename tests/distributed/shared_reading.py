"""Passes that only look at the rows, which the ranks of a test job divide: surveys, counts and fits."""

import json
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import pyarrow.csv
import pyarrow.parquet as pq

import headrace as hr
from headrace import ops
from headrace.dataset.recounted import ChangedRows
from headrace.execution import rank_aggregation, rank_exchange
from headrace.io.text import json_blocks, json_lines, opening
from headrace.io.text.csv import survey
from headrace.ops.vocabulary import Vocabulary
from headrace.workflow import fitting

# Under the last rank's budget, its own statistics spill; or only those of all ranks together are too large.
FIT_BUDGETS = {"by ranges": None, "spilled": "2MB", "in rounds": "8MB", "by ranges, then in rounds": None}


def fitted_features(folder, **options):
    ids = ["user", "item", ["user", "time"], ["item", "time"]] >> ops.Categorify(encode_type="combo")
    means = ["item", ["user", "item"]] >> ops.TargetEncoding("time", kfold=1)
    medians = ["user"] >> ops.FillMedian() >> ops.Normalize() >> ops.Rename(name="scaled")
    raw = hr.Dataset(folder / "events.parquet", **options)
    return hr.Workflow(ids + means + medians).fit(raw).transform(raw).to_arrow()


def write_text(folder):
    events = pq.read_table(folder / "events.parquet")
    pyarrow.csv.write_csv(events, folder / "events.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
    (folder / "events.json").write_text("".join(json.dumps(row) + "\n" for row in events.to_pylist()))
    lines = (folder / "events.csv").read_text().splitlines()
    lines[20001] = lines[29000] = "1,2,3,4"
    (folder / "malformed.csv").write_text("\n".join(lines))


def read_together(folder, this, failure_of):
    """Report where the blocks begin that this rank surveyed, and how many rows it counted."""
    seen, report = [], {}

    def spy(owner, name, noted):
        original = getattr(owner, name)

        def spied(*arguments, **options):
            seen.append(noted(*arguments))
            return original(*arguments, **options)

        return mock.patch.object(owner, name, spied)

    with ExitStack() as patches:
        for patch in [
            mock.patch.object(opening, "CsvSource", partial(opening.CsvSource, block_bytes=1 << 13)),
            mock.patch.object(json_blocks, "BLOCK_BYTES", 1 << 15),
            mock.patch.object(rank_exchange, "MIN_SHARED_ROWS", 1),
            spy(survey._Scanner, "scan", lambda scanner, stretch: stretch.start),
            spy(json_lines, "survey_block", lambda block: block.start),
            spy(ChangedRows, "_tally", lambda rows, table, first_row: table.num_rows),
        ]:
            patches.enter_context(patch)
        if this.rank == this.world_size - 1:
            report["alone"] = hr.Dataset(folder / "events.csv").num_rows
        report["malformed"] = failure_of(lambda: hr.Dataset(folder / "malformed.csv"))
        for name in ("csv", "json"):
            seen.clear()
            hr.Dataset(folder / f"events.{name}").to_parquet(folder / f"from {name}")
            report[name] = list(seen)
        seen.clear()
        hr.Dataset(folder / "events.parquet", filters=[("time", "<", 1000)]).to_parquet(folder / "filtered")
        report["counted"] = sum(seen)
        use_index = Vocabulary.use_host_index
        for name, limit in FIT_BUDGETS.items():
            seen.clear()
            with (
                mock.patch.object(rank_aggregation, "MIN_DIVIDED_ROWS", 1),
                mock.patch.object(rank_aggregation, "SHARE_FOR_STATES", 0)
                if "then" in name
                else nullcontext(),
                spy(fitting._Fit, "summarise", lambda aggregation, chunk: chunk.num_rows),
                mock.patch.object(
                    rank_aggregation, "range_bounds", wraps=rank_aggregation.range_bounds
                ) as bounds,
                mock.patch.object(
                    Vocabulary, "use_host_index", autospec=True, side_effect=use_index
                ) as shared,
            ):
                features = fitted_features(
                    folder, memory_limit=limit if this.rank == this.world_size - 1 else None
                )
            pq.write_table(features, folder / f"{name}-{this.rank}.parquet")
            report[name] = {
                "summarised": sum(seen),
                "divided": bounds.call_count,
                "shared": shared.call_count,
            }
    return report
