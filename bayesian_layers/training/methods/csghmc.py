"""Cyclical stochastic gradient HMC (Zhang et al., 2020)."""

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import choose_chain, run_chain

_CYCLES = 4


@METHODS.register("csghmc", fits_own_noise=True, defaults=lambda planner: choose_chain(planner, haste=0.15))
def csghmc(job: Job) -> BayesianModel:
    return run_chain(job, inference.CyclicalSGHMC, share=0.5, cycle_steps=max(job.plan.steps // _CYCLES, 1))
