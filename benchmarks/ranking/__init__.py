"""DLRM on Criteo-shaped rows: training against plain PyTorch, and prediction against the bare model."""
