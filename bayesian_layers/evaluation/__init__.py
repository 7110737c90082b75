"""How good a `BayesianModel`'s uncertainty is, on test, out-of-distribution and shifted rows."""

from bayesian_layers.evaluation.assessment import Evaluation, evaluate
from bayesian_layers.evaluation.bootstrap import Estimate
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
    "evaluate",
    "evaluate_shift",
    "ood_scores",
]
