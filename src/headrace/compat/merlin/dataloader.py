"""The Merlin dataloader's interface for PyTorch, over `headrace.Loader`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from headrace import loader
from headrace.compat.merlin.schema import listed
from headrace.compat.names import complete
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch, Ragged
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema, Tags

__all__ = ["DLDataLoader", "Loader", "TorchAsyncItr"]

Pair = tuple[dict[str, Tensor], Any]


class Loader(IterableDataset[Pair]):
    """A loader with the interface of Merlin's, which yields `(features, labels)`.

    The labels are the columns tagged "target": None, a tensor or a dict. A ragged column is `<name>__values`
    and `<name>__offsets`. A list of fixed length is dense.

    Args:
        seed_fn: Called once for the seed. Each epoch has another order all the same.
        parts_per_chunk: Ignored: shuffling mixes rows from all over the dataset.
        global_size, global_rank: By default, those of the process group or of torchrun.
        transforms: Functions from Batch to Batch, such as `headrace.Pad` and `headrace.Lookup`.
        device: By default, the dataset's.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        shuffle: bool = False,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: int | None = None,
        global_rank: int | None = None,
        drop_last: bool = False,
        transforms: Sequence[Callable[[Batch], Batch]] | None = None,
        device: DeviceLike = None,
    ) -> None:
        if parts_per_chunk != 1:
            warnings.warn("Loader ignores parts_per_chunk: Headrace sizes the work itself.", stacklevel=2)
        self._loader = loader.Loader(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=0
            if seed_fn is None
            else whole_number("The result of seed_fn", _plain(seed_fn()), minimum=0),
            drop_last=drop_last,
            device=device,
            rank=global_rank,
            world_size=global_size,
            transforms=transforms or (),
        )
        self.dataset, self.batch_size, self.device = dataset, batch_size, self._loader.device
        self._lengths = {
            each.name: each.fixed_length for each in dataset.schema if each.fixed_length is not None
        }
        self._maps: list[Callable[..., Any]] = []
        self._epochs, self._next_epoch = 1, 0
        self._running: Iterator[Pair] | None = None

    @property
    def schema(self) -> Schema:
        """The dataset's columns. It does not list those that a transform adds."""
        return self.dataset.schema

    input_schema = output_schema = schema

    def __len__(self) -> int:
        return self._epochs * len(self._loader)

    def __iter__(self) -> Self:
        """Start a new pass, in a new order if it is shuffled."""
        self.stop()
        self._running = self._pairs()
        return self

    def __next__(self) -> Any:
        pair = next(self._current_pass(), None)
        if pair is None:
            self.stop()
            raise StopIteration
        return self._mapped(pair)

    def peek(self) -> Any:
        """The next batch, which stays the next."""
        running = self._current_pass()
        if (pair := next(running, None)) is None:
            raise HeadraceError("There is no batch left to peek at. Start another pass with iter(loader).")
        self._running = chain([pair], running)
        return self._mapped((dict(pair[0]), copy.copy(pair[1]) if isinstance(pair[1], dict) else pair[1]))

    def map(self, fn: Callable[..., Any]) -> Self:
        """Yield `fn(features, labels)` in place of each batch."""
        self._maps.append(fn)
        return self

    def epochs(self, epochs: int = 1) -> Self:
        """A loader whose pass is this many epochs. Use it in place of this one."""
        longer = copy.copy(self)
        longer._epochs, longer._maps = whole_number("epochs", epochs, minimum=1), list(self._maps)
        longer._running = None
        return longer

    def stop(self) -> None:
        """End the pass, and stop its threads."""
        self._running = None
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _current_pass(self) -> Iterator[Pair]:
        if self._running is None:
            self._running = self._pairs()
        return self._running

    def _pairs(self) -> Iterator[Pair]:
        first, self._next_epoch = self._next_epoch, self._next_epoch + self._epochs
        return _pairs(self._loader, range(first, self._next_epoch), self._lengths)

    def _mapped(self, pair: Any) -> Any:
        for function in self._maps:
            pair = function(*pair)
        return pair


class TorchAsyncItr(Loader):
    """NVTabular's older name for the Loader, which also tags the columns `cats`, `conts` and `labels`."""

    def __init__(
        self,
        dataset: Dataset,
        cats: Sequence[str] | None = None,
        conts: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        **arguments: Any,
    ) -> None:
        table = lazy_table_of(dataset)
        columns = {column.name: column for column in table.schema}
        for names, tag in ((cats, Tags.CATEGORICAL), (conts, Tags.CONTINUOUS), (labels, Tags.TARGET)):
            columns |= {name: table.schema[name].with_tags(tag) for name in listed(names)}
        tagged = dataset_of(replace(table, schema=Schema(columns.values())), like=dataset)
        super().__init__(tagged, batch_size, shuffle, **arguments)


DLDataLoader = DataLoader


def _pairs(batches: loader.Loader, epochs: range, lengths: dict[str, int]) -> Iterator[Pair]:
    # It is no method, so that dropping the loader ends its pass without waiting for the collector.
    for epoch in epochs:
        batches.set_epoch(epoch)
        for batch in batches:
            dense = {
                name: _dense(name, column, length)
                for name, length in lengths.items()
                if isinstance(column := batch.get(name), Ragged)
            }
            yield (batch.with_columns(dense) if dense else batch).to_merlin()


def _dense(name: str, column: Ragged, length: int) -> Tensor:
    if len(column.values) != len(column) * length or bool((column.lengths != length).any()):
        raise HeadraceError(
            f"Column {name!r} has a value_count of {length}, but a list that is null or of another length. "
            f"Pass transforms=[hr.Pad({length}, columns=[{name!r}])]."
        )
    return column.values.view(len(column), length, *column.values.shape[1:])


def _plain(seed: Any) -> Any:
    """A seed that was agreed between ranks often comes as a tensor or an array."""
    return seed.item() if hasattr(seed, "item") else seed


complete(__name__)
