"""Plain PyTorch modules that take a Batch, built from the tags of a schema."""

from headrace.models.dlrm import DLRM

__all__ = ["DLRM"]
