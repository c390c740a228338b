"""The Loader, which streams a Dataset as batches of tensors.

A schedule says which positions of an epoch a rank takes, an order says which rows stand there, and a
prefetcher reads them, one shuffle window at a time.
"""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset, get_worker_info

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.meeting import agree_on_smallest, calling_package, can_meet, compare_at_end
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, whole_number
from headrace.io.source import Span, sampling_every_file
from headrace.kernels.gather import shuffled_positions
from headrace.loader.batch import Batch
from headrace.loader.batching import Batcher
from headrace.loader.cache import WindowCache
from headrace.loader.order import EpochOrder, WindowSlice
from headrace.loader.prefetch import Prefetcher
from headrace.loader.schedule import Phase, Schedule, schedule_of
from headrace.loader.state import OrderSettings, Position, loaded_state, saved_state
from headrace.loader.stats import LoaderStats
from headrace.loader.window_reader import read_window
from headrace.loader.window_size import PrefetchPlan, WindowSize, default_window, measure_window
from headrace.runtime.device import DeviceLike, ForkGuard, device_scope, resolve_device
from headrace.runtime.memory import budget_for, parse_size
from headrace.runtime.threads import ThreadPool, core_count
from headrace.table import Table

# On the CPU the cores share each window's columns, so one window keeps a few busy and two keep many. A GPU
# makes a window faster than Python can issue the calls for it, so there several windows share each call.
_FASTEST_PREFETCH = {"cpu": PrefetchPlan(ahead=2), "cuda": PrefetchPlan(ahead=2, together=4)}
_CORES_FOR_ONE_WINDOW = 2
_ALONE = "For a Loader that only one rank uses, or that has a rank's own data, pass rank=0, world_size=1."

_log = logging.getLogger(__name__)


class Loader(IterableDataset[Batch]):
    """An iterable over a Dataset's rows, as batches of tensors on a device.

    Over all ranks every row comes once an epoch, and all take `len()` steps. A finished pass moves to the
    next epoch. A new pass starts the current epoch from its beginning, or from where `load_state_dict`
    left it.

    >>> import pyarrow as pa
    >>> loader = Loader(Dataset(pa.table({"item": [10, 11, 12, 13, 14]})), batch_size=2)
    >>> [batch["item"].tolist() for batch in loader]
    [[10, 11], [12, 13], [14]]
    >>> loader.epoch
    1

    Args:
        dataset: The rows. A transformed Dataset is computed on the device as it is loaded.
        batch_size: The rows in a batch, on each rank.
        shuffle: Reorder the rows in each epoch.
        seed: Picks the order. It must be the same on all ranks.
        drop_last: Give only full batches.
        columns: The columns to load. By default, all.
        device: By default, the dataset's.
        rank, world_size: By default, those of the process group or of torchrun.
        memory_limit: By default, the dataset's. It may shrink the window, and ranks use the smallest.
        shuffle_window: About how many rows are mixed at a time. By default 2^20, or fewer for heavy rows.
        cache: Keep this rank's rows on the device, and shuffle all of them in each epoch.
        transforms: Functions from Batch to Batch, such as `Pad` and `Lookup`.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        columns: Sequence[str] | None = None,
        device: DeviceLike = None,
        rank: int | None = None,
        world_size: int | None = None,
        memory_limit: int | str | None = None,
        shuffle_window: int | None = None,
        cache: bool = False,
        transforms: Sequence[Callable[[Batch], Batch]] = (),
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"A Loader needs a Dataset, not {type(dataset).__name__}. Pass hr.Dataset(source)."
            )
        self._batch_size = whole_number("batch_size", batch_size, minimum=1)
        self._seed = whole_number("seed", seed, minimum=0)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        # Asked anew for each pass: Lightning starts its process group after its loaders are made.
        self._place = partial(_place_among_ranks, rank, world_size)
        rank, world_size = self._place()
        self._device = dataset.device if device is None else resolve_device(device)
        self._transforms = _checked_transforms(transforms)
        schema = (dataset if columns is None else dataset.select(columns)).schema
        if not schema:
            raise HeadraceError("There are no columns to load. Name at least one in `columns`.")
        self._names, self._batcher, self._source = (
            schema.names,
            Batcher(schema),
            lazy_table_of(dataset).for_random_access(),
        )
        text = lazy_table_of(dataset).text
        self._in_version_1 = text.in_version_1 if text else str

        limit = dataset.memory_limit if memory_limit is None else parse_size("memory_limit", memory_limit)
        self._budget = budget_for(self._device, limit)
        self._cache = WindowCache(self._source, self._names, self._budget.device) if cache else None
        if shuffle_window is None:
            window = default_window(self._source, self._names, self._batch_size, limit)
        else:
            window = self._measure(whole_number("shuffle_window", shuffle_window, minimum=1))
        self._is_window_limited = (
            shuffle_window is None
            and limit is not None
            and world_size > 1
            and window.rows < default_window(self._source, self._names, self._batch_size, None).rows
        )
        self._given_window = None if shuffle_window is None else window.rows
        self._program = calling_package()
        self._stats = LoaderStats()
        self._passes: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self._start = self._position = Position()
        self._use_window(window)
        if self._cache:
            order, slices = self._plan(rank, 0, [Phase(world_size, self._batch_size, 0)])
            self._cache.check_fits(order, _windows(slices), self._window)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def shuffle_window(self) -> int:
        return self._window.rows

    @property
    def stats(self) -> LoaderStats:
        return replace(self._stats)

    @property
    def steps_left(self) -> int:
        """The steps of this epoch that have not been handed out. They are the same on every rank."""
        phases = self._position.continued_by(self._place()[1], self._batch_size)
        return self._schedule(phases).steps - phases[-1].steps_done

    @property
    def sampler(self) -> Self:
        """Lightning and many DDP loops call `loader.sampler.set_epoch`."""
        return self

    @property
    def batch_sampler(self) -> None:
        """Lightning expects this of whatever has a `sampler`."""

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return self._schedule([Phase(self._place()[1], self._batch_size, 0)]).steps

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise HeadraceError(
                "A Loader cannot run in DataLoader workers, which would each repeat its rows. "
                "Iterate over it directly: it batches and prefetches by itself."
            )
        batches = self._batches()
        self._passes.add(batches)
        return ForkGuard(batches, self._device)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a loaded state has put the loader inside it."""
        if whole_number("epoch", epoch, minimum=0) != self._start.epoch:
            self._start = Position(int(epoch))
        self._position = self._start

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: small, JSON-safe, and the same on all ranks."""
        return saved_state(self._settings, self._window.rows, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. The world size and batch size may differ from those that saved it."""
        window_rows, position = loaded_state(state, self._settings, self._digest_in_version_1)
        self._end_passes()
        # Only a shuffled order depends on the window.
        if self._shuffle and window_rows != self._window.rows:
            self._use_window(self._measure(window_rows))
        self._start = self._position = position

    def close(self) -> None:
        """Stop all threads and free all buffers. The loader can still start another pass."""
        self._end_passes()
        if self._cache:
            self._cache.tables.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn their processes pickle the loader. Running passes stay behind."""
        return {name: value for name, value in vars(self).items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    @cached_property
    def _settings(self) -> OrderSettings:
        source, cached = self._source, self._cache is not None
        return OrderSettings(
            source.fingerprint(), source.num_rows, self._shuffle, self._seed, self._drop_last, cached
        )

    def _digest_in_version_1(self) -> str:
        with sampling_every_file():
            return self._in_version_1(self._source.fingerprint())

    def _measure(self, window_rows: int) -> WindowSize:
        return measure_window(self._source, self._names, window_rows, self._batch_size)

    def _use_window(self, window: WindowSize) -> None:
        fastest = _FASTEST_PREFETCH[self._device.type]
        if self._device.type == "cpu" and core_count() <= _CORES_FOR_ONE_WINDOW:
            fastest = replace(fastest, ahead=1)
        self._prefetch = window.prefetch_within(self._budget.smallest, fastest)
        self._window = window
        if self._cache:
            self._cache.tables.clear()

    def _agree_with_ranks(self, epoch: int, phases: Sequence[Phase]) -> Callable[[], None]:
        """Refuse whatever would make the ranks divide the rows differently, and settle on one window.

        The result compares them again at the end of the pass, in case some ranks were not there.
        """
        steps_done = sum(phase.steps_done for phase in phases)
        facts: dict[str, Any] = {
            "the number of rows": self._source.num_rows,
            "the data's fingerprint": self._settings.data,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "the number of steps resumed from": steps_done,
            "the resumed (world size, batch size, steps)": phases,
        }
        if self._shuffle:
            facts |= {"seed": self._seed, "the epoch": epoch, "cache": self._cache is not None}
            # Within an epoch, another window would put other rows at the positions that are left.
            facts["shuffle_window"] = self._window.rows if steps_done else self._given_window
        meeting = agree_on_smallest("Loaders", facts, self._window.rows, program=self._program, alone=_ALONE)
        if self._shuffle:
            if meeting.number != self._window.rows:
                self._follow_window(meeting.number)
            facts["shuffle_window"] = meeting.number
        work = [self._settings.data, self._source.num_rows, self._batch_size, self._shuffle]
        return partial(compare_at_end, "Loaders", meeting, work, facts, alone=_ALONE)

    def _follow_window(self, rows: int) -> None:
        window = self._measure(rows)
        if rows > self._window.rows and window.memory_needed() > self._budget.smallest:
            _log.warning(
                "The other ranks began this pass earlier, with a shuffle window of %d rows. To follow them, "
                "this rank exceeds its memory_limit. Give every rank shuffle_window=%d to keep within it.",
                *(rows, self._window.rows),
            )
            self._budget = budget_for(self._device, None)
        self._use_window(window)

    def _end_passes(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def _schedule(self, phases: Sequence[Phase]) -> Schedule:
        return schedule_of(phases, self._source.num_rows, self._drop_last)

    def _plan(self, rank: int, epoch: int, phases: Sequence[Phase]) -> tuple[EpochOrder, list[WindowSlice]]:
        seed, blocks = self._seed if self._shuffle else None, phases[0].world_size if self._cache else None
        order = EpochOrder(self._window.units, self._window.rows, seed, epoch, blocks)
        return order, list(order.slices(self._schedule(phases).taken(rank, phases[-1].steps_done)))

    def _batches(self) -> Generator[Batch, None, None]:
        stats, clock = self._stats, time.perf_counter()
        rank, world_size = self._place()
        epoch, phases = self._start.epoch, self._start.continued_by(world_size, self._batch_size)
        compare_again = None
        if world_size > 1 and can_meet() and (rank, world_size) == _place_among_ranks(None, None):
            compare_again = self._agree_with_ranks(epoch, phases)
        elif world_size > 1 and self._shuffle and self._is_window_limited:
            self._is_window_limited = False  # One warning is enough.
            _log.warning(
                "memory_limit has cut the shuffle window to %d rows, and this Loader cannot compare that "
                "with the other ranks'. If their limits differ, rows are lost and repeated. Give every rank "
                "the same shuffle_window.",
                self._window.rows,
            )
        schedule, (order, slices) = self._schedule(phases), self._plan(rank, epoch, phases)
        steps, first_step = schedule.steps, phases[-1].steps_done
        beginning, next_epoch = Position(epoch), Position(epoch + 1)
        if first_step == steps:
            self._start = self._position = next_epoch
        with ThreadPool(self._device) as pool:
            if self._cache:
                self._cache.fill(pool, order, _windows(slices), self._window)
                stats.waiting_seconds += time.perf_counter() - clock
            prefetch = PrefetchPlan(ahead=1) if self._cache else self._prefetch
            runs = _runs(slices, prefetch.together)
            prefetcher = Prefetcher(pool, partial(self._make_window, order), runs, prefetch.ahead, stats)
            try:
                for done, rows in enumerate(schedule.batch_sizes(rank, first_step), first_step + 1):
                    batch = self._transformed(prefetcher.take(rows) if rows else self._empty_batch())
                    if done < steps:
                        phase = Phase(world_size, self._batch_size, done)
                        self._start, self._position = beginning, Position(epoch, (*phases[:-1], phase))
                    else:
                        # Loops that count their steps never ask for the end.
                        self._start = self._position = next_epoch
                        prefetcher.drop_windows()
                        pool.close()
                        if compare_again:
                            compare_again()
                    stats.rows, stats.batches, now = stats.rows + rows, stats.batches + 1, time.perf_counter()
                    stats.seconds, clock = stats.seconds + now - clock, now
                    yield batch
            finally:
                # A traceback keeps this frame, and a batch keeps its window.
                batch = Batch({})
                prefetcher.drop_windows()

    def _empty_batch(self) -> Batch:
        with device_scope(self._device):
            return self._batcher.empty(self._device)

    def _make_window(self, order: EpochOrder, slices: Sequence[WindowSlice]) -> Batch:
        """The rows of some slices of windows, end to end."""
        if self._cache:
            (only,) = slices
            return self._batcher.batch(self._cache.tables[only.window], self._rows_of(only))
        if not self._shuffle:
            parts = [each.window[each.wanted.start : each.wanted.stop] for each in slices]
            return self._batcher.batch(self._read([span for part in parts for span in order.spans(part)]))
        spans = [span for each in slices for span in order.spans(each.window)]
        firsts = accumulate((len(each.window) for each in slices), initial=0)
        rows = torch.cat(
            [self._rows_of(each).add_(first) for each, first in zip(slices, firsts, strict=False)]
        )
        if self._device.type == "cpu" and self._source.is_columnar and not self._prefetch.part:
            read = partial(self._source.read, spans, device=self._device)
            return self._batcher.batch_by_columns(read, rows, sum(span.rows for span in spans))
        return self._batcher.batch(self._read(spans), rows)

    def _rows_of(self, window_slice: WindowSlice) -> torch.Tensor:
        start, stop = window_slice.wanted.start, window_slice.wanted.stop
        if window_slice.key is None:
            return torch.arange(start, stop, dtype=torch.int32, device=self._device)
        return shuffled_positions(len(window_slice.window), window_slice.key, start, stop, self._device)

    def _read(self, spans: list[Span]) -> Table:
        return read_window(self._source, spans, self._names, self._device, self._prefetch.part)

    def _transformed(self, batch: Batch) -> Batch:
        for transform in self._transforms:
            with device_scope(self._device):
                batch = transform(batch)
        return batch


def _runs(slices: Sequence[WindowSlice], longest: int) -> Iterator[Sequence[WindowSlice]]:
    """The first runs are short, so that the first batch comes early."""
    start, length = 0, 1
    while start < len(slices):
        yield slices[start : start + length]
        start, length = start + length, min(length + 1, longest)


def _windows(slices: Sequence[WindowSlice]) -> list[range]:
    return list(dict.fromkeys(each.window for each in slices))


def _place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    world = current_world()
    size = world.size if world_size is None else whole_number("world_size", world_size, minimum=1)
    if rank is None and size not in (1, world.size):
        raise HeadraceError(
            f"world_size={size} was given without `rank`. Give both, or neither under torchrun."
        )
    rank = min(world.rank, size - 1) if rank is None else whole_number("rank", rank, minimum=0)
    if rank >= size:
        raise HeadraceError(f"rank={rank} does not exist with world_size={size}. Ranks count from 0.")
    return rank, size


def _checked_transforms(
    transforms: Sequence[Callable[[Batch], Batch]],
) -> tuple[Callable[[Batch], Batch], ...]:
    listed = tuple(transforms) if isinstance(transforms, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise HeadraceError(f"transforms={transforms!r} must be a list of functions, such as [hr.Pad(20)].")
    return listed
