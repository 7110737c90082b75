"""The Gaussian-process output layer of SNGP."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_choice, require_count, require_positive
from bayesian_layers._compat.private import output_source
from bayesian_layers._config import register
from bayesian_layers._inputs.weights import spread
from bayesian_layers.kernels.column_scales import column_scales, has_one_unit
from bayesian_layers.layers import gp_laplace
from bayesian_layers.layers.base import PosteriorBatch, VariationalLayer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.noise_free_posterior import NoiseFreePosterior
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.posteriors.base import read

_NEAR_ONE = (0.125, 3.0)  # The scales of inputs that the default length scale suits as they are.
_UNTRAINED = "untrained"


@register
class RandomFeatureGaussianProcess(VariationalLayer, NoiseFreePosterior):
    """A Gaussian-process output layer, whose uncertainty grows with the distance from the training data.

    It replaces a network's last `Dense` layer, and needs only one forward pass. With `SpectralNormalization`
    on the hidden layers, the network is an SNGP (Liu et al., 2020).

    ```python
    hidden = bl.SpectralNormalization(keras.layers.Dense(64, activation="relu"))
    network = keras.Sequential([keras.Input((8,)), hidden, bl.RandomFeatureGaussianProcess(3)])
    model = bl.BayesianModel(network, "categorical")
    ```

    The layer computes f(x) = φ(x)β + b over random Fourier features φ. Training finds the mode of β under a
    N(0, I) prior. `BayesianModel.fit` then makes one more pass over the data for the Laplace posterior:

        precision = I + Σᵢ wᵢ φ(xᵢ)ᵀφ(xᵢ),    variance(x) = φ(x) precision⁻¹ φ(x)ᵀ

    By default all outputs share it, and wᵢ is the row's sample weight, divided in regression by its noise
    variance. Classes are predicted by softmax(f / sqrt(1 + mean_field_factor · variance)).

    Outside a `BayesianModel` the layer returns f. It does not normalise each row, which would hide a shift.
    As a network's first layer, it takes its inputs' units from the first `fit`.
    After random layers, such as dropout, the precision and the variance are computed with their noise off.

    Args:
        units: the number of outputs.
        num_features: the number of random features. More approximate the kernel better, and cost more.
        length_scale: the RBF kernel's length scale; by default the square root of the input's width.
        amplitude: the prior's standard deviation of f. By default 5, or sqrt(units) if that is more, since a
            tighter prior leaves a model with many classes underconfident.
        mean_field_factor: how strongly the variance softens the probabilities. π/8 is the probit
            approximation. The variance of the draws is scaled to match. `bl.gp.fit_mean_field_factor` tunes
            it.
        laplace: `"gaussian"`, as above. For classes, `"logistic"` multiplies wᵢ by the largest p(1 - p) of
            the row's classes, and `"multiclass"` keeps a precision for each class, with its own p(1 - p).
        prediction: `"mean-field"` integrates f out in closed form; `"sampled"` averages the draws.
        use_bias: whether to add the bias b.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    can_update = True

    def __init__(
        self,
        units: int,
        *,
        num_features: int = 1024,
        length_scale: float | None = None,
        amplitude: float | None = None,
        mean_field_factor: float = math.pi / 8,
        laplace: str = "gaussian",
        prediction: str = "mean-field",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units, num_features=num_features)
        amplitude = max(5.0, math.sqrt(units)) if amplitude is None else amplitude
        require_positive(mean_field_factor=mean_field_factor)
        require_choice("laplace", laplace, ("gaussian", "logistic", "multiclass"))
        require_choice("prediction", prediction, ("mean-field", "sampled"))
        self.set_options(
            units=units,
            num_features=num_features,
            length_scale=length_scale,
            amplitude=amplitude,
            mean_field_factor=mean_field_factor,
            laplace=laplace,
            prediction=prediction,
            use_bias=use_bias,
        )
        self.random_features = RandomFourierFeatures(
            num_features, length_scale=length_scale, amplitude=amplitude, seed=self.seed, dtype="float32"
        )
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True
        self._was_saved_trained = False

    def build(self, input_shape: Shape) -> None:
        self.random_features.build(input_shape)
        self.input_spec = self.random_features.input_spec
        width = self.num_features
        # Small but not zero, so that the layers below get a gradient from the first step.
        start = keras.initializers.RandomNormal(stddev=0.01, seed=self.seed)
        self.kernel = self.add_weight((width, self.units), start, name="kernel", autocast=False)
        self.bias = (
            self.add_weight((self.units,), "zeros", name="bias", autocast=False) if self.use_bias else None
        )
        shape = (self.units, width, width) if self.laplace == "multiclass" else (width, width)
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.precision = self.add_weight(shape, name="precision", **fixed)
        # R, with RRᵀ = precision⁻¹. The variance ‖φR‖² cannot come out negative.
        self.covariance_root = self.add_weight(shape, name="covariance_root", **fixed)
        # The logarithm of what validation data has made of `mean_field_factor`, over its given value.
        self.log_tuning = self.add_weight((), name="log_tuning", **fixed)
        self.add_kl_loss(self.kernel)

    @property
    def takes_origins(self) -> bool:
        """Whether the layer is untrained, so that the units of its inputs may still be chosen."""
        return self.trainable and self._is_untrained()

    def _is_untrained(self) -> bool:
        if not self.built or self.fingerprint.numpy() or self._was_saved_trained:
            return False
        if self.num_examples is None:  # Then only a `fit` sets N.
            return not self.known_examples.numpy()
        # The count of rows is not saved, but a bias that has left zero is.
        return not (self.row_counter.rows.numpy() or (self.bias is not None and self.bias.numpy().any()))

    def _hides_training(self) -> bool:
        """Whether its saved variables may be those of a trained layer, with no bias to tell."""
        return self.built and not self.use_bias and bool(self.known_examples.numpy())

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._hides_training() and self._is_untrained():
            store[_UNTRAINED] = 1

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name != _UNTRAINED})
        self._was_saved_trained = self._hides_training() and _UNTRAINED not in names

    @property
    def needs_adapting(self) -> bool:
        """Whether its inputs are the network's own, and its default length scale has yet to meet them."""
        inputs = getattr(self, "input", None)
        source = output_source(inputs)[0] if isinstance(inputs, keras.KerasTensor) else None
        return (
            isinstance(source, keras.layers.InputLayer) and self.length_scale is None and self.takes_origins
        )

    def adapt_to_inputs(self, sample: Any) -> None:
        """Measures distances in the columns' own scales, unless those are near 1. A first `fit` calls it."""
        x = np.reshape(np.asarray(sample, np.float64), (-1, np.shape(sample)[-1]))
        scale = np.sqrt(x.var(0).mean(keepdims=True)) if has_one_unit(x) else column_scales(x)
        if scale.all() and (scale.min() < _NEAR_ONE[0] or scale.max() > _NEAR_ONE[1]):
            frequencies = self.random_features.frequencies
            frequencies.assign(frequencies.numpy() / scale[:, None])

    def _mean(self, features: tf.Tensor) -> tf.Tensor:
        mean = keras.ops.matmul(features, read(self.kernel))
        return mean + read(self.bias) if self.use_bias else mean

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        noise_free = self.inputs_for_variance(inputs)
        noise = self.begin_call(inputs, training)
        features = self.random_features.features(inputs)
        mean = self._mean(features)
        if not noise.shared_by_rows:
            return tf.cast(mean, self.compute_dtype)
        if noise_free is not inputs:
            features = self.random_features.features(noise_free)
        features *= tf.sqrt(self.mean_field_factor / (math.pi / 8) * tf.exp(read(self.log_tuning)))
        standard = noise.normal([self.num_features, self.units])
        if self.laplace == "multiclass":
            root = tf.einsum("...i,kij->...kj", features, read(self.covariance_root))
            variance, deviation = (
                tf.reduce_sum(tf.square(root), -1),
                tf.einsum("...kj,jk->...k", root, standard),
            )
        else:
            root = keras.ops.matmul(features, read(self.covariance_root))
            variance = tf.reduce_sum(tf.square(root), -1, keepdims=True) * tf.ones(self.units)
            deviation = keras.ops.matmul(root, standard)
        sample = tf.cast(mean + deviation, self.compute_dtype)
        return self.record_output(sample, (mean, variance) if self.prediction == "mean-field" else None)

    def kl(self) -> tf.Tensor:
        """The part of the KL that depends on the mode: ‖β‖² / 2."""
        return tf.nn.l2_loss(read(self.kernel))

    @property
    def posterior(self) -> tfd.Distribution:
        """The Laplace posterior of βᵀ: one multivariate Normal over the features for each output."""
        if not self.built or not self.fingerprint.numpy():
            raise AttributeError(f"Layer '{self.name}' has no posterior until `fit_posterior` has run.")
        scale = tf.linalg.LinearOperatorFullMatrix(read(self.covariance_root), is_non_singular=True)
        return tfd.MultivariateNormalLinearOperator(tf.transpose(read(self.kernel)), scale)

    def posterior_weights(self) -> list[keras.Variable]:
        return [self.precision, self.covariance_root, self.log_tuning]

    def clear_posterior(self) -> None:
        for variable in self.posterior_weights():
            variable.assign(tf.zeros(variable.shape))

    def fit_posterior(self, batches: Iterable[PosteriorBatch], likelihood: Likelihood) -> None:
        if self.laplace != "gaussian" and not likelihood.is_classification:
            raise ValueError(f"Expected laplace='gaussian' for regression. Received: {self.laplace!r}")
        if self.laplace == "multiclass" and likelihood.units(2) != 2:
            raise ValueError(
                f"Expected one output for each class under laplace='multiclass', but "
                f"{type(likelihood).__name__} takes more. Use laplace='gaussian'."
            )
        precision, root = np.eye(self.num_features), None
        if self.is_updating:
            precision, root = self.precision.numpy(), self.covariance_root.numpy().astype(np.float64)
            batches = list(batches)
            if batches[0].y is not None:
                features = [self.random_features.features(batch.inputs) for batch in batches]
                rows = [
                    (f, self._mean(f), batch.y, batch.weight)
                    for f, batch in zip(features, batches, strict=True)
                ]
                self.kernel.assign_add(gp_laplace.mode_shift(root, rows, likelihood))
        gram = np.zeros(self.precision.shape)
        for batch in batches:
            features = self.random_features.features(batch.inputs)
            weight = gp_laplace.row_curvature(self.laplace, self._mean(features), likelihood)
            weight *= spread(batch.weight, len(weight.shape))
            gp_laplace.accumulate(gram, features.numpy(), weight.numpy())
        self.precision.assign(precision + gram)
        self.covariance_root.assign(gp_laplace.conditioned(root, gram))
        self.noise_free_posterior |= not self.is_updating

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"kernel": [self.kernel], "bias": [self.bias] if self.use_bias else []}

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)
