"""The Laplace approximation (MacKay 1992; Ritter et al. 2018; Daxberger et al. 2021)."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._checks import as_value_errors
from bayesian_layers._draws.sampling import doubled
from bayesian_layers._inputs.batch import slice_rows, unpack
from bayesian_layers._inputs.weights import spread
from bayesian_layers.inference._curvature import curvature
from bayesian_layers.inference._linear_calls import linear_layers
from bayesian_layers.inference._linearized import LinearizedNetwork
from bayesian_layers.inference._posterior import learned_noise, posterior_from, training_data, with_own_noise
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import reader_of
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.model.outputs import checked_output, output_mask

_SMALLEST_GAIN = 1e-3  # Of validation NLL, for which a narrower posterior is taken.


def laplace(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    layers: str = "last",
    structure: str = "kronecker",
    prior_precision: float | None = None,
    validation_data: Any = None,
    batch_size: int = 128,
) -> BayesianModel:
    """Adds uncertainty to a trained network without training it again, by the Laplace approximation.

    ```python
    plain = bl.BayesianModel(network, "categorical")  # A trained Keras network that returns logits.
    posterior = bl.inference.laplace(plain, x, y, validation_data=(x_val, y_val))
    ```

    The posterior is θ ~ N(θ*, (Gauss-Newton matrix + δ I)⁻¹) around the trained weights θ*. The result's
    `network.diagnostics` holds `prior_precision` and `effective_parameters`. A Gaussian likelihood's noise,
    unless it was given, is chosen by the marginal likelihood, which allows for the degrees of freedom that
    the fit has used.

    Args:
        model: a trained, plain `BayesianModel`. It is not changed.
        x: training inputs, as arrays; or a finite data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        layers: `"last"` or `"all"` of the trainable Dense and convolution layers. Other weights stay fixed.
        structure: the form of each layer's covariance: `"kronecker"` or `"diagonal"`.
        prior_precision: δ. By default, the one with the highest marginal likelihood.
        validation_data: `(x, y)` or a data set. δ is then raised for as long as their NLL falls. Use it for a
            classifier that fits its training rows almost perfectly: its curvature vanishes, and the marginal
            likelihood leaves it far too unsure.
        batch_size: the rows in the network at once.
    """
    if layers not in ("last", "all") or structure not in ("kronecker", "diagonal"):
        raise ValueError(
            "Expected layers='last' or 'all', and structure='kronecker' or 'diagonal'. "
            f"Received: {layers=}, {structure=}"
        )
    require_positive(prior_precision=prior_precision)
    require_count(batch_size=batch_size)
    data = training_data(model, x, y)
    chosen = linear_layers(model.network, doubled(slice_rows(data.first[0], slice(1))))[
        -1 if layers == "last" else 0 :
    ]
    if not chosen:
        raise ValueError("Expected a network with a trainable Dense or convolution layer. Received none.")
    batches, likelihood, noise = data.dataset(batch_size), model.likelihood, learned_noise(model)
    targets, kronecker = 0.0, structure == "kronecker"
    with as_value_errors():
        if noise is not None:
            residual, targets = _residual_scale(model, batches)
            likelihood = Gaussian(1.0, target_scale=1 / residual)
        blocks = curvature(model.network, likelihood, chosen, batches, reader_of(model), kronecker=kronecker)

    weights = [[layer.kernel, layer.bias] if layer.use_bias else [layer.kernel] for layer in chosen]
    square_norm = sum(np.sum(np.float64(w.numpy()) ** 2) for pair in weights for w in pair)
    eigenvalues = np.concatenate([block.eigenvalues.ravel() for block in blocks])
    precision, inflation = _maximise_evidence(eigenvalues, square_norm, targets, prior_precision)

    places = [id(weight) for weight in with_own_noise(model)[0].weights]
    posterior = posterior_from(
        model,
        {} if noise is None else {id(noise): np.log(residual * inflation**0.5)[None] / Gaussian.SPEED},
        LinearizedNetwork,
        blocks=[[places.index(id(weight)) for weight in pair] for pair in weights],
        kronecker=kronecker,
    )
    network = posterior.network
    for variable, value in zip(network.bases, (b for block in blocks for b in block.bases), strict=True):
        variable.assign(value)

    def use(delta: float) -> None:
        for variable, block in zip(network.scales, blocks, strict=True):
            variable.assign((block.eigenvalues / inflation + delta) ** -0.5)
        effective = np.sum(eigenvalues / (eigenvalues + inflation * delta))
        network.record({"prior_precision": delta, "effective_parameters": float(effective)})

    def validation_nll(delta: float) -> float:
        use(delta)
        return held_out(posterior, validation).nll()

    if validation_data is not None:
        validation = labelled(posterior, *unpack(validation_data)[:3]).rereadable(np.inf)
        lowest = validation_nll(precision)
        while (nll := validation_nll(3 * precision)) < lowest - _SMALLEST_GAIN:
            precision, lowest = 3 * precision, nll
    use(precision)
    return posterior


def _residual_scale(model: BayesianModel, batches: tf.data.Dataset) -> tuple[np.ndarray, float]:
    """Each output's root mean squared error, in the network's units, and the number of target values."""
    likelihood = model.likelihood

    @tf.function(reduce_retracing=True, autograph=False)
    def sums(element: Any) -> tf.Tensor:
        batch = reader_of(model).batch(element)
        returned = model.network(batch.x, training=False)
        outputs = checked_output(returned, likelihood)
        y = likelihood.targets(batch.y, outputs.shape)
        errors = (y - likelihood.target_mean) / likelihood.target_scale - outputs
        counts = tf.ones_like(errors) * spread(batch.masked_weight(output_mask(returned)), len(errors.shape))
        return tf.reduce_sum(tf.reshape(tf.stack([counts * errors**2, counts]), [2, -1, errors.shape[-1]]), 1)

    squares, counts = np.array([sums(batch) for batch in batches], np.float64).sum(0).reshape(2, -1)
    return np.sqrt(squares / counts).clip(1e-6), float(counts.sum())


def _maximise_evidence(
    eigenvalues: np.ndarray, square_norm: float, targets: float, precision: float | None
) -> tuple[float, float]:
    """The prior precision δ, and the noise variance c as a multiple of the residuals', that minimise

        -2 log evidence = n (log c + 1 / c) + δ ‖θ*‖² + Σ log(1 + λ / (c δ)) + constant,

    which is convex in (log δ, log c). n counts the `targets`; with none, c is 1.
    """
    from scipy import optimize

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        delta, c = np.exp(logs)
        ratios = eigenvalues / (c * delta)
        value = targets * (logs[1] + 1 / c) + delta * square_norm + np.log1p(ratios).sum()
        effective = np.sum(ratios / (1 + ratios))
        return value, np.array([delta * square_norm - effective, targets * (1 - 1 / c) - effective])

    bounds = [(np.log(precision),) * 2 if precision else (-20, 20), (0, 30 if targets else 0)]
    delta, c = np.exp(optimize.minimize(objective, [np.log(precision or 1), 0], jac=True, bounds=bounds).x)
    return precision or float(delta), float(c)
