"""The recipe of `headrace train retrieval`."""
