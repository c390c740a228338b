"""Plain PyTorch modules that take a Batch, built from the tags of a schema."""

from headrace.models.dcn import DCN
from headrace.models.dlrm import DLRM
from headrace.models.next_item import BinaryHead, NextItem, NextItemHead, RegressionHead

__all__ = ["DCN", "DLRM", "BinaryHead", "NextItem", "NextItemHead", "RegressionHead"]
