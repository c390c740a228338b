"""`updated` and `update_folder`: read the new rows, refuse old ones, let the family learn, and save."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.dataset import dataset_of, lazy_table_of
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank, on_first_rank
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.storage import check_destination, recommender_version
from headrace.io.commit.committer import write_errors
from headrace.io.commit.folders import beside, check_writable, resolved
from headrace.io.commit.lock import wait_for_lock
from headrace.io.remote import AnyPath, Location, located
from headrace.models.embedding_table import shards_of
from headrace.recipes.arguments import check_counts, option
from headrace.recipes.ledger import Ledger
from headrace.recipes.past import EVENTS, LEDGER, MAX_EVENTS
from headrace.recipes.reading import Data, Reader, reader_for
from headrace.recipes.splits import Split
from headrace.recipes.update.histories import Grouping, check_continues, usable_events
from headrace.recipes.update.next_item import updated_next_item
from headrace.recipes.update.ranking import updated_ranking, usable_rows
from headrace.recipes.update.repeats import only_new
from headrace.recipes.update.retrieval import updated_baseline, updated_two_tower
from headrace.recipes.update.step import Update, check_has_columns, switch
from headrace.recipes.update.two_stage import labelled_events, updated_two_stage
from headrace.reporting.results import log_line
from headrace.runtime.device import CPU, DeviceLike, resolve_device
from headrace.schema import Schema
from headrace.tasks.registry import family_of
from headrace.workflow import fitted_graph_of
from headrace.workflow.temporal import lookbacks


class _Steps(NamedTuple):
    """How one family is updated.

    `usable` gives the raw rows as its training took them. It keeps `max_events` of them, or all if None.
    """

    usable: Callable[[Recommender, Split], Split]
    learn: Callable[[Recommender, Update], Recommender]
    max_events: int | None = 0


_BY_FAMILY = {
    "ranking": _Steps(usable_rows, updated_ranking),
    "multi-task": _Steps(usable_rows, updated_ranking),
    "next-item": _Steps(usable_events, updated_next_item, MAX_EVENTS),
    "two-tower": _Steps(usable_events, updated_two_tower, MAX_EVENTS),
    "two-stage": _Steps(labelled_events, updated_two_stage, MAX_EVENTS),
    "baseline": _Steps(usable_events, updated_baseline, None),
}


def updated(
    old: Recommender,
    data: Data,
    *,
    items: Data = None,
    epochs: int | None = None,
    skip_old: bool = False,
    force: bool = False,
    preset: str | None = None,
    device: DeviceLike = None,
    shard_tables: bool = False,
    memory_limit: int | str | None = None,
    **text_options: Any,
) -> Recommender:
    """`Recommender.update`. `device` is by default the model's. Under torchrun every rank must call it."""
    check_counts(epochs=epochs)
    if skip_old and force:
        raise HeadraceError(
            f"{switch('skip_old')} leaves old rows out, and {switch('force')} learns from them. Keep one."
        )
    chosen = {
        "epochs": epochs,
        "skip_old": skip_old,
        "force": force,
        "shard_tables": shard_tables,
        "items": items is not None,
    }
    check_same_on_every_rank("arguments", lambda: {option(name): each for name, each in chosen.items()})
    if (steps := _BY_FAMILY.get(family_of(old.model).name)) is None:
        raise HeadraceError(
            f"{type(old.model).__name__} is not one of Headrace's models, so update does not know how to "
            "grow it. Use workflow.partial_fit and hr.Trainer."
        )
    if shard_tables and not family_of(old.model).can_shard:
        raise HeadraceError(
            f"{type(old.model).__name__} has no embedding tables. Leave out {option('shard_tables')}."
        )
    if shards_of(old.model):
        raise HeadraceError(
            "A model whose tables are sharded cannot be copied. Load it with device='cpu' and without "
            "shard_tables, and give update shard_tables=True and the device."
        )
    began, made = time.perf_counter(), {} if old.provenance is None else old.provenance.arguments
    ledger = Ledger.from_arrow(saved) if isinstance(saved := old.parts.get(LEDGER), pa.Table) else None
    inputs = old.workflow.input_schema
    inputs = Schema([*inputs, *(ledger.columns.excluding_by_name(inputs.names) if ledger else ())])
    with reader_for(
        [data, items],
        text_options,
        named=inputs.names,
        preset=preset or made.get("preset"),
        device=device or next(chain(old.model.parameters(), old.model.buffers())).device,
        memory_limit=memory_limit,
        scheduler=None,
    ) as reader:
        rows = steps.usable(old, _opened(reader, old, data, inputs))
        ledger = ledger or _first_ledger(old, rows)
        check_has_columns(rows, ledger.columns.names)
        rows, found = only_new(ledger, rows, skip_old=skip_old, force=force)
        past, learnt = old.parts.get(EVENTS), sum(each.rows for each in ledger.deliveries)
        assert past is None or isinstance(past, pa.Table)
        settings = {name: made[name] for name in ("batch_size", "learning_rate") if name in made}
        settings |= {"shard_tables": True} if shard_tables else {}
        seed = (made.get("seed", 0) + len(ledger.deliveries) + learnt) % 2**31
        new = Update(rows, past, learnt, items, reader, epochs, seed, settings)
        if not (force or ledger.has_clock):
            check_continues(new, Grouping.of(old.workflow))
        log_line(f"Updating the {type(old.model).__name__} with {rows.dataset.num_rows:,} new rows.")
        learner = steps.learn(old, new)

        result = copy.copy(old)
        result.index = None  # It was built from the old weights.
        result.workflow, result.model, result.catalogue = learner.workflow, learner.model, learner.catalogue
        result.parts = {**old.parts, **learner.parts, LEDGER: ledger.with_delivery(found).to_arrow()}
        if steps.max_events != 0:
            events = new.after(past)
            result.parts |= {EVENTS: events.slice(max(0, len(events) - (steps.max_events or len(events))))}
    added = _new_ids(old, result)
    result.metrics = {"update": {"rows": rows.dataset.num_rows, "new_ids": added, **(learner.metrics or {})}}
    gains = ", ".join(f"{count:,} in {name!r}" for name, count in added.items())
    log_line(f"The update took {time.perf_counter() - began:,.1f} s. New ids: {gains or 'none'}.")
    return result


def update_folder(
    folder: Location,
    data: Data,
    *,
    out: Location,
    overwrite: bool = False,
    allow_imports: bool = False,
    device: DeviceLike = None,
    shard_tables: bool = False,
    memory_limit: int | str | None = None,
    **options: Any,
) -> None:
    """`headrace update`. `out` may be `folder`, and a second update into it waits and then builds on this."""
    folder, out = located(folder), located(out)
    target, place = check_writable(out), resolve_device(device)
    overwrite = overwrite or resolved(folder) == target
    on_every_rank(lambda: recommender_version(folder))
    with _one_at_a_time(target):
        on_first_rank(lambda: check_destination(out, overwrite=overwrite))
        version = recommender_version(folder)
        # Only the copy that learns need be on the GPU.
        old = Recommender.load(folder, device=CPU, allow_imports=allow_imports, memory_limit=memory_limit)
        result = updated(
            old, data, device=place, shard_tables=shard_tables, memory_limit=memory_limit, **options
        )
        if resolved(folder) == target:
            on_every_rank(lambda: _check_unchanged(folder, version))
        result.save(out, overwrite=overwrite)
    log_line(f"Saved to {out}.")


@contextmanager
def _one_at_a_time(target: AnyPath) -> Iterator[None]:
    """The committer's own lock covers only the writing, and this must also cover the reading before it."""
    with ExitStack() as stack:

        def lock() -> None:
            file = beside(target, f".{target.name}.headrace-update")
            with write_errors(target):
                file.parent.mkdir(parents=True, exist_ok=True)
                stack.callback(wait_for_lock(file, target).release)

        on_first_rank(lock)
        yield


def _check_unchanged(folder: Location, version: str) -> None:
    if recommender_version(folder) != version:
        raise HeadraceError(
            f"Another model was saved to {folder} during this update, and is left there. Update it instead."
        )


def _opened(reader: Reader, old: Recommender, data: Data, inputs: Schema) -> Split:
    fitted = fitted_graph_of(old.workflow)
    raw = reader.for_fitted(old.workflow, old.provenance).open_split("data", data, like=inputs)
    reader.check_dtypes(raw.dataset.schema.names, raw.origin)
    if not raw.dataset.num_rows:
        raise HeadraceError(f"{raw.origin} has no rows, so the model is left as it is. Give new ones.")
    return replace(raw, dataset=dataset_of(fitted.as_fitted(lazy_table_of(raw.dataset))))


def _first_ledger(old: Recommender, rows: Split) -> Ledger:
    log_line(
        "The model was saved without a record of its training data, so none of that can be replayed, or "
        "recognised if it is given again. Its updates are recorded from now on."
    )
    times = [
        *Grouping.of(old.workflow).times,
        *(each.time for each in lookbacks(fitted_graph_of(old.workflow))),
    ]
    return Ledger.blank(old.workflow, rows.dataset.schema, next(iter(times), None))


def _new_ids(old: Recommender, new: Recommender) -> dict[str, int]:
    before, after = old.workflow.output_schema, new.workflow.output_schema
    gains = {each.name: (after[each.name].cardinality or 0) - (each.cardinality or 0) for each in before}
    return {name: count for name, count in gains.items() if count}
