"""The second stage: a small network that scores each candidate from its features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from headrace.models.two_stage.sources import Candidates

_WIDTHS = (64, 32)


class CandidateRanker(nn.Module):
    """A linear function of standardised features, plus a network that starts at 0. It has a head per label.

    Before training it can therefore give the order of one source, and training learns corrections to that.
    A log may have no new users to learn from, so a user without history gets a fixed rule: recent popularity,
    times the rate of the first label, times the lift in the user's segments.
    """

    rule: Tensor
    mean: Tensor
    scale: Tensor
    """One over a feature's standard deviation, or 0 if it never varied in training."""
    bounds: Tensor
    """The lowest and highest standardised values in training. The network is not asked beyond them."""

    def __init__(self, names: Sequence[str], heads: int) -> None:
        super().__init__()
        features, self._user_count = len(names), names.index("user_count")
        segments = [name for name in names if name.startswith("segment_")]
        # Segments overlap, so the product of their lifts would say too much.
        rule = {"item_popularity": 1.0, "item_label_0_recent_rate": 1.0}
        rule |= {name: len(segments) ** -0.5 for name in segments}
        self.register_buffer(
            "rule", torch.tensor([[rule.get(name, 0.0) for name in names]]), persistent=False
        )
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.zeros(features))
        self.register_buffer("bounds", torch.zeros(2, features))
        self.direct = nn.Linear(features, heads, bias=False)
        self.first, self.second = nn.Linear(features, _WIDTHS[0]), nn.Linear(*_WIDTHS)
        self.last = nn.Linear(_WIDTHS[1], heads, bias=False)
        for layer in (self.direct, self.last):
            nn.init.zeros_(layer.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Logits for a softmax over one user's candidates, with the heads as the last dimension."""
        standard = (features - self.mean).mul_(self.scale)
        hidden = self.second(self.first(standard.clamp(*self.bounds)).relu_()).relu_()
        logits = self.last(hidden) + linear(standard, self.direct.weight)
        return torch.where(features[..., self._user_count, None] > 0, logits, linear(features, self.rule))

    def scores(self, candidates: Candidates) -> Tensor:
        """The first head's logits, and minus infinity for padding."""
        return self.forward(candidates.features)[..., 0].masked_fill(candidates.ids < 0, -torch.inf)
