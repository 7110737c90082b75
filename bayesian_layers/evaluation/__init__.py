"""Measures how good a model's uncertainty is, on test data, shifted data and out-of-distribution inputs.

The classes that are scores for out-of-distribution (OOD) detection are callable. `score(x)` returns one
number for each row, which is higher the less the row resembles the training data.
"""

from bayesian_layers.evaluation import centre_distance  # noqa: F401  (A saved model may name its class.)
from bayesian_layers.evaluation.assessment import Evaluation, evaluate
from bayesian_layers.evaluation.bootstrap import Estimate
from bayesian_layers.evaluation.comparison import compare
from bayesian_layers.evaluation.explanation import explain
from bayesian_layers.evaluation.feature_scores import Mahalanobis, NearestNeighbors, RelativeMahalanobis
from bayesian_layers.evaluation.generative import LikelihoodRatio, NegativeLogDensity, Typicality
from bayesian_layers.evaluation.ood import ODIN, ood_scores
from bayesian_layers.evaluation.under_shift import ShiftEvaluation, evaluate_shift

__all__ = [
    "ODIN",
    "Estimate",
    "Evaluation",
    "LikelihoodRatio",
    "Mahalanobis",
    "NearestNeighbors",
    "NegativeLogDensity",
    "RelativeMahalanobis",
    "ShiftEvaluation",
    "Typicality",
    "compare",
    "evaluate",
    "evaluate_shift",
    "explain",
    "ood_scores",
]
