"""Two ranks iterate Loaders that differ. Each writes the rows that it got, or its error, for each case."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch.distributed as dist

import headrace as hr
from headrace.compat import merlin
from headrace.distributed import meeting
from headrace.distributed.world import current_world
from headrace.loader import loader as loader_module
from headrace.runtime.memory import Budget

ROWS = 200_000
PATIENT = 200


def main(folder, device):
    def make(batch_size=4096, source=folder / "rows.parquet", **options):
        return hr.Loader(hr.Dataset(source, device=device), batch_size, **{"shuffle": True} | options)

    def rows_of(batches):
        return [row for batch in batches for row in batch["row"].tolist()]

    def case(name, work):
        try:
            outcomes[name] = work()
        except hr.HeadraceError as error:
            outcomes[name] = str(error)

    def resumed(steps):
        loader = make(memory_limit=limit)
        batches = iter(loader)
        seen = rows_of(next(batches) for _ in range(3))
        states = [loader.state_dict()]
        rest = rows_of([next(batches)])
        states.append(loader.state_dict())
        again = make(memory_limit=limit)
        again.load_state_dict(states[steps])
        outcomes["state"] = states[0]
        rest_again = rows_of(again)
        assert steps or rest_again == rest + rows_of(batches)
        return seen + rest_again

    def in_epoch(epoch, **options):
        loader = make(**options)
        loader.set_epoch(epoch)
        return rows_of(loader)

    def with_free_memory(nbytes):
        real, loader_module.budget_for = loader_module.budget_for, lambda *_: Budget(nbytes, nbytes)
        loader = make()
        loader_module.budget_for = real
        return rows_of(loader)

    def one_after_the_other(**options):
        if rank == 1:
            dist.barrier()
        try:
            return rows_of(make(**options))
        finally:
            if rank == 0:
                dist.barrier()

    def overtaken(loader):
        """Rank 1 begins when rank 0 has had its first batch."""
        if rank == 1:
            dist.barrier()
        batches = iter(loader)
        for number in range(len(loader)):
            try:
                yield next(batches)
            finally:
                for _ in range(2 - rank if number == 0 else 0):
                    dist.barrier()

    def from_other_lines(batch_size, **options):
        if rank == 0:
            return one_after_the_other(batch_size=batch_size, **options)
        return one_after_the_other(batch_size=batch_size, **options)

    outcomes, rank = {}, current_world().rank
    limit = ["1GB", "2MB"][rank]
    meeting.MAX_WAIT_SECONDS = PATIENT
    case("limits before a group", lambda: rows_of(make(memory_limit=limit)))
    case("seed before a group", lambda: rows_of(make(seed=rank)))
    hr.init(device=device, backend="gloo")
    outcomes["own window"] = make(memory_limit=limit).shuffle_window
    case("limits", lambda: rows_of(make(memory_limit=limit)))
    case("limits, cached", lambda: rows_of(make(memory_limit=["1GB", "4MB"][rank], cache=True)))
    case("limits, named ranks", lambda: rows_of(make(memory_limit=limit, rank=rank, world_size=2)))
    case("limits, resumed", partial(resumed, 0))
    case("free memory", partial(with_free_memory, [10**10, 2 * 10**7][rank]))
    case("what cannot matter", partial(in_epoch, rank, shuffle=False, seed=rank, shuffle_window=5000 + rank))
    case("seed", lambda: rows_of(make(seed=rank)))
    case("batch_size", lambda: rows_of(make(4096 + rank)))
    case("shuffle", lambda: rows_of(make(shuffle=rank == 0)))
    case("drop_last", lambda: rows_of(make(drop_last=rank == 0)))
    case("cache", lambda: rows_of(make(cache=rank == 0)))
    case("shuffle_window", lambda: rows_of(make(shuffle_window=5000 + rank)))
    case("rows", lambda: rows_of(make(source=pa.table({"row": np.arange(10 + rank)}))))
    case("values", lambda: rows_of(make(source=pa.table({"row": np.arange(10) + rank}))))
    case("epoch", partial(in_epoch, rank))
    case("position", partial(resumed, rank))
    data = hr.Dataset(folder / "rows.parquet", device=device)
    case("merlin", lambda: len(list(merlin.Loader(data, 4096, shuffle=True, seed_fn=lambda: rank))))

    meeting.MAX_WAIT_SECONDS, shared = 0, make(memory_limit=limit)
    if rank == 0:
        case("alone, all rows", lambda: rows_of(make(seed=5, rank=0, world_size=1)))
        case("alone, its share", lambda: rows_of(make(seed=6)))
        next(iter(shared))
    case("limits, one rank late", partial(one_after_the_other, memory_limit=limit, seed=7))
    case("seed, one rank late", partial(one_after_the_other, seed=rank))
    case("seed, the early rank", lambda: rows_of(overtaken(make(4001, seed=rank))))
    case("seed, from other lines", partial(from_other_lines, 4002, seed=rank))
    case("limits, from other lines", partial(from_other_lines, 4003, memory_limit=limit))
    meeting.MAX_WAIT_SECONDS = PATIENT
    shared.set_epoch(3)
    case("limits, after one rank looked alone", lambda: rows_of(shared))
    (folder / f"outcomes-{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
