"""The top-level names."""

from bayesian_layers import (
    calibration,
    decisions,
    distance,
    estimators,
    evaluation,
    gp,
    inference,
    kernels,
    layers,
    likelihoods,
    metrics,
    models,
    monitoring,
    plots,
    posteriors,
    priors,
    shift,
    variational,
)
from bayesian_layers.callbacks import KLAnnealing
from bayesian_layers.layers import *  # noqa: F403
from bayesian_layers.model import BayesianModel
from bayesian_layers.predictive import Predictive

# Keras finds a saved class only if its module has been imported.
from bayesian_layers.tabular import beyond_range, codes, embeddings, encoder, exposure, gates, switch  # noqa: F401

__all__ = [
    "BayesianModel",
    "KLAnnealing",
    "Predictive",
    "calibration",
    "decisions",
    "distance",
    "estimators",
    "evaluation",
    "gp",
    "inference",
    "kernels",
    "likelihoods",
    "metrics",
    "models",
    "monitoring",
    "plots",
    "posteriors",
    "priors",
    "shift",
    "variational",
]
__all__ += layers.__all__
