"""A family of models: everything that training, prediction and saving need to know about one kind of model.

A `Family` bundles a `Task` (loss, metrics and default hyperparameters), a `Scorer` (the output columns), the
way to rebuild a saved model, and its capabilities. Other packages ask the family, and never a model's type.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.models.embedding_table import replace_rows, tables_of, tables_on
from headrace.models.next_item.items import ItemTable
from headrace.models.scoring import unwrapped
from headrace.schema import Schema
from headrace.table import Column
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.workflow import Workflow


@dataclass(frozen=True)
class Criterion:
    """The metric that decides early stopping. The metrics named in `plus` are added to it."""

    name: str
    higher_is_better: bool
    plus: tuple[str, ...] = ()

    def prefers(self, new: Metrics, old: Metrics) -> bool:
        ours, theirs = (sum(each[name] for name in (self.name, *self.plus)) for each in (new, old))
        return ours > theirs if self.higher_is_better else ours < theirs


class Measurer(Protocol):
    """What evaluation needs of a model. Every rank calls each method, in the same order."""

    @property
    def criterion(self) -> Criterion: ...

    def select(self, dataset: Dataset, where: str) -> Dataset:
        """The columns to load from a dataset that has rows, or a refusal that names it as `where`."""

    def evaluation_rows(self, dataset: Dataset) -> int:
        """The rows in a batch for `measure`."""

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        """The metrics of all ranks' batches, which hold `rows` rows together.

        `batches` are this rank's, and may be gone through more than once. Some may have no rows. The model
        is in evaluation mode, and gradients are off.
        """


class Task(Measurer, Protocol):
    """What the training loop needs of a model: its metrics, its loss and its default hyperparameters."""

    @property
    def loss_name(self) -> str:
        """What the history calls the training loss, after `train_`."""

    @property
    def head_weights(self) -> Sequence[float]: ...

    def default_hyperparameters(
        self, train: Dataset, choices: Choices, *, validated: bool
    ) -> Hyperparameters:
        """The settings for these rows. The loop then lays the `choices` over them."""

    def prepare(self, train: Dataset) -> None:
        """Give the model what it counts rather than learns. A resumed fit does not call it again."""

    def target_counts(self, batch: Batch) -> Tensor:
        """The targets of each head, as [heads], without a forward pass and without waiting for the device."""

    def losses(self, batch: Batch) -> Tensor:
        """Each head's loss summed over its targets, as [heads]. The batch may have no rows."""


@runtime_checkable
class ClosedFormTask(Measurer, Protocol):
    """The task of a model that is computed at once, without the training loop."""

    def fit(self, train: Dataset, valid: Dataset | None) -> Metrics:
        """Do all that `Trainer.fit` promises."""


class Scorer(Protocol):
    """Turns batches into columns of predictions. It is immutable, since threads share it."""

    schema: Schema
    """The columns that it makes."""

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int: ...

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        """Tensors with a row for each row. It should not wait for the device, and may get no rows."""

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        """The columns of `schema`, from those tensors for many batches end to end."""


class ScoreOptions(NamedTuple):
    """The options of a prediction with the model's defaults filled in, so that equal requests are equal."""

    top_k: int = 0
    exclude_seen: bool = False


class ItemModel(Protocol):
    """A model that recommends the items whose ids are in the column `item` of its `schema`."""

    item: str
    schema: Schema
    exclude_seen: bool

    def top_k(
        self, batch: Batch, k: int, *, exclude_seen: bool | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's best ids among the mask `allowed`, and their scores. A short row ends in ids of -1."""

    def grow(self, schema: Schema) -> None:
        """Make room for the ids that `schema` has gained."""


class HoldsItemTable(Protocol):
    """The part of a model that holds the encoded features of its items, with a row for each id."""

    table_schema: Schema

    def columns(self) -> dict[str, Tensor]: ...

    def grow(self, cardinality: int, table: ItemTable | None) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Recommends:
    """What filters, vectors, `similar_items` and `with_items` need to know of a family of ItemModels.

    Attributes:
        bias_columns: If the models have `item_vectors()` and `query_vectors(batch)`, how many numbers at the
            end of an item's vector are no part of its direction. None if they have no vectors.
        boosts_seen: Whether a model adds something to the dot products of a row's own items.
        similar_items: From the model, some ids, k and a mask of allowed ids, the ids and scores of the most
            similar other items. By default they are found by the cosine of the directions.
        item_features: The part of a model that holds its item table, if it can take one.
        query_module: For export, a module that maps a Batch to its "query" vectors and any boosts, by name.
    """

    bias_columns: int | None = None
    boosts_seen: Callable[[Any], bool] = lambda model: False
    similar_items: Callable[[Any, Tensor, int, Tensor], tuple[Tensor, Tensor]] | None = None
    item_features: Callable[[Any], HoldsItemTable | None] = lambda model: None
    query_module: Callable[[Any], nn.Module] | None = None

    def features_of(self, model: nn.Module) -> HoldsItemTable | None:
        """That part, if this model was given an item table."""
        held = self.item_features(model)
        return held if held is not None and held.table_schema else None


def _no_score_options(model: nn.Module, top_k: int | None, exclude_seen: bool | None) -> ScoreOptions:
    if top_k is not None or exclude_seen:
        raise HeadraceError(
            "top_k (--top-k) and exclude_seen (--exclude-seen) are for models that recommend items, and "
            f"{type(model).__name__} gives one score for each row. Leave them out."
        )
    return ScoreOptions()


def _from_saved(model_class: Any, features: Schema, arguments: Mapping[str, Any]) -> nn.Module:
    with tables_on("meta"):  # A table may take most of the memory, so it is not made only to be replaced.
        model: nn.Module = model_class.from_saved(features, arguments)
    return model


def _copy_weights(model: nn.Module, mapped: Mapping[str, Tensor], leave_tables_mapped: bool) -> None:
    for name, table in tables_of(model).items():
        if (blank := model.get_parameter(name)).is_meta:
            # Copying a tensor into itself reads nothing. One that does not suit is left for the load to name.
            stays = leave_tables_mapped and name in mapped and mapped[name].shape == blank.shape
            rows = mapped[name].to(blank.dtype) if stays else torch.empty(blank.shape, dtype=blank.dtype)
            replace_rows(table, rows)
    model.load_state_dict(mapped)


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """One kind of model, as an entry of `headrace.tasks.registry`.

    Attributes:
        name: A short name, unique among the families.
        base_class: Its instances belong to the family, unless a subclass has a family of its own.
        task: Makes the Task from the model, its device and the Trainer's `evaluation`, which it may refuse.
        scorer: Makes the Scorer from the workflow, the model, the model's features and the options.
        score_options: Fills in or refuses a caller's `top_k` and `exclude_seen`. By default it refuses both.
        recommends: What else a family has whose models recommend items, and None for any other.
        output_name: What the rows of a prediction are, as in "Wrote 1,000 scores".
        saved_classes: The classes that can be saved, by the name under which they are. Each has `schema`
            and `saved_arguments()`. A renamed class keeps its old name here, after the current one.
        rebuild: Makes a model without learnt weights from its class, features and saved arguments. By
            default it calls the class's `from_saved(features, arguments)`.
        load_weights: Fills a rebuilt model from tensors that are views of a file. If the last argument is
            true, the tables are about to be sharded, and stay views so that no rank holds all of one.
        untrained_ids: For each column whose vocabulary may hold ids that training never saw, a mask of them.
        held_data: By description, the tensors of a model that are the user's data, and so not learnt.
        takes_missing_values: Whether the models read NaN in a continuous feature as a missing value.
        can_capture: Whether a training step of the model can be replayed as a CUDA graph.
        can_shard: Whether the models keep their ids in EmbeddingTables, which can be divided among ranks.
        export_formats: The formats that the models can be exported to.
    """

    name: str
    base_class: type[nn.Module]
    task: Callable[[Any, torch.device, object], Task | ClosedFormTask]
    scorer: Callable[[Workflow, Any, Schema, ScoreOptions], Scorer]
    score_options: Callable[[Any, int | None, bool | None], ScoreOptions] = _no_score_options
    recommends: Recommends | None = None
    output_name: str = "scores"
    saved_classes: Mapping[str, type[nn.Module]] = field(default_factory=dict)
    rebuild: Callable[[Any, Schema, Mapping[str, Any]], nn.Module] = _from_saved
    load_weights: Callable[[Any, Mapping[str, Tensor], bool], None] = _copy_weights
    untrained_ids: Callable[[Any], Mapping[str, Tensor]] = lambda model: {}
    held_data: Callable[[Any], Mapping[str, Tensor]] = lambda model: {}
    takes_missing_values: bool = False
    can_capture: Callable[[Any], bool] = lambda model: False
    can_shard: bool = False
    export_formats: tuple[str, ...] = ()

    def saved_name(self, model: nn.Module) -> str:
        """The name under which the model is saved. A subclass is refused, since it could not be rebuilt."""
        model_class = type(unwrapped(model))
        for name, saved_class in self.saved_classes.items():
            if model_class is saved_class:
                return name
        raise HeadraceError(
            f"{model_class.__name__} is not one of Headrace's models, so it could not be rebuilt from a "
            "folder. Save the workflow with workflow.save, and the model's state_dict yourself."
        )

    def saved_arguments(self, model: nn.Module) -> dict[str, Any]:
        """What `blank_model` needs besides the features, as JSON."""
        describe: Any = unwrapped(model).saved_arguments
        return dict(describe())

    def known_arguments(self, model: nn.Module) -> dict[str, Any]:
        """The same, to compare two models by. It is empty for a model that cannot describe itself."""
        if hasattr(unwrapped(model), "saved_arguments"):
            with suppress(HeadraceError):
                return self.saved_arguments(model)
        return {}

    def config_of(self, model: nn.Module) -> object:
        """The `config` of a model whose class can be saved, else None. Its repr is in stored digests."""
        model = unwrapped(model)
        return getattr(model, "config", None) if type(model) in self.saved_classes.values() else None

    def blank_model(self, saved_name: str, features: Schema, arguments: Mapping[str, Any]) -> nn.Module:
        """A model that is ready for `load_weights`."""
        return self.rebuild(self.saved_classes[saved_name], features, arguments)
