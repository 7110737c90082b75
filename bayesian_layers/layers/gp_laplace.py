"""The arithmetic of a GP head's Laplace posterior, in float64. Matrices may lead with an axis of classes."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from bayesian_layers.likelihoods import Likelihood


def row_curvature(kind: str, outputs: tf.Tensor, likelihood: Likelihood) -> tf.Tensor:
    """What each row adds to the precision for each unit of φᵀφ: `[..., 1]`, or `[..., classes]`."""
    if kind == "gaussian":
        return likelihood.observation_precision(outputs)[..., None]
    p = likelihood.mean(likelihood.parameters(outputs))
    return p * (1 - p) if kind == "multiclass" else tf.reduce_max(p * (1 - p), -1, keepdims=True)


def accumulate(gram: np.ndarray, features: np.ndarray, weight: np.ndarray) -> None:
    """gram += Σᵢ weightᵢ φᵢᵀφᵢ, in place."""
    width = features.shape[-1]
    features = features.reshape(-1, width).astype(np.float64)
    for total, column in zip(
        gram.reshape(-1, width, width), weight.reshape(len(features), -1).T, strict=True
    ):
        rows = features * np.sqrt(column, dtype=np.float64)[:, None]
        total += rows.T @ rows


def conditioned(root: np.ndarray | None, gram: np.ndarray) -> np.ndarray:
    """R' with R'R'ᵀ = ((RRᵀ)⁻¹ + gram)⁻¹. None stands for R = I. Rounding in R cannot make this fail."""
    width = gram.shape[-1]
    whitened = gram if root is None else np.swapaxes(root, -1, -2) @ gram @ root
    lower = np.linalg.cholesky(np.eye(width) + whitened).reshape(-1, width, width)
    inverse = np.reshape([scipy.linalg.lapack.dtrtri(one, lower=True)[0].T for one in lower], gram.shape)
    return inverse if root is None else root @ inverse


def mode_shift(
    root: np.ndarray, batches: Sequence[Sequence[tf.Tensor]], likelihood: Likelihood
) -> np.ndarray:
    """How far new rows move the mode of β, `[features, outputs]`, from a N(β, RRᵀ) prior.

    Each batch is (features, present outputs, targets, sample weights). The search is over u, with a shift of
    R u, in which the prior is N(0, I). Under a Gaussian likelihood this is Bayes's rule exactly.
    """
    shape = (root.shape[-1], batches[0][1].shape[-1])

    def times(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return matrix @ columns if matrix.ndim == 2 else (matrix @ columns.T[..., None])[..., 0].T

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        shift = tf.constant(times(root, flat.reshape(shape)), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(shift)
            nll = 0.0
            for features, outputs, y, weight in batches:
                parameters = likelihood.parameters((outputs + tf.tensordot(features, shift, 1))[:, None])
                nll -= tf.reduce_sum(tf.cast(likelihood.log_prob(parameters, y, weight), tf.float64))
        gradient = times(np.swapaxes(root, -1, -2), tape.gradient(nll, shift).numpy())
        return float(nll) + flat @ flat / 2, gradient.ravel() + flat

    options = {"maxiter": 500, "ftol": 1e-9, "maxcor": 30}
    found = scipy.optimize.minimize(
        objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B", options=options
    )
    return times(root, found.x.reshape(shape)).astype(np.float32)
