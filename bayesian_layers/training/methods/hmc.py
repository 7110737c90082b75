"""Hamiltonian Monte Carlo (Neal, 1996)."""

import math

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import (
    FIXED_SHAPES,
    check_full_batch,
    choose_prior,
    tell_diagnostics,
)

_CHAINS, _LEAPFROG_STEPS = 2, 32


@METHODS.register(
    "hmc",
    models=FIXED_SHAPES,
    distributed=False,
    fits_own_noise=True,
    check=check_full_batch,
    defaults=choose_prior,
)
def hmc(job: Job) -> BayesianModel:
    """Chains from the plain network, which run until they converge. If they do not, it raises."""
    posterior = inference.hmc(
        job.plain(),
        job.batches("train"),
        chains=_CHAINS,
        draws=max(math.ceil(job.options.samples / _CHAINS), 4),
        leapfrog_steps=_LEAPFROG_STEPS,
        jitter=0.2,
        monitor=job.batches("validation").take(1),
        seed=job.seed,
        **job.plan.own,
    )
    tell_diagnostics(job, posterior)
    return posterior
