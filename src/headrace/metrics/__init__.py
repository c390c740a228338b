"""Metrics that are exact over any number of batches and ranks."""

Metrics = dict[str, float]
