"""Batches of tensors for training and evaluation, on one rank or many."""

from headrace.loader.batch import Batch
from headrace.loader.loader import Loader
from headrace.loader.ragged import Ragged
from headrace.loader.transforms import Lookup, Pad

__all__ = ["Batch", "Loader", "Lookup", "Pad", "Ragged"]
