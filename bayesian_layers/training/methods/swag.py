"""SWAG (Maddox et al., 2019)."""

import dataclasses
import math

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import statistics_inputs

_VISITS = 20


@METHODS.register("swag", any_likelihood=True)
def swag(job: Job) -> BayesianModel:
    """Trains a plain network, then collects its weights for half as many epochs at a constant rate."""
    model, plan = job.plain(), job.plan
    collecting = dataclasses.replace(
        plan,
        epochs=max(math.ceil(plan.epochs / 2), math.ceil(2 / plan.steps_per_epoch)),
        learning_rate=plan.learning_rate / (5 if plan.momentum is None else 10),
        warmup=0,
        milestones=(3.0,),  # Never reached.
        keep_best=False,
    )
    collector = inference.SWAG(thin=max(collecting.steps // _VISITS, 1))
    job.fit(model, callbacks=[collector], plan=collecting)
    return collector.posterior(statistics_inputs(job), seed=job.seed)
