"""Hyper-deep ensembles (Wenzel et al., 2020)."""

import dataclasses
import itertools

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS

_TRIALS = 4


@METHODS.register("hyper-ensemble", any_likelihood=True, fits_own_noise=True)
def hyper_ensemble(job: Job) -> BayesianModel:
    """Random learning rates and regularisation around the plan's, with greedy selection and restarts."""
    plan, numbers = job.plan, itertools.count()

    def train(rate: float, decay: float) -> BayesianModel:
        member = job.member(next(numbers))
        varied = dataclasses.replace(
            plan,
            learning_rate=rate * plan.learning_rate,
            weight_decay=decay * plan.weight_decay,
            l2=decay**0.5 * plan.l2,
        )
        member.fit_noise(model := member.fit(member.wrap(member.network()), plan=varied))
        return model

    space = {"rate": (1 / 3, 3.0), "decay": (1 / 4, 4.0) if job.dataset.is_table else (0.1, 30.0)}
    return inference.hyper_ensemble(train, space, job.batches("validation"), trials=_TRIALS, seed=job.seed)
