"""From the columns of a batch to a vector for each token."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.models.next_item.columns import Roles
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.features import INITIAL_STD, FeatureEncoder
from headrace.models.next_item.packing import PackedSessions, Tokens


class Inputs(nn.Module):
    """Merges an item's vector with its event's features, and adds the session's context."""

    def __init__(self, roles: Roles, config: NextItemConfig) -> None:
        super().__init__()
        width, merge = config.width, config.merge
        self.events = FeatureEncoder(roles.events, width, merge, per_event=True, others=1)
        self.context = FeatureEncoder(roles.context, width, merge, per_event=False) if roles.context else None
        if config.objective != "causal":
            self.mask = nn.Parameter(torch.empty(width).normal_(std=INITIAL_STD))

    def forward(
        self, items: Tensor, sessions: PackedSessions, tokens: Tokens, hidden: Tensor | None
    ) -> Tensor:
        """A `hidden` token shows nothing of its event: any of its features could give the item away."""
        vectors: Tensor = self.events(lambda name: sessions.values(name, tokens.events), [items])
        if hidden is not None:
            vectors = torch.where(hidden.unsqueeze(1), self.mask, vectors)
        if self.context is not None:
            context = pad(self.context(sessions.batch.__getitem__), (0, 0, 0, 1))
            vectors = vectors + context.index_select(0, tokens.rows)
        return vectors

    def grow(self, roles: Roles) -> None:
        self.events.grow(roles.events)
        if self.context is not None:
            self.context.grow(roles.context)
