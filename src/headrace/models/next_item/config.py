"""NextItem's arguments, checked, and in the form in which they are saved."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

from headrace.errors import HeadraceError, whole_number

OBJECTIVES = ("causal", "masked", "permutation", "replaced")
# Stored digests hold the fields and the repr of heads from before there were these options.
_STORED_IF_SET = ("repeats", "popularity_prior", "session_mean", "cold_start", "sparse")


@dataclass(frozen=True, kw_only=True)
class NextItemHead:
    """Scores every item by its own input vector, and learns by cross-entropy.

    Args:
        weight: Its share of the loss.
        cosine: Score by the cosine of session and item, and not by their dot product.
        temperature: Scores are divided by it. By default 0.1 with `cosine`, else 1.
        label_smoothing: The share of each target that is spread over all items.
        softmax: "full", "sampled", or "auto", which samples in catalogues of over 200,000 items.
        samples: The items drawn in each step of a sampled softmax.
        repeats: Learn a boost for the items of a session's latest so many events. 0 turns it off.
        popularity_prior: This times the log of an item's training events is added to its score.
        session_mean: In prediction, the query's direction gets this times that of the mean of the session's
            latest items. Training does not use it.
        cold_start: Prepare for items without training events. They are never negatives, and they are scored
            by their features in the item table, on which training makes the model rely.
        sparse: Under a sampled softmax, give the items' vectors sparse gradients, so that a step touches only
            the rows that it uses. The Trainer then trains them at its `table_learning_rate`.
    """

    weight: float = 1.0
    cosine: bool = True
    temperature: float | None = None
    label_smoothing: float = 0.2
    softmax: str = "auto"
    samples: int = 8192
    repeats: int = 0
    popularity_prior: float = 0.0
    session_mean: float = 0.0
    cold_start: bool = False
    sparse: bool = False

    def __post_init__(self) -> None:
        _check_number("A head's weight", self.weight)
        if self.temperature is not None:
            _check_number("temperature", self.temperature, may_be_zero=False)
        _check_number("label_smoothing", self.label_smoothing, below=1)
        _check_choice("softmax", self.softmax, ("auto", "full", "sampled"))
        object.__setattr__(self, "samples", whole_number("samples", self.samples, minimum=1))
        object.__setattr__(self, "repeats", whole_number("repeats", self.repeats, minimum=0))
        _check_number("popularity_prior", self.popularity_prior)
        _check_number("session_mean", self.session_mean)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in _stored_fields(self).items())
        return f"{type(self).__qualname__}({shown})"

    @property
    def scale(self) -> float:
        return 1 / (self.temperature or (0.1 if self.cosine else 1.0))


@dataclass(frozen=True)
class LabelHead:
    """A head that predicts `column`, one value for each session. `weight` is its share of the loss."""

    column: str
    _: KW_ONLY
    weight: float = 1.0

    def __post_init__(self) -> None:
        _check_number("A head's weight", self.weight)


class BinaryHead(LabelHead):
    """Predicts `column`, a 0 or 1 for each session, from the whole session. A null label is skipped."""


class RegressionHead(LabelHead):
    """Predicts `column`, a number for each session, by squared error. A null label is skipped."""


Head = NextItemHead | LabelHead
_HEADS: dict[str, type[Head]] = {"item": NextItemHead, "binary": BinaryHead, "regression": RegressionHead}


@dataclass(frozen=True)
class NextItemConfig:
    """NextItem's arguments.

    `body` is a name, a Hugging Face configuration as a dict, or None for a user's own module.
    """

    item: str
    width: int
    max_length: int
    body: str | Mapping[str, Any] | None
    layers: int
    attention_heads: int
    dropout: float
    objective: str
    mask_probability: float
    heads: tuple[Head, ...]
    merge: str

    def __post_init__(self) -> None:
        for name, minimum in (("width", 1), ("max_length", 2), ("layers", 1), ("attention_heads", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum=minimum))
        _check_number("dropout", self.dropout, below=1)
        _check_number("mask_probability", self.mask_probability, below=1, may_be_zero=False)
        _check_choice("objective", self.objective, OBJECTIVES)
        _check_choice("merge", self.merge, ("concat", "sum"))

    @property
    def inner_dropout(self) -> float:
        return 0.4 * self.dropout

    @property
    def item_head(self) -> NextItemHead:
        return next(head for head in self.heads if isinstance(head, NextItemHead))

    @property
    def label_heads(self) -> list[LabelHead]:
        return [head for head in self.heads if isinstance(head, LabelHead)]

    def to_json(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in _HEADS.items()}
        heads = [{"kind": kinds[type(head)], **_stored_fields(head)} for head in self.heads]
        return asdict(self) | {"heads": heads}


def _stored_fields(head: Head) -> dict[str, Any]:
    return {name: value for name, value in asdict(head).items() if value or name not in _STORED_IF_SET}


def heads_from_json(saved: Sequence[Mapping[str, Any]]) -> list[Head]:
    return [_HEADS[head["kind"]](**{key: head[key] for key in head if key != "kind"}) for head in saved]


def checked_heads(heads: Sequence[Head] | None) -> tuple[Head, ...]:
    """The next-item head first, and then the others in their order."""
    if heads is None:
        return (NextItemHead(),)
    if not isinstance(heads, Sequence) or any(type(head) not in _HEADS.values() for head in heads):
        raise HeadraceError(
            f"heads must be a list of NextItemHead, BinaryHead and RegressionHead objects, not {heads!r}."
        )
    labelled = [head for head in heads if isinstance(head, LabelHead)]
    if len(heads) - len(labelled) != 1:
        raise HeadraceError("heads must have one NextItemHead. To train only the others, give it weight=0.")
    if len({head.column for head in labelled}) < len(labelled):
        raise HeadraceError("Two of the heads predict the same column. Keep one of them.")
    if not any(head.weight for head in heads):
        raise HeadraceError("Every head has weight 0, so nothing would be learnt. Raise one of the weights.")
    return tuple(sorted(heads, key=lambda head: isinstance(head, LabelHead)))


def _check_choice(argument: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise HeadraceError(f"{argument}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")


def _check_number(argument: str, value: object, *, below: float = math.inf, may_be_zero: bool = True) -> None:
    if not isinstance(value, int | float) or not 0 <= value < below or (value == 0 and not may_be_zero):
        lowest = "at least 0" if may_be_zero else "more than 0"
        highest = f" and less than {below}" if below < math.inf else ""
        raise HeadraceError(f"{argument} must be a number that is {lowest}{highest}, not {value!r}.")
