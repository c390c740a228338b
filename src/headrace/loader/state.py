"""A loader's place in the data, and its saved form."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from headrace.errors import HeadraceError, whole_number
from headrace.loader.schedule import Phase, schedule_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class OrderSettings:
    """The settings that, with the shuffle window, fix the order of every epoch. A saved state holds them."""

    data: str
    num_rows: int
    shuffle: bool
    seed: int
    drop_last: bool
    cache: bool


class Position(NamedTuple):
    """How far a loader has come: its epoch, and the steps taken in that epoch so far."""

    epoch: int = 0
    phases: tuple[Phase, ...] = ()

    def continued_by(self, world_size: int, batch_size: int) -> tuple[Phase, ...]:
        """The phases, with one at the end that has these sizes."""
        if self.phases and self.phases[-1][:2] == (world_size, batch_size):
            return self.phases
        return (*self.phases, Phase(world_size, batch_size, 0))


def saved_state(settings: OrderSettings, window_rows: int, position: Position) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        **asdict(settings),
        "shuffle_window": window_rows,
        "epoch": position.epoch,
        "phases": [list(phase) for phase in position.phases],
    }


def loaded_state(
    state: Mapping[str, Any], settings: OrderSettings, in_version_1: Callable[[], str]
) -> tuple[int, Position]:
    """The window and position of a state that was saved with the same settings."""
    try:
        if state["format"] > FORMAT_VERSION:
            raise HeadraceError(
                "The loader state was saved by a newer Headrace. Upgrade Headrace to load it."
            )
        saved = OrderSettings(*(state[field.name] for field in fields(OrderSettings)))
        window_rows = whole_number("The state's shuffle_window", state["shuffle_window"], minimum=1)
        phases = tuple(
            Phase(*(whole_number("A phase of the state", number, minimum=1) for number in phase))
            for phase in state["phases"]
        )
        position = Position(whole_number("The state's epoch", state["epoch"], minimum=0), phases)
    except (KeyError, TypeError) as error:
        raise HeadraceError(
            f"This is not a loader state ({error!r}). Pass what state_dict() returned."
        ) from error

    if saved.data != settings.data and saved.data == in_version_1():
        saved = replace(saved, data=settings.data)
    if (saved.data, saved.num_rows) != (settings.data, settings.num_rows):
        raise HeadraceError(
            f"The loader state was saved over other data ({saved.num_rows:,} rows then, "
            f"{settings.num_rows:,} now), "
            "so its position means nothing here. Use the same files or the same version of a table, "
            "or start afresh with set_epoch()."
        )
    for name, value in asdict(saved).items():
        if value != getattr(settings, name):
            raise HeadraceError(
                f"The loader state was saved with {name}={value}, but this loader has "
                f"{name}={getattr(settings, name)}. Make the loader with {name}={value}."
            )
    for count, phase in enumerate(phases, 1):
        if phase.steps_done > schedule_of(phases[:count], saved.num_rows, saved.drop_last).steps:
            raise HeadraceError(
                "The loader state has more steps than its epoch. Pass what state_dict() returned."
            )
    return window_rows, position
