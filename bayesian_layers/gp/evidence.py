"""The hyperparameters that maximise the marginal likelihood of GP regression."""

import itertools
import math

import numpy as np
import scipy.optimize
import tensorflow as tf

from bayesian_layers.gp.solutions import Levels, Observations, Solution
from bayesian_layers.kernels import Kernel

ITERATIONS = 50
REACH = math.log(1e3)  # How far the search may move each hyperparameter from its start.
SMALLEST_NOISE = 1e-4  # As a share of the targets' spread.


def maximise(
    kernel: Kernel,
    data: Observations,
    noise: float | np.ndarray | None,
    *,
    own_noise: bool = False,
    own_gain: bool = False,
) -> Levels:
    """Sets the kernel's hyperparameters by L-BFGS, and returns the best levels.

    Args:
        noise: fixes the noise.
        own_noise: whether each output has a noise of its own.
        own_gain: whether, with that, each has its own factor of f, unless the kernel is fixed.
    """
    variables = [] if kernel.fixed or not kernel.trainable else kernel.weights
    spreads = data.spreads(pooled=not own_noise)
    typical, ones = math.exp(np.log(spreads).mean()), np.ones_like(spreads)
    if not variables and noise is not None:
        return Levels(noise * ones, ones)
    learns_gain = own_gain and bool(variables) and len(spreads) > 1
    splits = np.cumsum([len(spreads), len(spreads), *(math.prod(variable.shape) for variable in variables)])

    def apply(point: np.ndarray) -> Levels:
        """A point holds the logarithms of the levels, and then the kernel's variables."""
        log_noise, log_gain, *rest = np.split(point, splits[:-1])
        for variable, values in zip(variables, rest, strict=True):
            variable.assign(values.reshape(variable.shape).astype(np.float32))
        return Levels(np.exp(log_noise), np.exp(log_gain))

    def current() -> list[float]:
        return [value for variable in variables for value in variable.numpy().ravel()]

    def negative_evidence(point: np.ndarray) -> tuple[float, np.ndarray]:
        levels, values = apply(point), [variable.value for variable in variables]
        with tf.GradientTape() as tape:
            tape.watch(values)
            gram = kernel.matrix(data.x)
        solution = Solution(gram.numpy(), data, levels)
        of_gram, of_levels = solution.slopes()
        gradients = tape.gradient(gram, values, tf.constant(of_gram), unconnected_gradients="zero")
        gradient = np.hstack([of_levels.noise * (noise is None), of_levels.gain * learns_gain])
        gradient = np.hstack([gradient, *(np.ravel(part) for part in gradients)])
        # Without the targets' units, which would move the point where the search stops.
        return -solution.log_evidence / data.y.size - math.log(typical), -gradient / data.y.size

    # One local optimum calls everything noise, so the search starts from the best of a small grid.
    kernels, few = [current()], data.at_most(500)
    for shrink in (1, 0.3, 0.1, 0.03) if variables else ():
        _match(kernel, data.x, shrink, typical)
        kernels.append(current())
    noises = [0.3 * spreads, 0.03 * spreads] if noise is None else [noise * ones]
    log_gain = np.log(spreads / typical) * learns_gain

    def evidence(point: np.ndarray) -> float:
        levels = apply(point)
        return Solution(kernel.matrix(few.x).numpy(), few, levels).log_evidence

    grid = (np.hstack([np.log(n), log_gain, k]) for k, n in itertools.product(kernels, noises))
    start = max(grid, key=evidence)
    bounds = np.stack([start - REACH, start + REACH], 1)
    if noise is None:
        bounds[: len(spreads)] = np.log(np.outer(spreads, [SMALLEST_NOISE, 10]))
    options = {"maxiter": ITERATIONS, "maxfun": 2 * ITERATIONS, "ftol": 1e-6}
    found = scipy.optimize.minimize(
        negative_evidence, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return apply(found.x)


def _match(kernel: Kernel, x: np.ndarray, shrink: float, spread: float) -> None:
    """Puts the length scales at a share of the inputs' extent, and the prior's spread at the targets'."""
    deviation = x.std(0)
    typical = float(np.sqrt(np.mean(deviation**2))) or 1.0
    extent = np.where(deviation > 0, deviation, typical) if kernel.per_input else np.full(x.shape[1], typical)
    kernel.rescale(shrink * x.shape[1] ** 0.5 * extent / kernel.length_scale.numpy(), 1.0)
    kernel.rescale(np.ones(x.shape[1]), spread / (np.sqrt(np.mean(kernel.diagonal(x))) or spread))
