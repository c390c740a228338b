"""The next-item model. `model.py` shows how the parts fit together."""

from headrace.models.next_item.config import BinaryHead, NextItemHead, RegressionHead
from headrace.models.next_item.model import NextItem

__all__ = ["BinaryHead", "NextItem", "NextItemHead", "RegressionHead"]
