"""The family of TwoStage: the examples of earlier moments, the training of its ranker, and its fit."""
