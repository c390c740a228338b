"""TwoTower's item tower, with the counts of users from which popularity and sampling weights follow."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.models.next_item.items import ItemTable, ItemVectors
from headrace.models.next_item.softmax import LEFT_OUT
from headrace.models.retrieval.histories import HistoryColumns

# A cosine is too narrow to express popularity, so the bias starts from this power of it.
_POPULARITY_POWER = 0.5
# Variances of noise, relative to the mean square of a pretrained vector.
_NOISE_PER_DIMENSION, _MAX_NOISE = 18.0, 6.0
_TINY = 1e-12


class ItemTower(ItemVectors):
    """Gives an item a unit vector and a bias, from the sum of its id's vector and its features' vector.

    An item without training events is known by its features alone, and is never a negative.

    Attributes:
        popularity: For each id, the training rows that have it.
        users: The number of training rows. While it is 0, every item counts as trained.
        trend: For each id, the logarithm of its recent popularity over its whole one. Training ignores it.
    """

    popularity: Tensor
    users: Tensor
    trend: Tensor
    mean_log_popularity: Tensor

    def __init__(
        self, columns: HistoryColumns, width: int, table: ItemTable | None, *, is_sparse: bool
    ) -> None:
        super().__init__(columns.cardinality, width, "sum", table)
        self.ids.sparse = is_sparse
        self.zero_unknown_values()
        self.first_item = columns.first_item
        self.register_buffer("popularity", torch.zeros(columns.cardinality, dtype=torch.int64))
        self.register_buffer("users", torch.zeros((), dtype=torch.int64))
        self.register_buffer("trend", torch.zeros(columns.cardinality))
        self.register_buffer("mean_log_popularity", torch.zeros(()))

    def add_counts(self, popularity: Tensor, users: int) -> None:
        self.popularity += popularity.to(self.popularity.device)
        self.users += users
        trained = self.popularity.count_nonzero().clamp(min=1)
        self.mean_log_popularity.copy_(self.popularity.double().log1p().sum() / trained)

    def forget_counts(self) -> None:
        for counts in (self.popularity, self.users):
            counts.zero_()

    def encode(self, ids: Tensor | None, id_dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        """The unit vectors, which are one number short of the width, and biases of these ids or of all.

        With `id_dropout`, that share of them is seen by features alone, and pretrained vectors are noisy.
        """
        every = torch.arange(len(self.popularity), device=self.users.device) if ids is None else ids
        has_id, log_popularity = self._is_trained(every), self.popularity[every].float().log1p()
        if self.features is None:
            vectors, is_known = self.all() if ids is None else self(ids), has_id.unsqueeze(1)
        else:
            if id_dropout:
                has_id &= torch.rand_like(log_popularity) >= id_dropout
            columns, is_known = self.columns(), has_id.new_ones(())
            features = {name: columns[name].index_select(0, every) for name in columns}
            if id_dropout:
                features = {name: self._with_noise(values) for name, values in features.items()}
            vectors = self.ids(every) * has_id.unsqueeze(1) + self.features(features.__getitem__)
            log_popularity = torch.where(has_id, log_popularity, self.mean_log_popularity)
        directions, biases = vectors.split([vectors.shape[1] - 1, 1], dim=1)
        # This has a cheaper gradient than `normalize`.
        scales = ((directions * directions).sum(1, keepdim=True) + _TINY).rsqrt()
        return directions * (scales * is_known), (biases * is_known).squeeze(
            1
        ) + _POPULARITY_POWER * log_popularity

    def vectors(self, bias_scale: float) -> Tensor:
        """For each id of this rank, its unit vector and then `bias_scale` times its bias with the trend."""

        def make(ids: Tensor) -> Tensor:
            directions, biases = self.encode(ids)
            with_trend = biases + _POPULARITY_POWER * self.trend[ids]
            return torch.cat([directions, bias_scale * with_trend.unsqueeze(1)], dim=1)

        with torch.autocast(self.users.device.type, enabled=False):
            return self.of_shard(make)

    def log_weights(self, ids: Tensor | None) -> Tensor:
        """In a full softmax, of these ids or of all."""
        every = torch.arange(len(self.popularity), device=self.users.device) if ids is None else ids
        return ~self._is_trained(every) * LEFT_OUT

    def sample(self, items: Tensor, rows: int, samples: int) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct ids among a batch's `items` and some uniform draws, and each item's place among them.

        The third tensor is the logQ correction: minus the logarithm of each id's probability of being there.
        """
        first, size = self.first_item, len(self.popularity)
        drawn = torch.randint(first, size, (samples,), device=items.device)
        ids, places = torch.cat([items, drawn]).unique(return_inverse=True)
        in_a_row = (self.popularity[ids] / self.users.clamp(min=1)).clamp(max=1)
        never = rows * (-in_a_row).log1p() - samples / (size - first)
        log_weights = torch.where(self._is_trained(ids), -(-never.expm1()).log(), LEFT_OUT)
        return ids, places[: len(items)], log_weights

    def grow(self, cardinality: int, table: ItemTable | None) -> None:
        super().grow(cardinality, table)
        added = (0, cardinality - len(self.popularity))
        self.popularity, self.trend = pad(self.popularity, added), pad(self.trend, added)

    def _with_noise(self, values: Tensor) -> Tensor:
        """A long pretrained vector could stand in for an id, and then say nothing of new items.

        Noise keeps its projection general, as a ridge penalty would. With more items, less is needed.
        """
        if values.dim() == 1 or not values.is_floating_point():
            return values
        trained = self.popularity.count_nonzero()
        variance = (_NOISE_PER_DIMENSION * values.shape[1] / trained).clamp(max=_MAX_NOISE)
        return values + torch.randn_like(values) * (variance * values.square().mean(1, keepdim=True)).sqrt()

    def _is_trained(self, ids: Tensor) -> Tensor:
        return ((self.popularity[ids] > 0) | (self.users == 0)) & (ids >= self.first_item)
