"""Plain PyTorch modules that take a Batch, built from the tags of a schema."""

from headrace.models.next_item import BinaryHead, NextItem, NextItemHead, RegressionHead
from headrace.models.ranking.dcn import DCN
from headrace.models.ranking.dlrm import DLRM
from headrace.models.ranking.mmoe import MMoE
from headrace.models.retrieval.ease import EASE
from headrace.models.retrieval.item_knn import ItemKNN
from headrace.models.retrieval.popularity import Popularity
from headrace.models.retrieval.two_tower import TwoTower

__all__ = [
    "DCN",
    "DLRM",
    "EASE",
    "BinaryHead",
    "ItemKNN",
    "MMoE",
    "NextItem",
    "NextItemHead",
    "Popularity",
    "RegressionHead",
    "TwoTower",
]
