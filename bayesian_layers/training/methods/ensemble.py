"""A deep ensemble (Lakshminarayanan et al., 2017)."""

import numpy as np

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


@METHODS.register("ensemble", any_likelihood=True)
def ensemble(job: Job) -> BayesianModel:
    """Plain networks, each from its own start and in its own data order.

    On a table the members are one network, and so train side by side.
    """
    options = job.options
    if job.dataset.is_table and options.architecture == "mlp" and options.strategy == "default":
        random = np.random.default_rng(job.seed)
        orders = np.stack([random.permutation(job.dataset.train.rows) for _ in range(options.ensemble_size)])
        return job.fit(job.wrap(job.network("ensemble")), member_rows=orders)
    first, others = job.plain(), [job.member(index) for index in range(1, options.ensemble_size)]
    members = [first, *(other.fit(other.wrap(other.network())) for other in others)]
    model = job.wrap([member.network for member in members])
    model.likelihood.set_weights(first.likelihood.get_weights())
    return model
