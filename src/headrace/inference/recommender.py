"""The Recommender: a fitted workflow and a trained model, which together score raw rows."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from headrace.dataset import Dataset, lazy_table_of, open_output
from headrace.dataset.dataset import with_hidden
from headrace.dataset.filters import Filters
from headrace.dataset.output import destination_of
from headrace.errors import HeadraceError
from headrace.inference.approximate_index import ApproximateIndex, checked_recall, searching
from headrace.inference.catalogue import Catalogue
from headrace.inference.identity import identity_of
from headrace.inference.incomplete_events import complete_rows
from headrace.inference.job import write_predictions
from headrace.inference.joined_items import joins_items, with_joined_items
from headrace.inference.model_items import ModelItems
from headrace.inference.new_items import rows_of, with_items
from headrace.inference.parts import SavedPart
from headrace.inference.planning import Planner
from headrace.inference.provenance import RunRecord
from headrace.inference.request import PredictOptions, Request
from headrace.inference.storage import load_recommender, save_recommender
from headrace.io.remote import Location, StorageOptions, located
from headrace.io.small_frames import like_small
from headrace.models.embedding_table import check_is_whole
from headrace.models.features import check_supplies, declared_features
from headrace.models.scoring import device_of, evaluation_mode
from headrace.runtime.device import CPU, DeviceLike, device_scope, resolve_device
from headrace.runtime.memory import parse_size
from headrace.schema import Schema, Tags
from headrace.tasks.registry import family_of
from headrace.tasks.top_items import DEFAULT_TOP_K, QueryVectors
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.input_types import converted_table
from headrace.workflow.plan import NO_STATES, States

FILTERING = "Filtering by allow (--allow), block (--block) or where (--where)"


class Recommender:
    """A fitted workflow and the model trained on its output. Rows are scored where the model is.

    Any number of threads may call `predict` at once.
    `catalogue` is the item table that a recipe was given, if any, with its raw columns in `catalogue.rows`.

    >>> from headrace import ops
    >>> class CheaperIsBetter(torch.nn.Module):
    ...     def forward(self, batch):
    ...         return -batch["price"]
    >>> offers = pa.table({"price": [1.0, 2.0, 3.0]})
    >>> recommender = Recommender(Workflow(["price"] >> ops.Normalize()).fit(offers), CheaperIsBetter())
    >>> [round(score, 2) for score in recommender.predict(offers)["score"].to_pylist()]
    [0.73, 0.5, 0.27]
    """

    # A recipe sets these, and they are saved with the model. Copies share `parts`, so replace it as a whole.
    provenance: RunRecord | None = None
    parts: Mapping[str, SavedPart] = MappingProxyType({})
    index: ApproximateIndex | None = None
    """What `with_index` built, with its measured `recall`. It is not saved."""

    def __init__(
        self,
        workflow: Workflow,
        model: nn.Module,
        *,
        metrics: Mapping[str, Any] | None = None,
        catalogue: Catalogue | None = None,
    ) -> None:
        if not isinstance(workflow, Workflow) or not isinstance(model, nn.Module):
            raise HeadraceError(
                "Recommender takes a fitted Workflow and then a torch.nn.Module, "
                f"not {type(workflow).__name__} and {type(model).__name__}."
            )
        self.workflow, self.model, self.metrics = workflow, model, metrics
        self.catalogue = catalogue
        self._prepared: Planner | None = None
        self._features()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None, "_metrics": self.metrics, "_measured": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._measured = self._weight_versions()

    @property
    def metrics(self) -> Mapping[str, Any] | None:
        """Those of its training, if they are known. They are forgotten once the model is trained further."""
        return self._metrics if self._metrics is None or self._measured == self._weight_versions() else None

    @metrics.setter
    def metrics(self, metrics: Mapping[str, Any] | None) -> None:
        self._metrics, self._measured = metrics, self._weight_versions()

    def predict(
        self,
        frame: Any,
        *,
        keep: Sequence[str] = (),
        top_k: int | None = None,
        exclude_seen: bool | None = None,
        allow: Any = None,
        block: Any = None,
        where: Filters | None = None,
    ) -> Any:
        """For an Arrow, pandas or Polars frame of raw rows, the same kind of frame with the predictions.

        They are those of `predict_to_parquet`, which describes the arguments. A dict of lists or a list of
        dicts gives an Arrow table.
        """
        options = PredictOptions.for_model(self._module(), keep, top_k, exclude_seen)
        allowed = self._allowed(allow, block, where)
        with self._scoring() as device, searching(self.index):
            predictor, arrays, rows = self._planner().for_frame("predict", frame, options, device)
            table = predictor.among(allowed).predict_arrays(arrays, rows)
        return like_small(frame, table, has_its_rows=not predictor.inputs.changes_rows)

    def predict_to_parquet(
        self,
        dataset: Dataset,
        path: str | os.PathLike[str],
        *,
        keep: Sequence[str] = (),
        top_k: int | None = None,
        exclude_seen: bool | None = None,
        allow: Any = None,
        block: Any = None,
        where: Filters | None = None,
        resume: bool = False,
        overwrite: bool = False,
        file_size: int | str = "256MB",
        storage_options: StorageOptions = None,
    ) -> Dataset:
        """Write and return a `score` for each raw row, or `items` and `scores` for each session or user.

        The order is the same on any number of ranks or workers. Under torchrun every rank must call it.

        Args:
            dataset: The raw rows. They need no label. If it has a client, its workers score them.
            path: The folder, or its fsspec URL. It is marked as unfinished until it is whole.
            keep: Raw columns to copy beside the predictions. After a Groupby, outputs of the workflow.
            top_k: How many items to recommend. By default 10.
            exclude_seen: Whether it leaves out a session's own items. By default, as the model was built.
            allow: The only items that may be recommended. All filters apply before the best are taken.
            block: Items that may not be. In both, an unknown item matches nothing.
            where: A test of the item's id and raw columns, in the form of `Dataset(filters=)`.
            resume: Go on with an earlier attempt, if there was one. It is refused if anything has changed.
            overwrite: Replace an earlier output, or discard an unfinished one.
            file_size: The size at which to start another file.
            storage_options: For a URL. By default, the dataset's own if it reads that kind of URL.
        """
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"predict_to_parquet needs a Dataset, not {type(dataset).__name__}. Pass hr.Dataset(source)."
            )
        model, file_bytes = self._module(), parse_size("file_size", file_size)
        options = PredictOptions.for_model(model, keep, top_k, exclude_seen)
        raw = lazy_table_of(with_hidden(dataset)).read_like(fitted_graph_of(self.workflow).remembered_text)
        device = self._device() or raw.executor.driver_device
        raw = raw.beside_model(device)
        request = Request(self.workflow, raw.schema, self._features(), options)
        request = request.among(self._allowed(allow, block, where))
        destination = destination_of(raw, path, overwrite, storage_options, resume=resume)
        raw.check_same_on_every_rank()
        raw = complete_rows(self.workflow, raw)
        with device_scope(device), evaluation_mode(model):
            predictor = request.predictor(model, device, dataset.memory_limit)
            identity = identity_of(converted_table(raw, request.inputs.conversions), request, model, device)
            rows = request.inputs.rows(raw)
            write_predictions(rows, request, model, predictor, identity, destination, file_bytes)
        return open_output(raw, path, storage_options)

    def similar_items(
        self,
        items: Any,
        *,
        top_k: int = DEFAULT_TOP_K,
        allow: Any = None,
        block: Any = None,
        where: Filters | None = None,
    ) -> pa.Table:
        """A row for each of `items`, with the other `items` that are most like it and their `scores`.

        An item that the model knows nothing of gets empty lists. The filters are those of `predict`.
        """
        with self._scoring() as device:
            return self._items("similar_items").similar(items, top_k, allow, block, where, device)

    def item_vectors(self) -> pa.Table:
        """Each item and its `vector`, whose dot products with `query_vectors` give the order of `predict`.

        They leave out only a next-item model's boost to the items that a session has just had.
        """
        with self._scoring():
            return self._items("item_vectors").vectors()

    def query_vectors(self, frame: Any) -> pa.Table:
        """Each session or user among the raw rows of `frame`, and its `vector`."""
        items = self._items("query_vectors")
        items.check_has_vectors("query_vectors")
        if items.recommends.boosts_seen(items.model):
            warnings.warn(
                "The model boosts the items that a session has just had, and no vector holds that boost. Dot "
                "products give predict's scores for all other items, and its order with exclude_seen=True.",
                stacklevel=2,
            )
        options = PredictOptions.for_model(self._module(), (), None, None)
        with self._scoring() as device:
            predictor, arrays, rows = self._planner().for_frame("query_vectors", frame, options, device)
            scorer = QueryVectors(items.model, predictor.scorer)
            return replace(predictor, scorer=scorer).predict_arrays(arrays, rows)

    def with_items(self, table: Any) -> Recommender:
        """A new Recommender with these raw rows added to its catalogue, or replaced there, without training.

        `table` is anything that `predict` takes, or a Dataset. In a column that it lacks, a known item keeps
        its value. This Recommender stays as it is, and other threads may go on using it meanwhile.

        >>> import headrace as hr
        >>> sales = pa.table({"who": [1, 2, 2], "what": ["pen", "pen", "ink"]})
        >>> popular = hr.train_retrieval(sales, user="who", item="what", model="popularity")
        >>> stocked = popular.with_items({"what": ["pen", "ink"], "stock": [0, 5]})
        >>> stocked.predict([{"who": 1, "what": "pen"}], where=[("stock", ">", 0)])["items"].to_pylist()
        [['ink']]
        """
        return self._with_items(table, shares_model=False)

    def with_index(self, *, recall: float = 0.95, events: Any = None) -> Recommender:
        """A new Recommender with the same model, whose `predict` searches an approximate index on the CPU.

        The index finds at least the share `recall` of the exact top 10, and `index.recall` is what it was
        measured to find. `events` are raw rows of typical sessions or users to measure it on, in a form that
        `predict` takes. By default it makes some up. It needs the extra `headrace[faiss]`.
        """
        target, items, batch = checked_recall(recall), self._items("with_index (--index)"), None
        items.check_has_vectors("approximate index")
        check_is_whole(self.model, "with_index (--index)")
        with self._scoring() as device:
            if device != CPU:
                raise HeadraceError(
                    f"The model is on {device}, where the exact search is faster than an approximate index. "
                    "Leave out with_index (--index), or load the model on the device 'cpu'."
                )
            if events is not None:
                options = PredictOptions.for_model(self._module(), (), None, None)
                predictor, arrays, rows = self._planner().for_frame("with_index", events, options, device)
                batch = predictor.inputs.of_arrays(arrays, rows, device).batch
            other = copy.copy(self)
            other.index, other.metrics = ApproximateIndex(items, target, batch), self.metrics
        return other

    def evaluate(
        self, data: Any, *, history: Any = None, by: str | Sequence[str] | None = None, **options: Any
    ) -> dict[str, Any]:
        """The metrics on `data`, under "test", and all else that `headrace evaluate --json` prints.

        With `history`, each user's items in `data` are predicted from their events there. `by` names columns
        whose values are also measured apart. `options` are `report`, `memory_limit` and those for text files.
        """
        from headrace.recipes.evaluate.recipe import evaluate

        return evaluate(self, data, history=history, by=by, **options)

    def update(
        self,
        data: Any,
        *,
        items: Any = None,
        epochs: int | None = None,
        skip_old: bool = False,
        force: bool = False,
        **reading: Any,
    ) -> Recommender:
        """A new Recommender that has also learnt from `data`, the new rows only, as `headrace update` does.

        This one stays as it is. `reading` takes `memory_limit`, `preset` and Dataset's options for text
        files. Under torchrun every rank must call it.
        """
        from headrace.recipes.update.recipe import updated

        return updated(self, data, items=items, epochs=epochs, skip_old=skip_old, force=force, **reading)

    def save(
        self,
        folder: Location,
        *,
        overwrite: bool = False,
        metrics: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write a folder, which appears only when whole. `metrics`, or else its own, go in metrics.json.

        `folder` may be an fsspec URL, and `storage_options` are then what its file system needs.
        """
        save_with_report(self, located(folder, storage_options), overwrite=overwrite, metrics=metrics)

    @classmethod
    def load(
        cls,
        folder: Location,
        *,
        device: DeviceLike = None,
        allow_imports: bool = False,
        shard_tables: bool = False,
        memory_limit: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> Recommender:
        """`device` is by default this rank's GPU if there is one, else the CPU.

        `allow_imports`, `memory_limit` and `storage_options` are those of `Workflow.load`.
        `shard_tables` divides the model's embedding tables among the ranks, all of which must then call it.
        """
        place, folder = resolve_device(device), located(folder, storage_options)
        saved = load_recommender(
            folder, allow_imports, memory_limit, shard_on=place if shard_tables else None
        )
        recommender = cls(saved.workflow, saved.model.to(place).eval())  # A subclass may take only these.
        recommender.metrics, recommender.catalogue = recommender.metrics or saved.metrics, saved.catalogue
        recommender.provenance, recommender.parts = saved.provenance, saved.parts
        return recommender

    def _with_items(self, table: Any, *, shares_model: bool) -> Recommender:
        other = copy.copy(self)
        if self.catalogue is not None and joins_items(self.workflow, self.catalogue):
            other.workflow, other.catalogue = with_joined_items(
                self.workflow, self.catalogue, rows_of(table), self._device() or CPU
            )
            return other
        items = self._items("with_items")
        check_is_whole(self.model, "with_items")
        with self._scoring() as device:
            parts = with_items(items, table, device, shares_model=shares_model)
        other.workflow, other.model, other.catalogue = parts
        other.metrics = self.metrics
        if (
            self.index is None
            or other.model is self.model
            or device != CPU
            or self.index.suits(other._items("with_items"))
        ):
            return other
        return other.with_index(recall=self.index.target)

    def _features(self) -> Schema:
        """The workflow's outputs that the model reads. Checked at each use: a workflow can be refitted."""
        outputs = self.workflow.output_schema
        if (features := declared_features(self._module())) is None:
            return Schema(column for column in outputs if Tags.TARGET not in column.tags)
        check_supplies(outputs, features, "the workflow's output")
        return features

    def _allowed(self, allow: Any, block: Any, where: Filters | None) -> Tensor | None:
        if allow is None and block is None and where is None:
            return None
        return self._items(FILTERING).filter.mask(allow, block, where)

    def _items(self, purpose: str) -> ModelItems:
        if family_of(self.model).recommends is None:
            raise HeadraceError(
                f"{purpose} is for models that recommend items, and {type(self._module()).__name__} gives "
                "one score for each row. Give it only the rows that you want scored."
            )
        return self._planner().items()

    def _planner(self) -> Planner:
        model, planner = self._module(), self._prepared
        if planner is None or not planner.holds_for(self.workflow, model, self.catalogue):
            planner = self._prepared = Planner(self.workflow, model, self.catalogue, self._features())
        return planner

    @contextmanager
    def _scoring(self) -> Iterator[torch.device]:
        device = self._device() or CPU
        with device_scope(device) if device != CPU else nullcontext(), evaluation_mode(self._module()):
            yield device

    def _module(self) -> nn.Module:
        """The wrapper's forward pass would wait for the other ranks."""
        module: nn.Module = (
            self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        )
        return module

    def _weight_versions(self) -> list[object]:
        counts = [None if each.is_inference() else each._version for each in self.model.parameters()]
        return [id(self.model), *counts]

    def _device(self) -> torch.device | None:
        return device_of(self.model)


def save_with_report(
    recommender: Recommender,
    folder: Location,
    *,
    overwrite: bool,
    metrics: Mapping[str, Any] | None = None,
    report: str | None = None,
) -> None:
    """`Recommender.save`, with the text of a `report.html` if there is one."""
    recommender._features()
    save_recommender(
        folder,
        recommender.workflow,
        recommender.model,
        recommender.metrics if metrics is None else metrics,
        overwrite=overwrite,
        report=report,
        catalogue=recommender.catalogue,
        provenance=recommender.provenance,
        parts=recommender.parts,
    )


def predict_arrays(
    recommender: Recommender,
    arrays: Mapping[str, pa.Array],
    rows: int,
    *,
    keep: Sequence[str] = (),
    states: States | None = None,
    top_k: int | None = None,
    exclude_seen: bool | None = None,
    allow: Any = None,
    block: Any = None,
    where: Filters | None = None,
) -> pa.Table:
    """`predict` for a server, which has its columns in Arrow and wants no warnings about a batch's rates.

    `states` take the place of those of the workflow's time ops.
    """
    options = PredictOptions.for_model(recommender._module(), keep, top_k, exclude_seen)
    allowed = recommender._allowed(allow, block, where)
    with recommender._scoring() as device, searching(recommender.index):
        predictor, arrays, rows = recommender._planner().for_arrays(dict(arrays), rows, options, device)
        return predictor.among(allowed).predict_arrays(arrays, rows, states or NO_STATES, warns=False)


def restocked(recommender: Recommender, table: Any) -> Recommender:
    """`with_items` for a server, which trains neither: where no weight changes, the two share one model."""
    return recommender._with_items(table, shares_model=True)


def items_of(recommender: Recommender, purpose: str) -> ModelItems:
    """Its items, for the rest of Headrace. A ranking model is refused in the name of `purpose`."""
    return recommender._items(purpose)
