"""The registry of model families: which `Family` a model, or a saved model's name, belongs to.

>>> from torch import nn
>>> family_of(nn.Linear(2, 1)).name
'custom'
>>> family_saved_as("DLRM").name
'ranking'
"""

from torch import nn

from headrace.errors import HeadraceError
from headrace.models.scoring import unwrapped
from headrace.tasks.baselines import BASELINE
from headrace.tasks.family import Family
from headrace.tasks.multi_task import MULTI_TASK
from headrace.tasks.next_item import NEXT_ITEM
from headrace.tasks.ranking import CUSTOM, RANKING
from headrace.tasks.two_stage.family import TWO_STAGE
from headrace.tasks.two_tower import TWO_TOWER

_BY_CLASS: dict[type, Family] = {
    family.base_class: family
    for family in (RANKING, MULTI_TASK, NEXT_ITEM, TWO_TOWER, BASELINE, TWO_STAGE, CUSTOM)
}


def register(family: Family) -> None:
    """Add a family. Its name, base class and saved names must all be new."""
    for other in families():
        if (
            other.name == family.name
            or other.base_class is family.base_class
            or other.saved_classes.keys() & family.saved_classes.keys()
        ):
            raise HeadraceError(
                f"The family {family.name!r} shares its name, its base class or a saved name with the "
                f"registered family {other.name!r}. Give it ones of its own."
            )
    _BY_CLASS[family.base_class] = family


def unregister(family: Family) -> None:
    del _BY_CLASS[family.base_class]


def families() -> tuple[Family, ...]:
    return tuple(_BY_CLASS.values())


def family_of(model: nn.Module) -> Family:
    """The family of the model's nearest registered class. Wrappers for DDP and compiling do not count."""
    return next(_BY_CLASS[each] for each in type(unwrapped(model)).__mro__ if each in _BY_CLASS)


def family_saved_as(saved_name: str) -> Family | None:
    """The family that rebuilds models saved under this name, if any is registered."""
    return next((family for family in families() if saved_name in family.saved_classes), None)
