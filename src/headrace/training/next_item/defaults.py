"""The size of the model and the settings of its fit, from the amount of training data."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from headrace.models import NextItemHead
from headrace.runtime.memory import budget_for
from headrace.runtime.ranks import on_every_rank
from headrace.training.plan import Choices, Plan

_WIDTH = {"cpu": 128, "cuda": 256}
_NARROWEST = 16
# The item vectors, with their gradient, AdamW's moments and two copies, must fit the budget.
_BYTES_PER_WEIGHT = 6 * 4
_EVENTS_FOR_TWO_LAYERS = 500_000
# On a CPU the softmax is nearly all the work.
_MOST_ITEMS_IN_FULL_ON_CPU, _SAMPLES_ON_CPU = 16_384, 4096

_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 100
# With nothing to say when overfitting starts, stop well before it usually does.
_MOST_EPOCHS_UNCHECKED = 20
# More epochs are allowed until this many events have been seen, and more still while they are cheap.
_EVENTS_WORTH_SEEING = {"cpu": 20_000_000, "cuda": 500_000_000}
_MOST_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU = 25, 4_000_000
_FEWEST_STEP_EVENTS, _MOST_STEP_EVENTS = 128, 32_768
_BYTES_PER_STEP_EVENT = 65_536
_EVENTS_BETWEEN_CHECKS = 20_000_000
_AVERAGED_EPOCHS, _AVERAGED_SHARE = 3, 0.08


@dataclass(frozen=True)
class Amount:
    """Of training data."""

    sessions: int
    events: int
    items: int


def default_arguments(amount: Amount, device: torch.device, memory_limit: int | None) -> dict[str, Any]:
    """For NextItem."""
    width, memory = _WIDTH[device.type], _memory(device, memory_limit)
    while width > _NARROWEST and amount.items * width * _BYTES_PER_WEIGHT > memory:
        width //= 2
    is_sampled = device.type == "cpu" and amount.items > _MOST_ITEMS_IN_FULL_ON_CPU
    sampling: dict[str, Any] = {"softmax": "sampled", "samples": _SAMPLES_ON_CPU} if is_sampled else {}
    mean_length = amount.events / amount.sessions
    return {
        "width": width,
        "layers": 1 if amount.events < _EVENTS_FOR_TWO_LAYERS else 2,
        "attention_heads": 2,
        "max_length": 50 if mean_length < 30 else 100 if mean_length < 100 else 200,
        # It helps while the model could memorise its data: 0.5 up to about 200,000 events, 0.1 from 6M.
        "dropout": round(min(0.5, max(0.1, 0.25 * (7.15 - math.log10(amount.events)))), 1),
        "heads": [NextItemHead(cosine=True, temperature=0.1, label_smoothing=0.2, **sampling)],
    }


def default_plan(
    amount: Amount, choices: Choices, device: torch.device, memory_limit: int | None, *, validated: bool
) -> Plan:
    events = amount.events
    epochs = choices.epochs or min(
        _affordable_epochs(events, device), _MOST_EPOCHS if validated else _MOST_EPOCHS_UNCHECKED
    )
    # The square root shares growth between larger batches and more steps.
    step_events = min(_MOST_STEP_EVENTS, _memory(device, memory_limit) // _BYTES_PER_STEP_EVENT)
    step_events = max(_FEWEST_STEP_EVENTS, min(step_events, round(5 * math.sqrt(events))))
    batch_size = choices.batch_size or 2 ** max(0, round(math.log2(step_events * amount.sessions / events)))
    averaged_steps = min(_AVERAGED_EPOCHS, _AVERAGED_SHARE * epochs) * amount.sessions / batch_size
    return Plan(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=0.002,
        table_learning_rate=0.1,
        weight_decay=0.01,
        decays_vectors=False,
        betas=(0.9, 0.98),
        average_decay=1 - 1 / max(1, averaged_steps),
        patience=5,
        most_checks_per_epoch=min(4, 1 + events // _EVENTS_BETWEEN_CHECKS),
    )


def _affordable_epochs(events: int, device: torch.device) -> int:
    epochs = _EVENTS_WORTH_SEEING[device.type] // events
    if device.type == "cpu":
        epochs = min(epochs, max(_MOST_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU // events))
    return max(_FEWEST_EPOCHS, epochs)


def _memory(device: torch.device, memory_limit: int | None) -> int:
    """The least budget of any rank, as a power of two: small changes in free memory then change nothing."""
    least = min(on_every_rank(lambda: budget_for(device, memory_limit).device))
    return 1 << (max(1, least).bit_length() - 1)
