"""Recipes: their keys, their checks and the learning rate schedule."""
