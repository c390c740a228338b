"""Whole jobs, from raw rows to a trained recommender."""
