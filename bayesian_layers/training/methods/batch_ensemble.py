"""BatchEnsemble (Wen et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import train_own_layers


@METHODS.register("batch-ensemble", any_likelihood=True)
def batch_ensemble(job: Job) -> BayesianModel:
    return train_own_layers(job)
