"""Rank-1 Bayesian networks (Dusenberry et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import train_own_layers


@METHODS.register("rank1", any_likelihood=True)
def rank1(job: Job) -> BayesianModel:
    return train_own_layers(job)
