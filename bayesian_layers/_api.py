"""The top-level names."""

from bayesian_layers import (
    calibration,
    decisions,
    distance,
    evaluation,
    gp,
    inference,
    kernels,
    layers,
    likelihoods,
    metrics,
    models,
    plots,
    posteriors,
    priors,
    shift,
    variational,
)
from bayesian_layers import preprocessing as preprocessing
from bayesian_layers.callbacks import KLAnnealing
from bayesian_layers.layers import *  # noqa: F403
from bayesian_layers.model import BayesianModel
from bayesian_layers.predictive import Predictive

__all__ = [
    "BayesianModel",
    "KLAnnealing",
    "Predictive",
    "calibration",
    "decisions",
    "distance",
    "evaluation",
    "gp",
    "inference",
    "kernels",
    "likelihoods",
    "metrics",
    "models",
    "plots",
    "posteriors",
    "priors",
    "shift",
    "variational",
]
__all__ += layers.__all__
