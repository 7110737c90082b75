"""Initialisation by iterated Bayesian linear models (Rossi, Michiardi and Filippone 2019)."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.noise import Draw
from bayesian_layers._inputs.batch import join
from bayesian_layers._progress import progress
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.layers.maps import LinearMap
from bayesian_layers.layers.reparameterization import Reparameterization
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import learn_units, require_model, require_one_output
from bayesian_layers.model.held_out import labelled

PSEUDO_COUNT = math.exp(-4)  # Of each class, in the Dirichlet that turns a label into real targets.


@progress("Initialising")
def initialize_iblm(
    model: BayesianModel,
    x: Any,
    y: Any,
    *,
    batch_size: int = 64,
    noise_variance: float = math.exp(-2),
    seed: int = 0,
) -> None:
    """Initialises variational layers from the data, so that training converges sooner. Call it before `fit`.

    This is I-BLM (Rossi et al., 2019). It sets the posteriors of the reparameterization, local
    reparameterization and Flipout layers, in the order in which they run.

    For each output unit, a random batch goes through a draw of the layers below. One column t of the targets,
    with noise variances v, is regressed on the layer's inputs X (for a convolution, on its patches) under a
    N(0, I) prior:

        A = I + Xᵀ diag(1 / v) X,    loc = A⁻¹ Xᵀ (t / v),    scale² = 1 / diag(A)

    That is the mean-field Normal closest to the regression's posterior. Unit j takes column j, cyclically.

    Transposed convolutions, `EinsumDense` and attention keep their own start. In long training the default
    start can end up better.

    Args:
        model: a `BayesianModel` with such layers. It is changed in place.
        x: training inputs.
        y: training targets, with one vector or label for each row.
        batch_size: the rows in each regression.
        noise_variance: v for numeric targets, in the network's standardised units. For classes v follows from
            the labels.
        seed: fixes the batches and the draws.
    """
    require_model(model)
    require_count(batch_size=batch_size)
    require_positive(noise_variance=noise_variance)
    require_one_output(model, "I-BLM")
    learn_units(model, data := labelled(model, x, y))
    x, y, *_ = join(list(data.elements()))
    y = y.numpy()
    rng = np.random.default_rng(seed)

    def inputs_of_layers(network: Any, rows: np.ndarray) -> tuple[dict[int, tf.Tensor], tf.Tensor]:
        with Draw(tf.constant(rng.integers(2**31)), tf.constant(0)).active() as draw:
            outputs = network(tf.nest.map_structure(lambda a: tf.gather(a, rows), x), training=False)
        return draw.layer_inputs, tf.nest.flatten(outputs)[0]

    for network in networks_of(model.network):
        order, outputs = inputs_of_layers(network, np.arange(1))
        targets, variances = _real_targets(model.likelihood, y, outputs.shape, noise_variance)
        by_id = {id(layer): layer for layer in layers_of(network, Reparameterization)}
        layers = [by_id[key] for key in order if key in by_id]
        if not layers:
            raise ValueError(
                f"Expected reparameterization, local or Flipout layers, but '{network.name}' runs none."
            )
        for layer in layers:
            channels = layer.map.input_channels(order[id(layer)].shape)
            units, fits = layer.map.output_channels(channels), []
            # A heteroscedastic head's later units are noise scales, which the targets say nothing about.
            is_head = layer is layers[-1] and units == outputs.shape[-1]
            for unit in range(targets.shape[1] if is_head else units):
                rows, column = rng.choice(len(y), min(batch_size, len(y)), False), unit % targets.shape[1]
                design = _patches(layer.map, inputs_of_layers(network, rows)[0][id(layer)], unit)
                fits.append(_regress(design, targets[rows, column], variances[rows, column], layer.use_bias))
            _assign(layer, units, *np.stack(fits, -1))


def _real_targets(
    likelihood: Likelihood, y: np.ndarray, output_shape: tf.TensorShape, noise_variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """t and v, each `[rows, columns]`. Labels follow the log-Normal rule of Milios et al. (2018)."""
    if len(output_shape) != 2:
        raise ValueError(f"Expected outputs of shape [rows, width] for I-BLM. Received: {output_shape}")
    shape = likelihood.target_shape(tf.TensorShape([None, output_shape[1]]))
    likelihood.check_targets(tf.constant(y), shape)
    values = likelihood.targets(tf.constant(y), shape)
    if not likelihood.is_classification:
        values = values.numpy()
        values = likelihood.standardised(values) if isinstance(likelihood, Numeric) else values
        return values, np.full(values.shape, noise_variance)
    counts = likelihood.class_probabilities(values).numpy() + PSEUDO_COUNT
    variances = np.log1p(1 / counts)
    logs = np.log(counts) - variances / 2
    if logs.ndim == 3:  # A Bernoulli logit is the difference of two classes' logs.
        return logs[..., 1] - logs[..., 0], variances.sum(-1)
    # A softmax ignores a common shift. Uncentred, all targets are negative and ReLU units would start dead.
    return logs - logs.mean(), variances


def _patches(linear_map: LinearMap, inputs: tf.Tensor, unit: int) -> np.ndarray:
    """What multiplies one unit's kernel, `[rows, positions, fan-in]`: the map applied to identity kernels."""
    channels = linear_map.input_channels(inputs.shape)
    fan_in, groups = linear_map.fan_in(channels), linear_map.groups(channels)
    inputs = tf.cast(inputs, tf.float32)
    if len(linear_map.kernel_shape(channels)) > 2:
        identity = tf.tile(tf.eye(fan_in), [1, groups])
        inputs = linear_map.apply(inputs, tf.reshape(identity, [*linear_map.kernel_shape(channels)[:-1], -1]))
    patches = np.moveaxis(inputs.numpy(), linear_map.channel_axis, -1).reshape(
        len(inputs), -1, groups, fan_in
    )
    return patches[:, :, unit * groups // linear_map.output_channels(channels)]


def _regress(patches: np.ndarray, targets: np.ndarray, variances: np.ndarray, use_bias: bool) -> np.ndarray:
    """`[2, fan-in + bias]`: locations and scales. Each position repeats its row's target."""
    from sklearn.linear_model import ridge_regression

    design = patches.reshape(-1, patches.shape[-1]).astype(np.float64)
    if use_bias:
        design = np.column_stack([design, np.ones(len(design))])
    targets, precisions = (np.repeat(values, patches.shape[1]) for values in (targets, 1 / variances))
    loc = ridge_regression(design, targets, alpha=1.0, sample_weight=precisions, solver="cholesky")
    return np.stack([np.ravel(loc), (1 + precisions @ design**2) ** -0.5])


def _assign(layer: Reparameterization, units: int, loc: np.ndarray, scale: np.ndarray) -> None:
    """Writes `[fan-in + bias, fitted units]` to the first units of the kernel and the bias."""
    padded = np.pad([loc, scale], [(0, 0), (0, 0), (0, units - loc.shape[1])], constant_values=1.0)
    parts = np.split(padded, [layer.kernel_weight.size // units], 1)
    for weight, part in zip(layer.random_weights(), parts, strict=False):
        fitted = np.arange(weight.size).reshape(weight.shape) % units < loc.shape[1]
        new_loc, new_scale = part.reshape(2, *weight.shape)
        weight.assign(new_loc, new_scale, where=fitted)
