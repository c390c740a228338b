"""The recipe of `headrace train two-stage`."""
