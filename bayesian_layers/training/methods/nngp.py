"""The exact Gaussian process of an infinitely wide network (Lee et al., 2018)."""

from bayesian_layers import kernels
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gaussian_process import EXACT, exact_gp


@METHODS.register("nngp", defaults=Planner.without_loop, **EXACT)
def infinite_width(job: Job) -> BayesianModel:
    return exact_gp(job, kernels.NNGP())
