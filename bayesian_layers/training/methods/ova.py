"""One-vs-all classifiers (Padhy et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


@METHODS.register("ova", tasks=("classification",))
def one_vs_all(job: Job) -> BayesianModel:
    return job.fit(job.wrap(job.network(), "one-vs-all"))
