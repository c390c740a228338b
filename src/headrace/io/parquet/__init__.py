"""Parquet, decoded and encoded by Headrace's kernels where they apply, and by pyarrow elsewhere."""

from headrace.io.parquet.source import ParquetSource

__all__ = ["ParquetSource"]
