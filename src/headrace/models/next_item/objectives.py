"""The training objectives: which tokens the body reads, which are masked, and which events are targets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.packing import PackedSessions, Tokens, pack, places_of_true, unsegmented

_NEVER_SEEN = 2**62


@dataclass(frozen=True)
class TrainingTargets:
    """The tokens that the body reads in a training step, and the events whose items it must predict.

    The state of each token in `asked` (None for all) predicts one of `events`. An event that has no known
    item counts for nothing.
    """

    tokens: Tokens
    hidden: Tensor | None
    asked: Tensor | None
    events: Tensor

    def of_asked(self, per_token: Tensor) -> Tensor:
        return per_token if self.asked is None else per_token.index_select(0, self.asked)


class Causal:
    """The causal objective: each event but a session's last predicts the next."""

    def __init__(self, config: NextItemConfig, first_item: int) -> None:
        self.config, self.first_item = config, first_item
        # In prediction, the other objectives need one token for the slot.
        self.events_shown = config.max_length - (config.objective != "causal")

    def count(self, sessions: PackedSessions) -> Tensor:
        return (sessions.ids >= self.first_item).index_fill_(0, sessions.offsets, False).sum()

    def for_training(self, sessions: PackedSessions, *, at_random: bool) -> TrainingTargets:
        if self.config.body == "transformer":
            # Its attention slides, so every target is predicted from as many events as in prediction.
            tokens, none = unsegmented(sessions, self.config.max_length), sessions.size
            not_first = pad(tokens.events, (0, 1), value=none).index_fill_(0, sessions.offsets, none)
            return TrainingTargets(tokens, None, None, not_first[1:])
        tokens = pack(sessions, self.config.max_length, drop_last=True)
        return TrainingTargets(tokens, None, None, tokens.events + 1)

    def for_prediction(self, sessions: PackedSessions, *, drop_last: bool) -> tuple[Tokens, Tensor | None]:
        """The tokens and those that are hidden. The state of a row's last token predicts what follows."""
        return pack(sessions, self.config.max_length, drop_last=drop_last, latest=True), None


class Masked(Causal):
    """A share of each session's events is hidden, and predicted from the rest.

    The share is exact, not a coin for each event. So the targets can be counted before they are drawn,
    and there is a bound on them that spares the softmax all other tokens.
    """

    def count(self, sessions: PackedSessions) -> Tensor:
        return self._quotas(sessions).sum()

    def for_training(self, sessions: PackedSessions, *, at_random: bool) -> TrainingTargets:
        tokens = pack(sessions, self.config.max_length)
        turns = self._turns(sessions, tokens, at_random)
        limit = math.ceil(self.config.mask_probability * sessions.size) + sessions.rows
        asked = places_of_true(turns > 0, max(1, min(limit, len(tokens))))
        events = pad(tokens.events, (0, 1), value=sessions.size)[asked]
        return self._targets(tokens, turns, asked.clamp(max=len(tokens) - 1), events)

    def for_prediction(self, sessions: PackedSessions, *, drop_last: bool) -> tuple[Tokens, Tensor | None]:
        tokens = pack(sessions, self.config.max_length, drop_last=drop_last, add_slot=True, latest=True)
        return tokens, tokens.is_final

    def _targets(self, tokens: Tokens, turns: Tensor, asked: Tensor, events: Tensor) -> TrainingTargets:
        return TrainingTargets(tokens, turns > 0, asked, events)

    def _quotas(self, sessions: PackedSessions) -> Tensor:
        known = sessions.totals(sessions.ids >= self.first_item)
        return (known * self.config.mask_probability).round().long().clamp(min=1).minimum(known)

    def _turns(self, sessions: PackedSessions, tokens: Tokens, at_random: bool) -> Tensor:
        """0 for a shown token, and 1, 2 and so on for a session's targets: unless at random, its latest."""
        draws = torch.randint_like(tokens.index, 2**31) if at_random else len(tokens) - tokens.index
        draws.masked_fill_(sessions.ids[tokens.events] < self.first_item, 2**31)
        # Rows stay where they are, and each is shuffled within itself.
        shuffled = (tokens.rows * 2**32 + draws).argsort()
        ranks = torch.empty_like(shuffled).scatter_(0, shuffled, tokens.index - sessions.offsets[tokens.rows])
        return (pad(self._quotas(sessions), (0, 1))[tokens.rows] - ranks).clamp_(min=0)


class Permutation(Masked):
    """The targets are predicted in a random order, each from the shown events and the targets before it.

    As in XLNet, an event has two streams. Here they are neighbouring tokens: the first shows the event,
    and the second asks for it, one step earlier in the order.
    """

    def for_prediction(self, sessions: PackedSessions, *, drop_last: bool) -> tuple[Tokens, Tensor | None]:
        tokens, _ = super().for_prediction(sessions, drop_last=drop_last)
        return _two_streams(tokens, tokens.is_final.long())

    def _targets(self, tokens: Tokens, turns: Tensor, asked: Tensor, events: Tensor) -> TrainingTargets:
        return TrainingTargets(*_two_streams(tokens, turns), 2 * asked + 1, events)


def objective_of(config: NextItemConfig, first_item: int) -> Causal:
    """Replaced-token detection is the masked objective, followed by a second pass."""
    kinds = {"causal": Causal, "masked": Masked, "permutation": Permutation, "replaced": Masked}
    return kinds[config.objective](config, first_item)


def _two_streams(tokens: Tokens, turns: Tensor) -> tuple[Tokens, Tensor]:
    asking = (2 * turns - 1).masked_fill_(turns == 0, _NEVER_SEEN)
    doubled = tokens.doubled(torch.stack([2 * turns, asking], dim=1).flatten())
    return doubled, doubled.index % 2 == 1
