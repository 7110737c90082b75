"""Hamiltonian Monte Carlo (Neal 2011) and the No-U-Turn sampler (Hoffman and Gelman 2014)."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import mcmc

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._inputs.batch import join, rows_in
from bayesian_layers._progress import progress
from bayesian_layers.inference._density import Density
from bayesian_layers.inference._diagnostics import (
    FEWEST_EFFECTIVE_SAMPLES,
    convergence,
    faults,
    normal_scores,
)
from bayesian_layers.inference._posterior import in_units_of, posterior_from, training_data
from bayesian_layers.inference._prior import WeightPrior
from bayesian_layers.model import BayesianModel

MONITORED_ROWS = 64
DIVERGENCE = 1000.0  # The rise in energy at which a trajectory has left the posterior.
_WARMUP, _JUDGED_DRAWS, _MOST_THINNING = 200, 100, 16


@progress("Sampling")
def hmc(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 100,
    thin: int | None = None,
    leapfrog_steps: int | None = None,
    max_tree_depth: int = 8,
    target_acceptance: float = 0.8,
    temperature: float = 1.0,
    prior_scale: float | None = None,
    prior_gain: float | None = None,
    jitter: float = 0.5,
    monitor: Any = None,
    batch_size: int = 2048,
    seed: int = 0,
) -> BayesianModel:
    """Samples a small network's posterior by Hamiltonian Monte Carlo. It is slow, but a good reference.

    Every gradient is over all the rows. By default it uses the No-U-Turn sampler (NUTS).

    ```python
    plain = bl.BayesianModel(bl.models.mlp((8,), 1, hidden_units=(16,)), "gaussian")
    posterior = bl.inference.hmc(plain, x, y)
    print(posterior.network.diagnostics)
    ```

    The result averages over `chains · draws` samples. Its diagnostics are `r_hat`, `effective_samples`,
    `acceptance`, `divergences` and `step_size`. The chains run until these are good, and it raises if that
    would take over 1,600 iterations. With `warmup` or `thin` they run as you say, and a warning tells of poor
    diagnostics.

    Args:
        model: a plain `BayesianModel`, trained or not. It is not changed.
        x: training inputs, as arrays; or a finite data set of `(x, y)` batches. They are held in memory.
        y: the targets, unless `x` is a data set.
        chains: the number of independent chains.
        warmup: the number of iterations to discard, during which each chain's step size is tuned; by
            default 200.
        draws: the number of samples that each chain keeps; at least 4.
        thin: the number of iterations between those samples; by default, as many as it takes to converge.
        leapfrog_steps: a fixed length for each trajectory, in place of NUTS.
        max_tree_depth: NUTS takes at most 2 to this power steps in a trajectory.
        target_acceptance: the acceptance rate that tuning aims for. Raise it if trajectories diverge.
        temperature: 1 samples the posterior, and less a sharper one.
        prior_scale: one standard deviation for the Normal prior of every weight, in place of `prior_gain`.
        prior_gain: kernels have a Normal prior of scale `prior_gain` · sqrt(2 / fan-in), and other weights of
            scale 1. By default it is 3 for classes, and 1 for numbers.
        jitter: chains start at the model's weights plus Normal noise. This is the noise's size, in prior
            scales at a gain of 1.
        monitor: inputs whose predictions are checked for convergence; by default, some training rows.
        batch_size: the rows in the network at once. It bounds the memory, and does not change the posterior.
        seed: fixes the chains.
    """
    require_count(chains=chains, warmup=warmup, draws=draws, thin=thin, batch_size=batch_size)
    require_count(leapfrog_steps=leapfrog_steps, max_tree_depth=max_tree_depth)
    require_positive(jitter=jitter)
    if draws < 4 or not 0 < target_acceptance < 1:
        raise ValueError(
            "Expected at least 4 draws, for R-hat, and a `target_acceptance` between 0 and 1. "
            f"Received: {draws=}, {target_acceptance=}"
        )
    data, prior = training_data(model, x, y), WeightPrior(prior_scale, prior_gain)
    with in_units_of(model, data, prior):
        rows = join(list(data.elements(batch_size)))
        if monitor is None:
            spacing = -(-int(rows_in(rows)) // MONITORED_ROWS)
            monitor = tf.nest.map_structure(lambda part: part[::spacing], rows[0])
        else:
            batches = training_data(model, monitor, None, labelled=False).elements(batch_size)
            monitor = join([batch[0] for batch in batches])
        density = Density(model, int(rows_in(rows)), prior, temperature)
        sampler = _Chains(
            _over_all_rows(density, rows, batch_size),
            lambda position: model.likelihood.mean(density.parameters(position, monitor)),
            density.starts(chains, jitter, seed),
            tf.fill([chains, 1], 0.1 * (temperature / density.rows) ** 0.5),
            leapfrog_steps,
            max_tree_depth,
            target_acceptance,
            seed,
        )
        if warmup is None and thin is None:
            positions, diagnostics = _until_converged(sampler, draws)
        else:
            positions, diagnostics = sampler.run(warmup or _WARMUP, draws, thin or 1)
            if found := faults(diagnostics, draws * chains):
                warnings.warn(
                    f"The chains may not represent the posterior: {'; '.join(found)}. Raise `warmup` and "
                    "`thin`, or leave both out to run until the chains converge.",
                    stacklevel=3,
                )
        samples = density.samples(tf.reshape(positions, [draws * chains, -1]))
        return posterior_from(model, samples, diagnostics=diagnostics)


@dataclasses.dataclass
class _Chains:
    """Each run goes on from the `position` and the `step_size` at which the last one ended."""

    log_prob: Callable[[tf.Tensor], tf.Tensor]
    predict: Callable[[tf.Tensor], tf.Tensor]
    position: tf.Tensor
    step_size: tf.Tensor
    leapfrog_steps: int | None
    max_tree_depth: int
    target_acceptance: float
    seed: int
    runs: int = 0

    def run(self, warmup: int, draws: int, thin: int) -> tuple[tf.Tensor, dict[str, float]]:
        """The positions `[draws, chains, size]`, and their diagnostics."""
        if self.leapfrog_steps:
            kernel = mcmc.HamiltonianMonteCarlo(self.log_prob, self.step_size, self.leapfrog_steps)
        else:
            kernel = mcmc.NoUTurnSampler(self.log_prob, self.step_size, self.max_tree_depth, DIVERGENCE)
        kernel = mcmc.DualAveragingStepSizeAdaptation(kernel, warmup, self.target_acceptance)
        self.runs += 1

        @tf.function(autograph=False)
        def sample(start: tf.Tensor) -> Any:
            schedule = {"num_burnin_steps": warmup, "num_steps_between_results": thin - 1}
            seed = (self.seed, self.runs)
            return mcmc.sample_chain(draws, start, kernel=kernel, trace_fn=self._trace, seed=seed, **schedule)

        positions, (predictions, acceptance, diverged, step_sizes) = sample(self.position)
        self.position, self.step_size = positions[-1], step_sizes[-1]
        return positions, convergence(normal_scores(predictions.numpy())) | {
            "acceptance": float(np.mean(acceptance)),
            "divergences": int(np.sum(diverged)),
            "step_size": float(np.mean(self.step_size)),
        }

    def _trace(self, position: tf.Tensor, results: Any) -> tuple[tf.Tensor, ...]:
        inner = results.inner_results
        diverged = ~(inner.log_accept_ratio > -DIVERGENCE) if self.leapfrog_steps else inner.has_divergence
        acceptance = tf.where(diverged, 0.0, tf.exp(tf.minimum(inner.log_accept_ratio, 0)))
        return tf.map_fn(self.predict, position), acceptance, diverged, results.new_step_size


def _until_converged(chains: _Chains, draws: int) -> tuple[tf.Tensor, dict[str, float]]:
    """Makes ever longer runs, each with the earlier ones as its burn-in. It keeps `draws` of the last."""
    judged, thin = max(draws, _JUDGED_DRAWS), 1
    while True:
        positions, diagnostics = chains.run(_WARMUP if thin == 1 else _WARMUP // 2, judged, thin)
        if not (found := faults(diagnostics, judged * len(chains.position))):
            return tf.gather(positions, np.arange(draws) * judged // draws), diagnostics
        # Twice the length that should just do, since a short run overrates its effective samples.
        shortfall = FEWEST_EFFECTIVE_SAMPLES / max(diagnostics["effective_samples"], 1)
        if thin == _MOST_THINNING or thin * shortfall > _MOST_THINNING:
            raise ValueError(
                f"Expected the chains to converge, but {' and '.join(found)}, so they would need over "
                f"{_MOST_THINNING * judged:,} iterations. Use a smaller network, or the method `mile` or "
                "`csghmc`. In Python, `warmup=` and `thin=` run chains of any length, and return them."
            )
        thin = min(math.ceil(2 * thin * max(shortfall, 1)), _MOST_THINNING)
        if diagnostics["divergences"]:
            chains.target_acceptance = (1 + chains.target_acceptance) / 2


def _over_all_rows(density: Density, rows: Any, batch_size: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """The log density of each chain, with the gradient that was found beside it."""

    @tf.custom_gradient
    def log_prob(positions: tf.Tensor) -> Any:
        value, gradient = density.total(positions, rows, batch_size)

        def backward(upstream: tf.Tensor, variables: Any = ()) -> Any:
            result = upstream[:, None] * gradient
            return (result, [None] * len(variables)) if variables else result

        return value, backward

    return log_prob
