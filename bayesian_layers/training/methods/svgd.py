"""Stein variational gradient descent (Liu and Wang, 2016)."""

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._sampling import FIXED_SHAPES, choose_prior

_TABLE_STEPS = 2000


def _defaults(planner: Planner) -> None:
    steps, starts_trained = planner.plan.steps, planner.options.architecture == "wrn"
    if not starts_trained:
        planner.without_loop()
    choose_prior(planner)  # Particles end near modes, which a default prior shrinks too far.
    if planner.strength is not None and not planner.options.epochs:
        steps = min(steps // 2, _TABLE_STEPS)
    rate = planner.options.learning_rate or (0.003 if starts_trained else 0.03)
    planner.choose_own("These suit the particles.", particle_steps=steps, particle_rate=rate)


@METHODS.register("svgd", models=FIXED_SHAPES, distributed=False, defaults=_defaults)
def svgd(job: Job) -> BayesianModel:
    """A Wide-ResNet's particles start near a trained network, whose batch statistics they share."""
    own, starts_trained = job.plan.own, job.options.architecture == "wrn"
    return inference.svgd(
        job.plain() if starts_trained else job.wrap(job.network()),
        job.shuffled_batches(),
        particles=8,
        prior_scale=None if "prior_gain" in own else 1.0,
        prior_gain=own.get("prior_gain"),
        jitter=0.1 if starts_trained else 0.5,
        steps=own["particle_steps"],
        learning_rate=own["particle_rate"],
        seed=job.seed,
    )
