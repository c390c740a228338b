"""Generate the input, run the job, check every row that it wrote, and judge its memory."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import headrace as hr
from benchmarks import soak
from benchmarks.arguments import data_parser, positive
from benchmarks.machine import CORES
from benchmarks.measure import in_fresh_process
from benchmarks.results import add_json_flag, write_result
from benchmarks.soak.logs import COUNTS, HISTORY, ID_SPACES, Logs
from benchmarks.soak.watching import MAX_GROWTH, by_tenth, growth, watching
from headrace import ops
from headrace.runtime.device import resolve_device


def new_recommender(logs: Logs, device: torch.device) -> hr.Recommender:
    """Its weights are random, and large enough to give every row a score of its own."""
    ids = [*ID_SPACES, HISTORY] >> ops.Categorify()
    counts = COUNTS >> ops.FillMissing() >> ops.LogOp() >> ops.Normalize()
    workflow = hr.Workflow(ids + counts).fit(hr.Dataset(logs.blocks[0], device=device))
    torch.manual_seed(0)
    model = hr.models.DLRM(workflow.output_schema)
    torch.nn.init.normal_(model.embedding.table.weight, std=0.2)
    return hr.Recommender(workflow, model.to(device).eval())


@torch.no_grad()
def scores_by_loader(recommender: hr.Recommender, logs: Logs, device: torch.device) -> np.ndarray:
    """For each `request`."""
    with hr.Loader(recommender.workflow.transform(hr.Dataset(logs.blocks, device=device)), 16_384) as loader:
        return torch.cat([recommender.model(batch) for batch in loader]).sigmoid().cpu().numpy()


def wrong_rows(out: Path, logs: Logs, expected: np.ndarray) -> int:
    """How many rows, as pyarrow reads them, are missing, extra, out of place or wrongly scored."""
    files, order = sorted(out.glob("*.parquet")), logs.order
    *firsts, written = accumulate((pq.read_metadata(file).num_rows for file in files), initial=0)

    def wrong_in(file: Path, first: int) -> int:
        wrong = 0
        for batch in pq.ParquetFile(file).iter_batches(1 << 18, use_threads=False):
            places, within = np.divmod(np.arange(first, first + len(batch)), logs.block_rows)
            requests = order.take(places, mode="clip") * logs.block_rows + within
            is_close = np.isclose(batch["score"].to_numpy(), expected[requests], rtol=1e-5, atol=1e-6)
            wrong += np.count_nonzero(~is_close | (batch["request"].to_numpy() != requests))
            first += len(batch)
        return int(wrong)

    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(wrong_in, files, firsts)) + abs(written - len(order) * logs.block_rows)


def run(logs: Logs, device: torch.device, memory_limit: str | None) -> dict:
    # In another process, so that the job cannot grow unseen into memory that the generator has freed.
    in_fresh_process(logs.generate)
    recommender, out = new_recommender(logs, device), logs.folder / "scores"
    torch.cuda.empty_cache()
    start = time.perf_counter()
    with watching(device) as samples:
        raw = hr.Dataset(logs.files, device=device, memory_limit=memory_limit)
        rows = recommender.predict_to_parquet(raw, out, keep=["request"]).num_rows
    seconds, tenths = time.perf_counter() - start, by_tenth(samples)
    return {
        "rows": rows,
        "seconds": seconds,
        "files_written": len(list(out.iterdir())),
        "wrong_rows": wrong_rows(out, logs, scores_by_loader(recommender, logs, device)),
        "tenths": [tenth._asdict() for tenth in tenths],
        "growth": growth(tenths),
    }


def misses(result: dict) -> list[str]:
    grown = [f"MISSED {name} memory" for name, share in result["growth"].items() if share >= MAX_GROWTH]
    return grown + ([f"WRONG in {result['wrong_rows']:,} rows"] if result["wrong_rows"] else [])


def main() -> int:
    parser = data_parser(soak.__doc__)
    parser.set_defaults(rows=10**9)
    parser.add_argument("--block-rows", type=positive, default=500_000, help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or cpu")
    parser.add_argument("--memory-limit", help="default: a share of what is free")
    add_json_flag(parser)
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    arguments.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        result = run(Logs(Path(folder), arguments.rows, arguments.block_rows), device, arguments.memory_limit)

    rows, seconds = result["rows"], result["seconds"]
    print(
        f"{rows:,} rows to {result['files_written']} files in {seconds:.1f} s: {rows / seconds:,.0f} rows/s"
    )
    print("Rows  Host, peak MB  GPU, peak MB  GPU tensors, median MB")
    for share_done, host, reserved, used in map(dict.values, result["tenths"]):
        print(f"{share_done:4.0%}  {host / 1e6:13,.0f}  {reserved / 1e6:12,.0f}  {used / 1e6:22,.0f}")
    print("Growth:", ", ".join(f"{name} {share:+.2%}" for name, share in result["growth"].items()))
    print("\n".join(misses(result)) or "Every row is right, and memory is flat.")
    write_result(arguments, [result | {"failed": result["wrong_rows"] > 0}])
    return 1 if misses(result) else 0
