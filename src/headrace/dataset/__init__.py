"""Datasets: where rows come from, and atomic, right-sized Parquet output."""

from headrace.dataset.dataset import Dataset, dataset_of, lazy_table_of, open_output
from headrace.dataset.lazy_table import LazyTable

__all__ = ["Dataset", "LazyTable", "dataset_of", "lazy_table_of", "open_output"]
