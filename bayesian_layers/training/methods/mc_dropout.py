"""Monte Carlo dropout (Gal and Ghahramani, 2016)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import train_with_dropout


@METHODS.register("mc-dropout", any_likelihood=True)
def mc_dropout(job: Job) -> BayesianModel:
    return train_with_dropout(job, without="deterministic")
