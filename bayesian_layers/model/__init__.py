"""`BayesianModel`, and the parts that it owns: its outputs, objective, predictor and posterior pass."""

from bayesian_layers.model.bayesian_model import BayesianModel

__all__ = ["BayesianModel"]
