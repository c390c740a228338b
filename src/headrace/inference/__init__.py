"""A workflow and a model together: saving them, and scoring raw rows."""

from headrace.inference.recommender import Recommender

__all__ = ["Recommender"]
