"""What the command line tells of a dataset, and of a training run."""
