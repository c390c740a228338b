"""A ranking model's table divided among the ranks by TorchRec, each column whole on one of them."""

from headrace.models.ranking.base import TABLE
from headrace.training.parallel.sharding.converting import joined, named_runs, shard, sharded_embedding
from headrace.training.parallel.sharding.layout import Sharded

__all__ = ["TABLE", "Sharded", "joined", "named_runs", "shard", "sharded_embedding"]
