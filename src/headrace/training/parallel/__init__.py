"""How a model is laid out over the ranks: replicated, or with sharded tables."""
