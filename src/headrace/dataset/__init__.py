"""Datasets: where rows come from, and atomic, right-sized Parquet output."""

from headrace.dataset.dataset import Dataset

__all__ = ["Dataset"]
