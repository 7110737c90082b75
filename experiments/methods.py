"""The first release's import path for `recipes/methods/`."""

from bayesian_layers.recipes.methods import RECIPES, Recipe, register

__all__ = ["RECIPES", "Recipe", "register"]
