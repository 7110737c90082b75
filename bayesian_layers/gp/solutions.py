"""A GP conditioned on some rows: with one noise for all outputs, or with a noise and a size for each."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg

_SINGULAR = 1e-12  # As a share of the kernel's diagonal, the least variance that a row can add.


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

    def spreads(self, *, pooled: bool) -> np.ndarray:
        """The root mean square of what the basis leaves of each output, or of all; 1 if it leaves nothing."""
        left = self.y - self.basis @ np.linalg.lstsq(self.basis, self.y, rcond=None)[0]
        axis = None if pooled else 0
        spreads = np.sqrt(np.mean(left**2, axis))
        return np.atleast_1d(np.where(spreads > 1e-7 * np.abs(self.y).max(axis), spreads, 1.0))


class Levels(NamedTuple):
    """The noise's standard deviation, and the factor of f. Each is `[outputs]`, or `[1]` for all of them."""

    noise: np.ndarray
    gain: np.ndarray


class Solution:
    """The posterior given C = K + (noise / gain)² / weight (Rasmussen and Williams 2006, 2.1).

    Attributes:
        root, precision: C⁻¹ = root · diag(precision) · rootᵀ, with a column of `precision` for each noise.
        coefficients: of the mean function, by generalised least squares.
        alpha: C⁻¹ (y - basis · coefficients).
        log_evidence: log p(y | x), summed over outputs.
    """

    def __init__(self, gram: np.ndarray, data: Observations, levels: Levels) -> None:
        self._weight, self._gain, self._ratio = data.weight, levels.gain, (levels.noise / levels.gain) ** 2
        factorise = _by_cholesky if len(self._ratio) == 1 else _by_eigenvectors
        self.root, self.precision, log_determinant = factorise(gram, data.weight, self._ratio)
        y, basis = self.root.T @ data.y, self.root.T @ data.basis
        groups = zip(np.sqrt(self.precision).T[..., None], np.hsplit(y, len(self._ratio)), strict=True)
        self.coefficients = np.hstack(
            [np.linalg.lstsq(weight * basis, weight * part, rcond=None)[0] for weight, part in groups]
        )
        residuals = y - basis @ self.coefficients
        self.alpha = self.root @ (self.precision * residuals)
        self._misfit = np.sum(self.precision * residuals**2, 0) / self._gain**2
        normaliser = log_determinant + len(y) * np.log(2 * math.pi * self._gain**2)
        self.log_evidence = -0.5 * float(np.sum(self._misfit + normaliser))

    def slopes(self) -> tuple[np.ndarray, Levels]:
        """The gradients of `log_evidence`: in K, and in the logarithms of the levels."""
        alpha, groups = self.alpha / self._gain, len(self._ratio)
        if groups == 1:
            upper = np.triu(scipy.linalg.lapack.dlauum(self.root)[0])
            inverses = alpha.shape[1] * (upper + np.triu(upper, 1).T)
        else:
            inverses = (self.root * self.precision.sum(1)) @ self.root.T
        traces = (1 / self._weight) @ self.root**2 @ self.precision
        of_noise = self._ratio * ((1 / self._weight) @ alpha**2 - traces)
        of_gain = self._misfit - len(alpha) - of_noise
        by_group = (part.reshape(groups, -1).sum(1) for part in (of_noise, of_gain))
        return 0.5 * (alpha @ alpha.T - inverses), Levels(*by_group)


def _by_cholesky(gram: np.ndarray, weight: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, ...]:
    """The root, the precision and log |C| for one noise. The root is upper triangular."""
    lower = _cholesky(gram + np.diag(ratio / weight))
    root = scipy.linalg.lapack.dtrtri(lower, lower=True)[0].T
    return root, np.ones((len(gram), 1)), 2 * np.log(np.diag(lower)).sum()


def _by_eigenvectors(gram: np.ndarray, weight: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same for several noises, which move only the eigenvalues and so share a root."""
    scale = np.sqrt(weight)[:, None]
    values, vectors = scipy.linalg.eigh(scale * gram * scale.T, driver="evd")
    variances = np.maximum(np.maximum(values, 0)[:, None] + ratio, _SINGULAR * values.mean())
    return scale * vectors, 1 / variances, np.log(variances).sum(0) - np.log(weight).sum()


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """Adds to the diagonal only if it must: duplicate rows without noise make the matrix singular."""
    size = np.mean(np.diag(matrix))
    for jitter in (0, 1e-10, 1e-8, 1e-6, 1e-4):
        try:
            lower = scipy.linalg.cholesky(matrix + jitter * size * np.eye(len(matrix)), lower=True)
        except np.linalg.LinAlgError:
            continue
        if np.diag(lower).min() ** 2 > _SINGULAR * size:
            return lower
    raise ValueError("Expected a positive definite kernel matrix. Raise the noise, or choose another kernel.")
