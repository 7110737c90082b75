"""An exact Gaussian process with a Matérn kernel."""

from bayesian_layers import kernels
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gaussian_process import EXACT, choose_length_scales, exact_gp


def _defaults(planner: Planner) -> None:
    planner.without_loop()
    choose_length_scales(planner)


@METHODS.register("gp", defaults=_defaults, **EXACT)
def exact(job: Job) -> BayesianModel:
    return exact_gp(job, kernels.Matern(per_input=job.plan.own["scale_per_input"]))
