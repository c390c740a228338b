"""The bytes that a rank sends and receives in a training step, on 2 and on 4 ranks with the same batch each.

The kernel counts them, on each rank's TCP connections, so this runs on Linux and over Gloo. Each model is
fitted for one step and for more, and the difference leaves out what a fit sends only once. Ids follow a Zipf
law. It fails if a sharded model's ratio is over the limit.
"""

import argparse
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch

import headrace as hr
from benchmarks.arguments import add_names, positive
from benchmarks.results import add_json_flag, write_result
from headrace import ops
from headrace.distributed.ranks import on_every_rank

MAX_RATIO = 1.6
COLUMNS, SESSION_EVENTS, SAMPLES = 26, 16, 2048
CASES = ("ranking", "next-item", "two-tower", "replicated-ranking")
# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_BYTES = struct.Struct("120xQQ")


def bytes_so_far() -> int:
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as own:
            total += sum(
                _TCP_BYTES.unpack(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size))
            )
    return total


def encoded_rows(case: str, rows: int, ids: int) -> hr.Dataset:
    random = np.random.default_rng(0)

    def zipf(count: int) -> pa.Array:
        return pa.array((ids ** random.random(count)).astype(np.int64))

    if case.endswith("ranking"):
        columns = {f"id_{number}": zipf(rows) for number in range(COLUMNS)}
    else:
        columns = {
            "item": pa.ListArray.from_arrays(
                np.arange(rows + 1) * SESSION_EVENTS, zipf(rows * SESSION_EVENTS)
            )
        }
    graph = list(columns) >> ops.Categorify(vocabs=dict.fromkeys(columns, pa.array(np.arange(ids))))
    if case.endswith("ranking"):
        columns["click"] = random.integers(2, size=rows)
        graph += ["click"] >> ops.AddTags(["target"])
    return hr.Workflow(graph).fit_transform(hr.Dataset(pa.table(columns), device="cpu"))


def model_for(case: str, schema: hr.Schema) -> torch.nn.Module:
    torch.manual_seed(0)
    if case == "next-item":
        head = hr.models.NextItemHead(softmax="sampled", samples=SAMPLES, sparse=True, popularity_prior=1.0)
        return hr.models.NextItem(schema, width=64, heads=[head], table_device="meta")
    if case == "two-tower":
        return hr.models.TwoTower(schema, width=64, softmax="sampled", samples=SAMPLES, table_device="meta")
    return hr.models.DLRM(schema, table_device="meta" if case == "ranking" else None)


def bytes_in_a_step(case: str, ranks: int, arguments: argparse.Namespace) -> list[float]:
    """Those of each rank."""
    batch_size = ranks * (
        arguments.batch_size if case.endswith("ranking") else arguments.batch_size // SESSION_EVENTS
    )
    rows, totals = encoded_rows(case, batch_size * (1 + arguments.steps), arguments.ids), []
    model, is_sharded = model_for(case, rows.schema), not case.startswith("replicated")
    trainer = hr.Trainer(model, epochs=1, batch_size=batch_size, device="cpu", shard_tables=is_sharded)
    for part in (rows.slice(0, batch_size), rows):
        before = on_every_rank(bytes_so_far)
        trainer.fit(part)
        totals.append(np.subtract(on_every_rank(bytes_so_far), before))
    return ((totals[1] - totals[0]) / arguments.steps).tolist()


def run_job(ranks: int) -> dict[str, list[float]]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "bytes.json")
        job = [f"--nproc-per-node={ranks}", "-m", "benchmarks.sharding", *sys.argv[1:], f"--rank-out={out}"]
        subprocess.run(
            [sys.executable, *launcher, *job], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        return json.loads(out.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_names(parser, "--cases", CASES)
    parser.add_argument("--ids", type=positive, default=100_000, help="of each column (default: %(default)s)")
    parser.add_argument(
        "--batch-size", type=positive, default=4096, help="a rank's rows or events (default: 4096)"
    )
    parser.add_argument("--steps", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--rank-out", type=Path, help="given to the ranks by the benchmark itself")
    add_json_flag(parser)
    arguments = parser.parse_args()
    if arguments.rank_out:
        this = hr.init(device="cpu")
        found = {case: bytes_in_a_step(case, this.world_size, arguments) for case in arguments.cases}
        if this.rank == 0:
            arguments.rank_out.write_text(json.dumps(found))
        return 0
    two, four, results = run_job(2), run_job(4), []
    for case in arguments.cases:
        ratio = max(four[case]) / max(two[case])
        missed = ratio > MAX_RATIO and not case.startswith("replicated")
        results.append(
            {"case": case, "2 ranks": two[case], "4 ranks": four[case], "ratio": ratio, "missed": missed}
        )
        print(
            f"{case}: the busiest rank moves {max(two[case]) / 1e6:.2f} MB of 2 ranks and "
            f"{max(four[case]) / 1e6:.2f} MB of 4, which is {ratio:.2f} times as much."
        )
    write_result(arguments, results)
    return int(any(each["missed"] for each in results))


if __name__ == "__main__":
    sys.exit(main())
