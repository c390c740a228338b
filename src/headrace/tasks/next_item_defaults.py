"""The size of the model and the settings of its fit, from the amount of training data."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from headrace.models import NextItemHead
from headrace.tasks.hyperparameters import Choices, Hyperparameters

_WIDTH = {"cpu": 128, "cuda": 256}
_NARROWEST = 16
# The item vectors, with their gradient, AdamW's moments and two copies, must fit the budget.
_BYTES_PER_WEIGHT = 6 * 4
_EVENTS_FOR_TWO_LAYERS = 500_000
# On a CPU the softmax is nearly all the work.
_MAX_ITEMS_IN_FULL_ON_CPU, _SAMPLES_ON_CPU = 16_384, 4096

_MIN_EPOCHS, _MAX_EPOCHS = 2, 50
# With nothing to say when overfitting starts, stop well before it usually does.
_MAX_EPOCHS_UNCHECKED = 20
# More epochs are allowed until this many events have been seen, and more still while they are cheap.
_EVENTS_WORTH_SEEING = {"cpu": 20_000_000, "cuda": 500_000_000}
_MAX_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU = 25, 4_000_000
_MIN_STEP_EVENTS, _MAX_STEP_EVENTS = 128, 32_768
_BYTES_PER_STEP_EVENT = 65_536
_EVENTS_BETWEEN_CHECKS = 20_000_000
_AVERAGED_EPOCHS, _AVERAGED_SHARE = 3, 0.12
# A small dataset has short epochs and noisy validation, so its patience is counted in steps.
_PATIENCE, _PATIENT_STEPS = 5, 200


@dataclass(frozen=True)
class Amount:
    """Of training data."""

    sessions: int
    events: int
    items: int


def default_arguments(amount: Amount, device: torch.device, budget: int) -> dict[str, Any]:
    """For NextItem, within `budget` bytes of the device."""
    width = _WIDTH[device.type]
    while width > _NARROWEST and amount.items * width * _BYTES_PER_WEIGHT > budget:
        width //= 2
    is_sampled = device.type == "cpu" and amount.items > _MAX_ITEMS_IN_FULL_ON_CPU
    sampling: dict[str, Any] = {"softmax": "sampled", "samples": _SAMPLES_ON_CPU} if is_sampled else {}
    mean_length = amount.events / amount.sessions
    return {
        "width": width,
        "layers": 1 if amount.events < _EVENTS_FOR_TWO_LAYERS else 2,
        "attention_heads": 2,
        "max_length": 50 if mean_length < 30 else 100 if mean_length < 100 else 200,
        "dropout": _dropout(amount.events, width),
        "heads": [NextItemHead(cosine=True, temperature=0.1, label_smoothing=0.2, **sampling)],
    }


def default_plan(
    amount: Amount, choices: Choices, device: torch.device, budget: int, *, validated: bool
) -> Hyperparameters:
    events = amount.events
    epochs = choices.epochs or min(
        _affordable_epochs(events, device), _MAX_EPOCHS if validated else _MAX_EPOCHS_UNCHECKED
    )
    # The square root shares growth between larger batches and more steps.
    step_events = min(_MAX_STEP_EVENTS, budget // _BYTES_PER_STEP_EVENT)
    step_events = max(_MIN_STEP_EVENTS, min(step_events, round(5 * math.sqrt(events))))
    batch_size = choices.batch_size or 2 ** max(0, round(math.log2(step_events * amount.sessions / events)))
    steps = math.ceil(amount.sessions / batch_size)
    averaged_steps = min(_AVERAGED_EPOCHS, _AVERAGED_SHARE * epochs) * steps
    return Hyperparameters(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=0.002,
        table_learning_rate=0.1,
        weight_decay=0.1,
        decays_vectors=False,
        betas=(0.9, 0.98),
        average_decay=1 - 1 / max(1, averaged_steps),
        patience=max(_PATIENCE, _PATIENT_STEPS // steps),
        most_checks_per_epoch=min(4, 1 + events // _EVENTS_BETWEEN_CHECKS),
    )


def _dropout(events: int, width: int) -> float:
    """It helps while the model could memorise its data."""
    return round(min(0.5 if width > 128 else 0.4, max(0.1, 0.25 * (7.15 - math.log10(events)))), 1)


def _affordable_epochs(events: int, device: torch.device) -> int:
    epochs = _EVENTS_WORTH_SEEING[device.type] // events
    if device.type == "cpu":
        epochs = min(epochs, max(_MAX_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU // events))
    return max(_MIN_EPOCHS, epochs)
