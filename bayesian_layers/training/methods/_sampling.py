"""What MCMC, SVGD and SWAG share."""

import math
from typing import Any

import tensorflow as tf

from bayesian_layers import inference
from bayesian_layers.data import Dataset
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job

FIXED_SHAPES = ("mlp", "lenet", "wrn")
_STATISTICS_BATCHES = 16
_STEPS_ON_A_TABLE = 4000
_FULL_BATCH_MOST_ROWS = 20_000
_LEAST_STRENGTH = 0.06
_GAIN_FOR_NUMBERS, _GAIN_FOR_CLASSES = 0.7, 1.4


def statistics_inputs(job: Job) -> tf.data.Dataset:
    """Enough random training rows for one sample's batch-normalisation statistics."""
    return job.shuffled_batches().take(_STATISTICS_BATCHES)


def choose_prior(planner: Planner) -> None:
    """For a small table, the samplers' `prior_gain` and `temperature`. Other data gets their own defaults.

    Numbers learn their noise, and are sampled at temperature 1. A softmax cannot learn that labels are free
    of noise, and its posterior is then too unsure (Aitchison, 2021; Kapoor et al., 2022).
    """
    if planner.strength is None:
        return
    strength = round(max(planner.strength, _LEAST_STRENGTH), 2)  # So that all workers agree.
    if planner.dataset.task == "regression":
        reason = "The noisier or more linear the table, the tighter the prior."
        planner.choose_own(reason, prior_gain=_GAIN_FOR_NUMBERS / strength**0.5)
    else:
        temperature = strength**1.6
        reason = "The cleaner the labels, the wider the prior and the lower the temperature."
        planner.choose_own(
            reason, prior_gain=_GAIN_FOR_CLASSES / temperature ** (1 / 3), temperature=temperature
        )


def choose_chain(planner: Planner, haste: float) -> None:
    """For a sampler on batches. Its rate is divided by its temperature to the power of `haste`."""
    choose_prior(planner)
    plan, is_quick = planner.plan, planner.is_mlp and planner.dataset.is_table
    times = math.ceil(_STEPS_ON_A_TABLE / plan.steps) if is_quick else 3
    planner.choose("A chain needs more steps than an optimiser.", epochs=times * plan.epochs)
    planner.choose("A sampler has a prior, and keeps its samples.", weight_decay=0.0, l2=0.0, keep_best=False)
    rate = 0.1 * plan.learning_rate / plan.own.get("temperature", 1.0) ** haste
    planner.choose("It is a tenth of an optimiser's, and more for a cold chain.", learning_rate=rate)


def run_chain(job: Job, kind: type[inference.SGLD], share: float, **options: Any) -> BayesianModel:
    """Runs a sampler that spends `share` of the steps after burn-in collecting --samples samples."""
    job = job.member(0)  # The one chain, after which its checkpoint is named.
    plan, samples = job.plan, max(job.options.samples, 2)
    burn_in = plan.steps // 4
    optimizer = kind(
        plan.learning_rate, num_examples=job.dataset.train.rows, seed=job.seed, **plan.own, **options
    )
    thin = max(int(share * (plan.steps - burn_in)) // samples, 1)
    collector = inference.SampleCollector(burn_in=burn_in, thin=thin, max_samples=2 * samples)
    job.fit(job.wrap(job.network()), optimizer, callbacks=[collector])
    return collector.posterior(statistics_inputs(job))


def check_full_batch(method: str, dataset: Dataset) -> None:
    if dataset.train.rows > _FULL_BATCH_MOST_ROWS:
        raise ValueError(
            f"Each of {method}'s thousands of steps reads every row, so it takes at most "
            f"{_FULL_BATCH_MOST_ROWS:,}; got {dataset.train.rows:,}. Use csghmc, or call "
            f"`bl.inference.{method}` yourself."
        )


def tell_diagnostics(job: Job, posterior: BayesianModel) -> None:
    job.tell("  ".join(f"{name} {value:.3g}" for name, value in posterior.network.diagnostics.items()))
