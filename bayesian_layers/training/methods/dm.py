"""Distinction maximisation: a softmax over the distances to each class's centre."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


@METHODS.register("dm", tasks=("classification",))
def distinction_maximization(job: Job) -> BayesianModel:
    return job.fit(job.wrap(job.network("dm")))
