"""The top-level names."""

from bayesian_layers import layers, likelihoods, metrics, posteriors, priors
from bayesian_layers import preprocessing as preprocessing
from bayesian_layers.callbacks import KLAnnealing
from bayesian_layers.layers import *  # noqa: F403
from bayesian_layers.model import BayesianModel
from bayesian_layers.models import bert_layers as bert_layers
from bayesian_layers.predictive import Predictive

__all__ = ["BayesianModel", "KLAnnealing", "Predictive", "likelihoods", "metrics", "posteriors", "priors"]
__all__ += layers.__all__
