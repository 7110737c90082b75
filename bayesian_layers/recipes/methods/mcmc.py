"""MCMC and particles, at temperature 1."""

from typing import Any

import tensorflow as tf

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register

_FIXED_SHAPES = ("mlp", "lenet", "wrn")
_STATISTICS_BATCHES = 16
_CYCLES = 4
_CHAINS = 2
_HMC_MOST_ROWS = 20_000


def statistics_inputs(job: Job) -> tf.data.Dataset:
    """Enough random training rows for one sample's batch-normalisation statistics."""
    return job.problem.train.dataset(job.plan.batch_size, seed=job.seed).take(_STATISTICS_BATCHES)


def _longer(job: Job) -> Job:
    """A sampler's job: three times the epochs unless `--epochs` is given, and no L2, as it has a prior."""
    return job.member(0, epochs=job.settings.epochs or 3 * job.plan.epochs, l2=0.0)


def _sample(job: Job, kind: type[inference.SGLD], rate: float, share: float, **options: Any) -> BayesianModel:
    """Runs a sampler that spends `share` of the steps after burn-in collecting --samples samples."""
    steps, samples = job.plan.steps, max(job.settings.samples, 2)
    burn_in = steps // 4
    optimizer = kind(
        job.settings.learning_rate or rate * job.plan.learning_rate,
        num_examples=job.problem.train.rows,
        seed=job.seed,
        **options,
    )
    thin = max(int(share * (steps - burn_in)) // samples, 1)
    collector = inference.SampleCollector(burn_in=burn_in, thin=thin, max_samples=2 * samples)
    job.fit(job.wrap(job.network()), optimizer, [collector], keep_best=False)
    return collector.posterior(statistics_inputs(job))


@register("sgld")
def sgld(job: Job) -> BayesianModel:
    return _sample(_longer(job), inference.SGLD, 0.1, 1.0)


@register("csghmc")
def csghmc(job: Job) -> BayesianModel:
    job = _longer(job)
    return _sample(job, inference.CyclicalSGHMC, 0.1, 0.5, cycle_steps=max(job.plan.steps // _CYCLES, 1))


def _check_hmc(job: Job) -> None:
    if job.problem.train.rows > _HMC_MOST_ROWS:
        raise ValueError(
            f"Each of hmc's thousands of steps reads every row, so it takes at most {_HMC_MOST_ROWS:,}; got "
            f"{job.problem.train.rows:,}. Use csghmc, or call `bl.inference.hmc` yourself."
        )


@register("hmc", models=_FIXED_SHAPES, distributed=False, check=_check_hmc)
def hmc(job: Job) -> BayesianModel:
    """Short chains from a trained network. --epochs is also the number of warm-up trajectories."""
    start = job.plain()
    warmup = job.settings.epochs or 40
    posterior = inference.hmc(
        start,
        job.dataset("train"),
        chains=_CHAINS,
        warmup=warmup,
        draws=max(-(-job.settings.samples // _CHAINS), 4),
        leapfrog_steps=min(2 * warmup, 64),
        monitor=job.dataset("validation").take(1),
        seed=job.seed,
    )
    job.tell("  ".join(f"{name} {value:.3g}" for name, value in posterior.network.diagnostics.items()))
    return posterior


@register("svgd", models=_FIXED_SHAPES, distributed=False)
def svgd(job: Job) -> BayesianModel:
    """SVGD. A Wide-ResNet's particles start near a trained network, whose batch statistics they share."""
    train, plan, trained = job.problem.train, job.plan, job.settings.architecture == "wrn"
    posterior = inference.svgd(
        job.plain() if trained else job.wrap(job.network()),
        train.dataset(plan.batch_size, seed=job.seed),
        particles=8,
        prior_scale=1.0,  # Particles end near modes, which the default prior shrinks too far.
        jitter=0.1 if trained else 0.5,
        steps=plan.steps,
        learning_rate=job.settings.learning_rate or (0.003 if trained else 0.03),
        seed=job.seed,
    )
    return job.with_held_out_noise(posterior)
