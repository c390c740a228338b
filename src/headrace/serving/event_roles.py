"""What the raw columns of a model that recommends items are for, as its workflow shows.

The workflow is asked, and not the record of a recipe, since a model may have been built by hand.
"""

from dataclasses import dataclass

from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.ops import Groupby
from headrace.ops.base import KeyedOp, RowOp
from headrace.workflow import fitted_graph_of
from headrace.workflow.plan import Step, Value, steps_behind, values_behind


@dataclass(frozen=True)
class EventRoles:
    """The raw columns of an event.

    Attributes:
        names: All that the model needs, apart from `user`.
        item: The item's id.
        user: The user or session by which the workflow groups events. None if it takes whole lists.
        times: What orders a user's events.
        context: Those that the model reads once for a user, and not once for each event.
        reads_user: Whether the user's id may change the answer.
        reads_times: Whether the times do more than order the events.
        result_key: The column of a prediction that has the user's id.
        can_batch: Whether users' events can share a call without affecting each other.
    """

    names: tuple[str, ...]
    item: str
    user: str | None = None
    times: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    reads_user: bool = False
    reads_times: bool = False
    result_key: str | None = None
    can_batch: bool = True

    @property
    def required(self) -> list[str]:
        """The columns that some event of a request must have, if only as null."""
        return [name for name in self.names if name not in self.context]

    @classmethod
    def of(cls, recommender: Recommender) -> "EventRoles":
        items, raw = items_of(recommender, "Recommending"), recommender.workflow.input_schema
        plan = fitted_graph_of(recommender.workflow).plan_for(raw)
        features = [plan.outputs[name] for name in items.model.schema.names]
        in_use = values_behind(features)
        stage_ends = [step for step in steps_behind(features, in_use) if step.ends_stage]
        item = _raw_behind([plan.outputs[items.model.item]])[0]
        of_events = _raw_behind([each for each in features if each.schema.is_list])
        read = _raw_behind(features)
        names = plan.needs(items.model.schema.names)
        grouping = next((step for step in stage_ends if isinstance(step.op, Groupby)), None)
        if grouping is None or not isinstance(grouping.op, Groupby):
            context = tuple(name for name in names if not raw[name].is_list)
            return cls(tuple(names), item, context=context, can_batch=not stage_ends)
        inputs = {value.name: value for value in grouping.inputs}
        key, *other_keys = (inputs[name] for name in grouping.op.keys())  # noqa: SIM118
        user = _raw_behind([key])[0]
        times = _raw_behind([inputs[name] for name in grouping.op.sort_cols or ()])
        result_key = next((name for name, each in plan.outputs.items() if _is_raw(each, user)), None)
        can_batch = (
            _is_raw(key, user)
            and result_key is not None
            and not other_keys
            and all(_keeps_users_apart(step, user) for step in stage_ends)
        )
        return cls(
            tuple(name for name in names if name != user),
            item,
            user,
            tuple(times),
            tuple(name for name in read if name not in (*of_events, *times, user)),
            user in read or not can_batch,
            any(name in read for name in times),
            result_key,
            can_batch,
        )


def _raw_behind(values: list[Value]) -> list[str]:
    """The raw columns that these values are made of, less those that only group, order or filter rows."""
    found: list[str] = []
    for value in values:
        origin = value.origin
        if origin.step is None:
            found.append(origin.name)
        else:
            is_aggregate = isinstance(origin.step.op, Groupby)
            found += _raw_behind(list(origin.sources[-1:] if is_aggregate else origin.sources))
    return list(dict.fromkeys(found))


def _is_raw(value: Value, name: str) -> bool:
    return value.origin.step is None and value.origin.name == name


def _keeps_users_apart(step: Step, user: str) -> bool:
    if isinstance(step.op, KeyedOp):
        return any(_is_raw(value, user) for value in step.inputs if value.name in step.op.keys())  # noqa: SIM118
    return isinstance(step.op, RowOp)
