"""Cutting a source into chunks that fit the budget, and running work over them."""
