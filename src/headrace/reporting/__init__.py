"""What Headrace tells its user about a dataset and about a training run."""
