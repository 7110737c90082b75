"""Posteriors made from plain trained networks."""

import dataclasses
import itertools

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.methods.mcmc import statistics_inputs
from bayesian_layers.recipes.training.optimizers import make_optimizer

_SWAG_VISITS = 20
_TRIALS = 4


@register("laplace", any_likelihood=True)
def laplace(job: Job) -> BayesianModel:
    """A Kronecker-factored Laplace approximation over the last layer."""
    model = job.plain()
    validation = job.dataset("validation") if job.problem.task == "classification" else None
    return job.with_held_out_noise(inference.laplace(model, job.dataset("train"), validation_data=validation))


@register("swag", any_likelihood=True)
def swag(job: Job) -> BayesianModel:
    """Trains a plain network, then collects SWAG's weights for half as many epochs at a constant rate."""
    model = job.plain()
    plan = job.plan
    epochs = -(-plan.epochs // 2)
    callback = inference.SWAG(thin=max(epochs * plan.steps_per_epoch // _SWAG_VISITS, 1))
    rate = plan.learning_rate / (5 if plan.momentum is None else 10)
    # The plan's optimiser keeps its weight decay. Its one milestone is never reached.
    optimizer = make_optimizer(
        model, dataclasses.replace(plan, learning_rate=rate, warmup=0, milestones=(3.0,))
    )
    job.fit(model, optimizer, [callback], epochs=max(epochs, -(-2 // plan.steps_per_epoch)), keep_best=False)
    return job.with_held_out_noise(callback.posterior(statistics_inputs(job), seed=job.seed))


@register("hyper-ensemble", any_likelihood=True)
def hyper_ensemble(job: Job) -> BayesianModel:
    """Random learning rates and regularisation around the plan's, with greedy selection and restarts."""
    plan, numbers = job.plan, itertools.count()

    def train(rate: float, decay: float) -> BayesianModel:
        changes = {"weight_decay": decay * plan.weight_decay, "l2": decay**0.5 * plan.l2}
        member = job.member(next(numbers), learning_rate=rate * plan.learning_rate, **changes)
        return member.fit(member.wrap(member.network()))

    space = {"rate": (1 / 3, 3.0), "decay": (1 / 4, 4.0) if job.problem.is_table else (0.1, 30.0)}
    return inference.hyper_ensemble(train, space, job.dataset("validation"), trials=_TRIALS, seed=job.seed)
