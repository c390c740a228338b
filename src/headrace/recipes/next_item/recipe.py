"""The whole job once the events are split: choose a model, train it, and measure it beside popularity."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import HeadraceError
from headrace.models import NextItem
from headrace.models.catalogue import Catalogue
from headrace.recipes.next_item.item_table import RawItemTable
from headrace.recipes.next_item.protocols import fit_over_windows, mean_of, popularity_baseline
from headrace.recipes.next_item.splits import EventSplits, TimeSplits
from headrace.recipes.roles import ColumnRole
from headrace.runtime.device import CPU
from headrace.tasks.next_item_defaults import Amount, default_arguments
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer

# What each of these bodies was made for. The others are causal.
_OBJECTIVES = {"bert": "masked", "xlnet": "permutation"}


@dataclass(frozen=True)
class Built:
    """An untrained model, and the roles of the columns beside the item."""

    model: NextItem
    roles: list[ColumnRole]
    amount: Amount


def build_model(
    splits: EventSplits | TimeSplits,
    chosen: Mapping[str, Any],
    *,
    budget: int,
    items: RawItemTable | None = None,
    seed: int = 0,
) -> Built:
    """`chosen` has arguments of NextItem, to lay over those that suit the data. None leaves one as it is."""
    features = splits.features
    parts = [splits.train] if isinstance(splits, EventSplits) else list(splits.windows.values())[:-1]
    schema, item = features.workflow.output_schema, features.columns.item
    catalogue = Catalogue(features.workflow, item)
    amount = Amount(sum(part.num_rows for part in parts), features.events, len(catalogue))
    arguments = default_arguments(amount, parts[0].device, budget)
    arguments["objective"] = _OBJECTIVES.get(chosen.get("body", ""), "causal")
    arguments |= {name: value for name, value in chosen.items() if value is not None}
    if amount.events == amount.sessions:
        raise HeadraceError(
            "Once the held-out events are taken, no training session has two events, so there is nothing "
            "to learn. Give longer sessions, or hold out other files with --valid and --test."
        )
    table, roles = None, features.roles
    if items is not None:
        table, item_roles = items.encoded(catalogue, features.columns.roles)
        roles = [*roles, *item_roles]
    with seeded(seed, CPU):
        model = NextItem(schema.select(features.columns.inputs), item=item, item_table=table, **arguments)
    return Built(model, roles, amount)


def train_model(
    splits: EventSplits | TimeSplits, trainer: Trainer, *, resume: bool = False
) -> dict[str, Any]:
    """What metrics.json holds. Of windows, the last is "test", and "valid" is the mean of those before it."""
    if isinstance(splits, EventSplits):
        valid = trainer.fit(splits.train, valid=splits.valid, resume=resume)
        parts = {"valid": splits.valid, "test": splits.test}
        popularity = {name: popularity_baseline(trainer, part) for name, part in parts.items()}
        return {"valid": valid, "test": trainer.evaluate(splits.test), "popularity": popularity}

    def summary(windows: list[dict[str, float]]) -> dict[str, Any]:
        each = dict(zip(list(splits.windows)[1:], windows, strict=True))
        return {
            "valid": mean_of(windows[:-1]),
            "test": windows[-1],
            "mean": mean_of(windows),
            "windows": each,
        }

    results = fit_over_windows(trainer, splits.windows, resume=resume)
    return summary(results.windows) | {"popularity": summary(results.popularity)}
