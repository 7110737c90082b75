"""The plain network, with which the others are compared."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import train_own_layers


@METHODS.register("deterministic", any_likelihood=True)
def deterministic(job: Job) -> BayesianModel:
    return train_own_layers(job)
