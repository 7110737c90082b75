"""Turns the command's data flags into a `Problem`. Reading files imports no TensorFlow."""

from bayesian_layers.experiments.data.loading import load_problem, load_split
from bayesian_layers.experiments.data.problem import Problem
from bayesian_layers.experiments.data.schema import Schema
from bayesian_layers.recipes.splits import ArraySplit, Split
from bayesian_layers.tabular.errors import DataError

__all__ = ["ArraySplit", "DataError", "Problem", "Schema", "Split", "load_problem", "load_split"]
