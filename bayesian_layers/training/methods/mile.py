"""Microcanonical Langevin ensembles (Sommer et al., 2025)."""

import math

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import check_full_batch, choose_prior, tell_diagnostics


def _defaults(planner: Planner) -> None:
    planner.without_loop()
    choose_prior(planner)


@METHODS.register(
    "mile",
    models=("mlp", "lenet"),
    distributed=False,
    fits_own_noise=True,
    check=check_full_batch,
    defaults=_defaults,
)
def mile(job: Job) -> BayesianModel:
    """A chain from each of --ensemble-size briefly trained networks. Each of --epochs is 25 steps of it."""
    chains, steps = job.options.ensemble_size, 25 * (job.options.epochs or 16)
    draws = math.ceil(job.options.samples / chains)
    posterior = inference.mile(
        job.wrap(job.network()),
        job.shuffled_batches(),
        chains=chains,
        start_steps=steps,
        warmup=steps // 3,
        draws=draws,
        thin=max(2 * steps // 3 // draws, 1),
        seed=job.seed,
        **job.plan.own,
    )
    tell_diagnostics(job, posterior)
    return posterior
