"""The Laplace approximation (MacKay 1992; Ritter et al. 2018; Daxberger et al. 2021)."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._checks import as_value_errors
from bayesian_layers._draws.sampling import doubled
from bayesian_layers._inputs.batch import Batch, slice_rows, unpack
from bayesian_layers._inputs.sources import Data
from bayesian_layers._inputs.weights import spread
from bayesian_layers._progress import progress
from bayesian_layers.inference._curvature import curvature
from bayesian_layers.inference._linear_calls import last_linear_layer, linear_layers
from bayesian_layers.inference._linearized import LinearizedNetwork
from bayesian_layers.inference._posterior import learned_noise, posterior_from, training_data, with_own_noise
from bayesian_layers.inference._refit_noise import refit_noise_to
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import network_values, reader_of
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.model.outputs import output_mask

_SMALLEST_GAIN = 1e-3  # Of validation NLL, for which a narrower posterior is taken.
# What the draws may add to the training rows' NLL: so much, plus this share of it. A density's NLL has no
# natural zero, so it gets the share of one nat.
_LEAST_COST, _COST_SHARE = 1e-3, 0.02
_CHECKED_ROWS, _CHECKED_BATCH = 1024, 128
_STEP, _MOST_STEPS = 3.0, 50


@progress("Fitting the posterior")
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
    plain = bl.BayesianModel(network, "categorical")  # A trained Keras network.
    posterior = bl.inference.laplace(plain, x, y)
    ```

    The posterior is θ ~ N(θ*, (Gauss-Newton matrix + δ I)⁻¹) around the trained weights θ*. The result's
    `network.diagnostics` holds `prior_precision` and `effective_parameters`. A Gaussian likelihood's noise,
    unless it was given, comes from the validation rows. Without any, it is the larger of the model's own and
    the one with the highest marginal likelihood.

    With more than 32 outputs, or a likelihood whose KL has no formula, the Gauss-Newton matrix is an unbiased
    random estimate.

    Args:
        model: a trained, plain `BayesianModel`. It is not changed.
        x: training inputs, as arrays; or a finite data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        layers: `"last"` or `"all"` of the trainable Dense and convolution layers. Other weights stay fixed.
        structure: the form of each layer's covariance: `"kronecker"` or `"diagonal"`.
        prior_precision: δ. By default, the one with the highest marginal likelihood, raised until the
            posterior predicts the training rows about as well as the network does.
        validation_data: `(x, y)` or a data set. δ is then raised for as long as their NLL falls.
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
    model._units.require_unblurred(data)
    example = doubled(slice_rows(data.first[0], slice(1)))
    chosen = linear_layers(model.network, example)
    if not chosen:
        raise ValueError("Expected a network with a trainable Dense or convolution layer. Received none.")
    if layers == "last":
        chosen = [last_linear_layer(model.network, chosen, example)]
    batches, likelihood, noise = data.dataset(batch_size), model.likelihood, learned_noise(model)
    targets, kronecker = 0.0, structure == "kronecker"
    with as_value_errors():
        if noise is not None:
            residual, targets = _residual_scale(model, batches)
            likelihood = Gaussian(1.0, target_scale=1 / residual)
        blocks = curvature(model, likelihood, chosen, batches, kronecker=kronecker)

    weights = [[layer.kernel, layer.bias] if layer.use_bias else [layer.kernel] for layer in chosen]
    square_norm = sum(np.sum(np.float64(w.numpy()) ** 2) for pair in weights for w in pair)
    eigenvalues = np.concatenate([block.eigenvalues.ravel() for block in blocks])
    precision, inflation = _maximise_evidence(eigenvalues, square_norm, targets, prior_precision)

    places = [id(weight) for weight in with_own_noise(model)[0].weights]
    samples = {}
    if noise is not None:
        raw = np.log(residual * inflation**0.5) / Gaussian.SPEED
        # The model's own may come from held-out rows, whose errors the training rows cannot show.
        samples[id(noise)] = (raw if model.likelihood.is_unfitted() else np.maximum(raw, noise.numpy()))[None]
    posterior = posterior_from(
        model,
        samples,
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

    def nll(rows: Data, delta: float) -> float:
        use(delta)
        if noise is not None:
            refit_noise_to(posterior, rows)
        return held_out(posterior, rows).nll()

    use(precision)
    if validation_data is not None:
        validation = labelled(posterior, *unpack(validation_data)[:3]).rereadable(np.inf)
        nll(validation, _best_precision(functools.partial(nll, validation), precision))
    elif prior_precision is None and not isinstance(likelihood, Gaussian):
        on_training_rows = functools.partial(nll, _SomeBatches(data))
        plain = on_training_rows(math.inf)
        ceiling = plain + _LEAST_COST + _COST_SHARE * (plain if likelihood.is_classification else 1.0)
        use(_harmless_precision(on_training_rows, precision, ceiling))
    return posterior


def _harmless_precision(nll: Callable[[float], float], precision: float, ceiling: float) -> float:
    """The first precision, from this one up, whose NLL is within `ceiling`.

    The approximation takes the log-likelihood for a parabola, as only a Gaussian's is. That of a row which a
    classifier fits well is flat nearby and steep further off, so the draws can contradict the very rows that
    they were fitted to.
    """
    for _ in range(_MOST_STEPS):
        if nll(precision) <= ceiling:
            break
        precision *= _STEP
    return precision


def _best_precision(nll: Callable[[float], float], precision: float) -> float:
    """Raises the precision until held-out rows are no worse off than with no spread, and gain no more."""
    nll = functools.cache(nll)
    precision = _harmless_precision(nll, precision, nll(math.inf) + _SMALLEST_GAIN)
    while nll(_STEP * precision) < nll(precision) - _SMALLEST_GAIN:
        precision *= _STEP
    return precision


class _SomeBatches(Data):
    """About `_CHECKED_ROWS` rows from all over the data, kept in memory."""

    def __init__(self, data: Data) -> None:
        spacing = math.ceil(data.count() / _CHECKED_ROWS)
        self._kept = list(itertools.islice(data.batches(_CHECKED_BATCH), 0, None, spacing))

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        return iter(self._kept)


def _residual_scale(model: BayesianModel, batches: tf.data.Dataset) -> tuple[np.ndarray, float]:
    """Each output's root mean squared error, in the network's units, and the number of target values."""
    likelihood = model.likelihood

    @tf.function(reduce_retracing=True, autograph=False)
    def sums(element: Any) -> tf.Tensor:
        batch = reader_of(model).batch(element)
        returned = model.network(batch.x, training=False)
        outputs = network_values(model, returned)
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
