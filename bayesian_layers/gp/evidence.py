"""The marginal likelihood of GP regression, and the hyperparameters that maximise it."""

import dataclasses
import itertools
import math

import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from bayesian_layers.kernels import Kernel

ITERATIONS = 50
REACH = math.log(1e3)  # How far the search may move each hyperparameter from its start.
SMALLEST_NOISE = 1e-3  # As a share of the targets' spread.


@dataclasses.dataclass
class Observations:
    """y = basis · coefficients + f(x) + noise / sqrt(weight), as float64 arrays that lead with the rows."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    basis: np.ndarray

    def at_most(self, count: int) -> "Observations":
        """A fixed random subset of the rows."""
        rows = np.sort(np.random.default_rng(0).permutation(len(self.x))[:count])
        return Observations(self.x[rows], self.y[rows], self.weight[rows], self.basis[rows])

    def spread(self) -> float:
        """The root mean square of what the basis alone leaves of y; 1 if it leaves nothing."""
        left = self.y - self.basis @ np.linalg.lstsq(self.basis, self.y, rcond=None)[0]
        spread = float(np.sqrt(np.mean(left**2)))
        return spread if spread > 1e-7 * np.abs(self.y).max() else 1.0


class Solution:
    """The GP conditioned on some rows, with C = K + noise² / weight (Rasmussen and Williams 2006, 2.1).

    Attributes:
        root: upper triangular R, with RRᵀ = C⁻¹.
        coefficients: of the mean function, by generalised least squares.
        alpha: C⁻¹ (y - basis · coefficients).
        log_evidence: log p(y | x), summed over outputs.
    """

    def __init__(self, gram: np.ndarray, data: Observations, noise: float) -> None:
        lower = _cholesky(gram + np.diag(noise**2 / data.weight))
        self.root = scipy.linalg.lapack.dtrtri(lower, lower=True)[0].T
        y, basis = self.root.T @ data.y, self.root.T @ data.basis
        self.coefficients = np.linalg.lstsq(basis, y, rcond=None)[0]
        whitened = y - basis @ self.coefficients
        self.alpha = self.root @ whitened
        log_determinant = 2 * np.log(np.diag(lower)).sum() + len(lower) * math.log(2 * math.pi)
        self.log_evidence = -0.5 * float(np.sum(whitened**2) + y.shape[1] * log_determinant)

    def slope(self) -> np.ndarray:
        """The gradient of `log_evidence` in C."""
        upper = np.triu(scipy.linalg.lapack.dlauum(self.root)[0])
        inverse = upper + np.triu(upper, 1).T
        return 0.5 * (self.alpha @ self.alpha.T - self.alpha.shape[1] * inverse)


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """Adds to the diagonal only if it must: duplicate rows without noise make the matrix singular."""
    size = np.mean(np.diag(matrix))
    for jitter in (0, 1e-10, 1e-8, 1e-6, 1e-4):
        try:
            lower = scipy.linalg.cholesky(matrix + jitter * size * np.eye(len(matrix)), lower=True)
        except np.linalg.LinAlgError:
            continue
        if np.diag(lower).min() ** 2 > 1e-12 * size:
            return lower
    raise ValueError("Expected a positive definite kernel matrix. Raise the noise, or rescale the inputs.")


def maximise(kernel: Kernel, data: Observations, noise: float | None) -> float:
    """Sets the kernel's hyperparameters by L-BFGS, and returns the noise: the given one, or else the best."""
    variables, spread = [] if kernel.fixed or not kernel.trainable else kernel.weights, data.spread()
    if not variables and noise is not None:
        return noise
    splits = np.cumsum([math.prod(variable.shape) for variable in variables])

    def apply(point: np.ndarray) -> float:
        for variable, values in zip(variables, np.split(point, splits) if variables else [], strict=False):
            variable.assign(values.reshape(variable.shape).astype(np.float32))
        return noise or math.exp(point[-1])

    def current() -> list[float]:
        return [value for variable in variables for value in variable.numpy().ravel()]

    def negative_evidence(point: np.ndarray) -> tuple[float, np.ndarray]:
        level, values = apply(point), [variable.value for variable in variables]
        with tf.GradientTape() as tape:
            tape.watch(values)
            gram = kernel.matrix(data.x)
        solution = Solution(gram.numpy(), data, level)
        slope = solution.slope()
        gradients = tape.gradient(gram, values, tf.constant(slope), unconnected_gradients="zero")
        of_noise = 0 if noise else 2 * level**2 * np.sum(np.diag(slope) / data.weight)
        gradient = np.hstack([*(np.ravel(part) for part in gradients), of_noise]).astype(np.float64)
        return -solution.log_evidence / data.y.size, -gradient / data.y.size

    # One local optimum calls everything noise, so the search starts from the best of a small grid.
    kernels, few = [current()], data.at_most(500)
    for shrink in (1, 0.3, 0.1, 0.03) if variables else ():
        _match(kernel, data.x, shrink, spread)
        kernels.append(current())
    levels = [noise] if noise else [0.3 * spread, 0.03 * spread]

    def evidence(point: np.ndarray) -> float:
        level = apply(point)
        return Solution(kernel.matrix(few.x).numpy(), few, level).log_evidence

    start = max((np.array([*k, math.log(n)]) for k, n in itertools.product(kernels, levels)), key=evidence)
    bounds = [(value - REACH, value + REACH) for value in start[:-1]]
    bounds.append((math.log(SMALLEST_NOISE * spread), math.log(10 * spread)))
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
