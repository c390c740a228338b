"""Time the exact top-k of random vectors in Headrace, plain PyTorch and, on the CPU, FAISS's flat index.

Each engine's ids are compared with a float64 search for some of the queries. The status is 1 if Headrace's
differ by more than float32's rounding explains.
"""

import argparse
import sys
from functools import partial

import torch

from benchmarks.arguments import add_names, positive
from benchmarks.measure import Runs, measure
from benchmarks.results import add_json_flag, write_result
from headrace.models.top_k import ItemIndex

CHECKED_QUERIES = 256
TORCH_TILES = {"cpu": (1024, 16_384), "cuda": (4096, 262_144)}


def with_headrace(vectors, k):
    index = ItemIndex(vectors)
    return lambda queries: index.top_k(queries, k)[0]


def with_torch(vectors, k):
    rows, items = TORCH_TILES[vectors.device.type]

    def search(queries):
        firsts = range(0, len(vectors), items)
        found = [(queries @ vectors[first : first + items].T).topk(k) for first in firsts]
        ids = torch.cat([each.indices + first for each, first in zip(found, firsts, strict=True)], 1)
        return ids.gather(1, torch.cat([each.values for each in found], 1).topk(k).indices)

    return lambda queries: torch.cat([search(some) for some in queries.split(rows)])


def with_faiss(vectors, k):
    import faiss

    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors.numpy())
    return lambda queries: torch.from_numpy(index.search(queries.numpy(), k)[1])


ENGINES = {"headrace": with_headrace, "torch": with_torch, "faiss": with_faiss}


def wrong_queries(ids, queries, vectors):
    """How many queries got an item that scores clearly less than the one that belongs in its place."""
    wrong = 0
    for some_ids, some in zip(ids.split(32), queries.double().split(32), strict=True):
        scores = torch.cat([some @ part.double().T for part in vectors.split(1 << 16)], 1)
        wrong += int((scores.topk(ids.shape[1]).values - scores.gather(1, some_ids) > 1e-4).any(1).sum())
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--items": 1_000_000, "--width": 256, "--k": 10, "--runs": 3}.items():
        parser.add_argument(flag, type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--queries", type=positive, help="default: 32,768 on a GPU and 1,024 on the CPU")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_json_flag(parser)
    add_names(parser, "--engines", ENGINES)
    arguments = parser.parse_args()
    device, count = arguments.device, arguments.queries or (1024 if arguments.device == "cpu" else 32_768)
    torch.manual_seed(0)
    vectors, queries = (
        torch.randn(rows, arguments.width, device=device) for rows in (arguments.items, count)
    )
    arguments.queries, results = count, []
    for name in (name for name in arguments.engines if device == "cpu" or name != "faiss"):
        search = ENGINES[name](vectors, arguments.k)
        timed = measure(partial(search, queries), Runs(arguments.runs), device=device)
        one = measure(partial(search, queries[:1]), Runs(9), device=device)
        wrong = wrong_queries(search(queries)[:CHECKED_QUERIES], queries[:CHECKED_QUERIES], vectors)
        failed = name == "headrace" and wrong > 0
        results.append({"engine": name, "all": timed, "one": one, "wrong": wrong, "failed": failed})
        write_result(arguments, results)
        print(
            f"{name}: {count / timed.seconds:,.0f} queries/s; "
            f"one query {1000 * one.seconds:.2f} ms; {wrong} wrong",
            flush=True,
        )
        del search
    return int(any(each["failed"] for each in results))


if __name__ == "__main__":
    sys.exit(main())
