"""MCMC and particles."""

import math
from typing import Any

import tensorflow as tf

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.methods.tempering import tempering

_FIXED_SHAPES = ("mlp", "lenet", "wrn")
_STATISTICS_BATCHES = 16
_CYCLES = 4
_STEPS_ON_A_TABLE, _SVGD_TABLE_STEPS = 4000, 2000
_CHAINS = 2
_FULL_BATCH_MOST_ROWS = 20_000


def statistics_inputs(job: Job) -> tf.data.Dataset:
    """Enough random training rows for one sample's batch-normalisation statistics."""
    return job.problem.train.dataset(job.plan.batch_size, seed=job.seed).take(_STATISTICS_BATCHES)


def _longer(job: Job) -> Job:
    """A sampler's job: more epochs unless `--epochs` is given, and no L2, as it has a prior."""
    is_quick = job.settings.architecture == "mlp" and job.problem.is_table
    times = math.ceil(_STEPS_ON_A_TABLE / job.plan.steps) if is_quick else 3
    return job.member(0, epochs=job.settings.epochs or times * job.plan.epochs, l2=0.0)


def _sample(
    job: Job, kind: type[inference.SGLD], haste: float, share: float, **options: Any
) -> BayesianModel:
    """Runs a sampler that spends `share` of the steps after burn-in collecting --samples samples.

    A cold chain would hardly move, so its rate is divided by its temperature to the power of `haste`.
    """
    tempered = tempering(job)
    steps, samples = job.plan.steps, max(job.settings.samples, 2)
    burn_in = steps // 4
    optimizer = kind(
        job.settings.learning_rate or 0.1 * job.plan.learning_rate / tempered.temperature**haste,
        num_examples=job.problem.train.rows,
        seed=job.seed,
        **tempered._asdict(),
        **options,
    )
    thin = max(int(share * (steps - burn_in)) // samples, 1)
    collector = inference.SampleCollector(burn_in=burn_in, thin=thin, max_samples=2 * samples)
    job.fit(job.wrap(job.network()), optimizer, [collector], keep_best=False)
    return collector.posterior(statistics_inputs(job))


@register("sgld")
def sgld(job: Job) -> BayesianModel:
    return _sample(_longer(job), inference.SGLD, 0.4, 1.0)


@register("csghmc")
def csghmc(job: Job) -> BayesianModel:
    job = _longer(job)
    return _sample(job, inference.CyclicalSGHMC, 0.15, 0.5, cycle_steps=max(job.plan.steps // _CYCLES, 1))


def _check_full_batch(job: Job) -> None:
    if job.problem.train.rows > _FULL_BATCH_MOST_ROWS:
        raise ValueError(
            f"Each of {job.method}'s thousands of steps reads every row, so it takes at most "
            f"{_FULL_BATCH_MOST_ROWS:,}; got {job.problem.train.rows:,}. Use csghmc, or call "
            f"`bl.inference.{job.method}` yourself."
        )


def _with_diagnostics_told(job: Job, posterior: BayesianModel) -> BayesianModel:
    job.tell("  ".join(f"{name} {value:.3g}" for name, value in posterior.network.diagnostics.items()))
    return posterior


@register("hmc", models=_FIXED_SHAPES, distributed=False, check=_check_full_batch)
def hmc(job: Job) -> BayesianModel:
    """Short chains from a trained network. --epochs is also the number of warm-up trajectories."""
    start = job.plain()
    warmup = job.settings.epochs or 20
    posterior = inference.hmc(
        start,
        job.dataset("train"),
        chains=_CHAINS,
        warmup=warmup,
        draws=max(-(-job.settings.samples // _CHAINS), 4),
        leapfrog_steps=min(2 * warmup, 32),
        jitter=0.2,
        monitor=job.dataset("validation").take(1),
        seed=job.seed,
        **tempering(job)._asdict(),
    )
    return _with_diagnostics_told(job, posterior)


@register("mile", models=("mlp", "lenet"), distributed=False, check=_check_full_batch)
def mile(job: Job) -> BayesianModel:
    """A chain from each of --ensemble-size briefly trained networks. Each of --epochs is 25 steps of it."""
    chains, steps = job.settings.ensemble_size, 25 * (job.settings.epochs or 16)
    draws = max(-(-job.settings.samples // chains), 1)
    posterior = inference.mile(
        job.wrap(job.network()),
        job.problem.train.dataset(job.plan.batch_size, seed=job.seed),
        chains=chains,
        start_steps=steps,
        warmup=steps // 3,
        draws=draws,
        thin=max(2 * steps // 3 // draws, 1),
        seed=job.seed,
        **tempering(job)._asdict(),
    )
    return _with_diagnostics_told(job, posterior)


@register("svgd", models=_FIXED_SHAPES, distributed=False)
def svgd(job: Job) -> BayesianModel:
    """SVGD. A Wide-ResNet's particles start near a trained network, whose batch statistics they share."""
    train, plan, trained = job.problem.train, job.plan, job.settings.architecture == "wrn"
    gain = tempering(job).prior_gain  # Particles end near modes, which a default prior shrinks too far.
    posterior = inference.svgd(
        job.plain() if trained else job.wrap(job.network()),
        train.dataset(plan.batch_size, seed=job.seed),
        particles=8,
        prior_scale=None if gain else 1.0,
        prior_gain=gain,
        jitter=0.1 if trained else 0.5,
        steps=min(plan.steps // 2, _SVGD_TABLE_STEPS) if gain and not job.settings.epochs else plan.steps,
        learning_rate=job.settings.learning_rate or (0.003 if trained else 0.03),
        seed=job.seed,
    )
    return job.with_held_out_noise(posterior)
