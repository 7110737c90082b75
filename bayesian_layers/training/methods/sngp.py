"""SNGP (Liu et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gp_head import gp_head_defaults, with_mean_field_factor
from bayesian_layers.training.methods._layers import train_own_layers


@METHODS.register("sngp", ood_score="dempster_shafer", any_likelihood=True, defaults=gp_head_defaults)
def sngp(job: Job) -> BayesianModel:
    return with_mean_field_factor(job, train_own_layers(job))
