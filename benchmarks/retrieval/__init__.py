"""Retrieval: quality on public data, and the time to equal quality beside implicit's ALS."""
