"""From raw rows with a 0/1 label to a trained model: what `headrace train ctr` decides for its user."""
