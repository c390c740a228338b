"""The two-stage model: candidates from several sources, their features as of a moment, and a ranker."""
