"""Advancing a fitted workflow over new rows, for a model that has already been trained on its output.

`partial_fit` extends every statistic, so a mean or a bin's edge would move under the model's weights. Here
only what is held for each key follows the data: vocabularies, statistics by key, and each key's past.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from headrace.dataset import Dataset, lazy_table_of
from headrace.dataset.dataset import with_hidden
from headrace.ops import Categorify
from headrace.ops.by_key import ByKeyOp
from headrace.ops.mixins.partial_fit import Extendable
from headrace.ops.temporal import TemporalOp
from headrace.schema import Schema
from headrace.workflow.facts import plan_facts
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.fitting import fit_states
from headrace.workflow.input_types import types_after_partial_fit
from headrace.workflow.plan import Step
from headrace.workflow.stages import Stages
from headrace.workflow.temporal import states_for
from headrace.workflow.workflow import Workflow, fitted_graph_of, with_states

_log = logging.getLogger(__name__)


class Advanced(NamedTuple):
    """Two copies of a workflow. In both, new values have ids, and no id has moved.

    `for_training` has no other statistic of the new rows, so it encodes them without their own labels.
    `after` has, and is the one for the rows that come later.
    """

    for_training: Workflow
    after: Workflow


def advance(workflow: Workflow, rows: Dataset) -> Advanced:
    """The workflow itself stays as it is. Under torchrun every rank calls this.

    >>> import pyarrow as pa
    >>> from headrace import ops
    >>> graph = (["shop"] >> ops.Categorify()) + (["price"] >> ops.NormalizeMinMax())
    >>> workflow = Workflow(graph).fit(pa.table({"shop": ["a", "b"], "price": [0.0, 10.0]}))
    >>> today = pa.table({"shop": ["c"], "price": [20.0]})
    >>> advance(workflow, Dataset(today)).after.transform(today).to_pydict()
    {'shop': [5], 'price': [2.0]}
    """
    grown = with_new_ids(workflow, rows)
    fitted = fitted_graph_of(grown)
    # Saved events of the very time at which the new ones begin are earlier ones too, and not the same again.
    return Advanced(with_states(fitted, states_for(fitted, "new")), _with_new_statistics(grown, rows))


def with_new_ids(workflow: Workflow, rows: Dataset) -> Workflow:
    """A copy in which only the vocabularies have grown."""
    steps = [step for step in _fitted_steps(workflow) if isinstance(step.op, Categorify)]
    if fixed := [step for step in steps if isinstance(step.op, Categorify) and step.op.single_table]:
        _log.warning(
            "%r is in a Categorify with single_table=True, whose ids cannot grow. New values stay unseen.",
            fixed[0].key[1][0],
        )
    return _extended(workflow, rows, [step for step in steps if step not in fixed])


def _with_new_statistics(workflow: Workflow, rows: Dataset) -> Workflow:
    steps = [step for step in _fitted_steps(workflow) if isinstance(step.op, ByKeyOp | TemporalOp)]
    return _extended(workflow, rows, steps)


def _fitted_steps(workflow: Workflow) -> list[Step]:
    return fitted_graph_of(workflow).plan_for(workflow.input_schema).fitted_steps


def _extended(workflow: Workflow, rows: Dataset, steps: Sequence[Step]) -> Workflow:
    fitted = fitted_graph_of(workflow)
    earlier = {
        step.key: step.state
        for step in steps
        if isinstance(step.op, TemporalOp)
        or (isinstance(step.op, Extendable) and step.op.can_extend(step.state))
    }
    if not earlier:
        return with_states(fitted, {})
    table = fitted.as_fitted(lazy_table_of(with_hidden(rows)))
    table = table.noting(partial(plan_facts, steps))
    fixed = {key: state for key, state in fitted.states.items() if key not in earlier}
    states, plan = fit_states(fitted.graph, fitted.inputs_for(table.schema), Stages(table), fixed, earlier)
    inputs = types_after_partial_fit(workflow.input_schema, plan)
    # One day of 0 and 1 must not stop the next day's yes and no from being read.
    flags = {each.name: each for each in workflow.input_schema if each.dtype == pa.bool_()}
    inputs = Schema(flags.get(each.name, each) for each in inputs)
    return with_states(
        FittedGraph(fitted.graph, inputs, earlier | states, fitted.text_settings, fitted.captured), {}
    )
