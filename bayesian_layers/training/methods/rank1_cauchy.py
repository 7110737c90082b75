"""Rank-1 Bayesian networks with Cauchy factors (Dusenberry et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import anneal_kl, train_own_layers


@METHODS.register("rank1-cauchy", any_likelihood=True, defaults=anneal_kl)
def rank1_cauchy(job: Job) -> BayesianModel:
    return train_own_layers(job)
