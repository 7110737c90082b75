"""A Kronecker-factored Laplace approximation over the plain network's last layer."""

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


@METHODS.register("laplace", any_likelihood=True)
def laplace(job: Job) -> BayesianModel:
    held_out = None if job.dataset.validation is job.dataset.train else job.batches("validation")
    return inference.laplace(job.plain(), job.batches("train"), validation_data=held_out)
