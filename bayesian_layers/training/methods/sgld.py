"""Stochastic gradient Langevin dynamics (Welling and Teh, 2011)."""

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import choose_chain, run_chain


@METHODS.register("sgld", fits_own_noise=True, defaults=lambda planner: choose_chain(planner, haste=0.4))
def sgld(job: Job) -> BayesianModel:
    return run_chain(job, inference.SGLD, share=1.0)
