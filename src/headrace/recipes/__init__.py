"""Recipes: whole jobs, from raw rows to a trained Recommender. Each command of the CLI calls one.

The modules here are shared by all recipes, and each subpackage is the recipe for one kind of model.
"""
