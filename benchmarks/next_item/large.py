"""Train NextItem for an epoch on made-up sessions over a large catalogue: its speed, and its NDCG.

Items are Zipf-distributed, and half of the events are one of three successors of the item before.
The exit status is 1 if the model does not beat popularity, or on a GPU trains on under 4M events a second.
"""

import argparse
import sys

import numpy as np
import pyarrow as pa
import torch

import headrace as hr
from benchmarks.arguments import positive
from benchmarks.results import add_json_flag, write_result
from benchmarks.steps import WARM_UP_STEPS, rows_per_second
from headrace.runtime.memory import budget_for
from headrace.tasks.next_item import Amount, default_arguments

TARGET_ON_GPU = 4e6
LENGTH, SUCCESSORS, HELD_OUT = 20, 3, 8192


def sessions_of(count: int, items: int, device: str, *, following: float = 0.5) -> hr.Dataset:
    """Encoded sessions. `following` is the share of events that follow from the one before."""
    random = np.random.default_rng(0)

    def popular(*shape: int) -> np.ndarray:
        return ((items + 1) ** random.random(shape)).astype(np.int32) - 1

    successors, walks = popular(items, SUCCESSORS), popular(LENGTH, count)
    for at in range(1, LENGTH):
        followed = successors[walks[at - 1], random.integers(SUCCESSORS, size=count)]
        walks[at] = np.where(random.random(count) < following, followed, walks[at])
    lists = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * LENGTH, walks.T.flatten())
    encode = hr.ops.Categorify(vocabs={"item": pa.array(np.arange(items, dtype=np.int32))})
    return hr.Workflow(["item"] >> encode).fit_transform(hr.Dataset(pa.table({"item": lists}), device=device))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=positive, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--sessions", type=positive, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--batch-size", type=positive, default=1024, help="default: %(default)s")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_json_flag(parser)
    arguments = parser.parse_args()
    if arguments.sessions <= 2 * WARM_UP_STEPS * arguments.batch_size:
        parser.error(f"--sessions must fill more than {2 * WARM_UP_STEPS} batches.")

    count, device = arguments.sessions, torch.device(arguments.device)
    sessions = sessions_of(count + HELD_OUT, arguments.items, arguments.device)
    train, test = sessions.slice(0, count), sessions.slice(count, count + HELD_OUT)
    amount = Amount(count, count * LENGTH, arguments.items)
    torch.manual_seed(0)
    model = hr.models.NextItem(
        sessions.schema, **default_arguments(amount, device, budget_for(device, None).device)
    )
    print(model.config, flush=True)
    trainer = hr.Trainer(model, epochs=1, batch_size=arguments.batch_size, device=device)
    speed = rows_per_second(trainer, train) * LENGTH
    print(f"{speed / 1e6:.2f}M events/s", flush=True)
    ours = trainer.evaluate(test)["ndcg@10"]
    popularity = trainer.evaluate(test, evaluation=hr.Evaluation(by_popularity=True))["ndcg@10"]
    print(f"NDCG@10 {ours:.4f}, and by popularity {popularity:.4f}")
    write_result(arguments, [{"events_per_second": speed, "ndcg": ours, "ndcg_of_popularity": popularity}])
    return int(ours <= popularity or (device.type == "cuda" and speed < TARGET_ON_GPU))


if __name__ == "__main__":
    sys.exit(main())
