"""The base class of likelihoods, from which both the loss and the predictive density come."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._checks import require
from bayesian_layers._config import resolve
from bayesian_layers._inputs.origins import less_origin
from bayesian_layers._inputs.weights import product, row_weight, spread
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.inverse_cdf import quantiles
from bayesian_layers.likelihoods.support import Support, support_of

NORMAL_QUARTILES = 1.3489795  # The distance between those of N(0, 1).


def get(identifier: Any) -> "Likelihood":
    """Returns a likelihood by name.

    ```python
    likelihood = bl.likelihoods.get("negative-binomial")
    network = bl.models.mlp((8,), likelihood.units(1), method="rank1")
    model = bl.BayesianModel(network, likelihood)
    ```

    Args:
        identifier: a name such as `"student-t"`, a saved config, or a likelihood, which is returned as it is.
    """
    return resolve(identifier, Likelihood, LIKELIHOODS, "likelihood")


def sum_over_outputs(values: tf.Tensor, keep: int = 2) -> tf.Tensor:
    """Sums all but the first `keep` axes: `[rows, draws, ...]` → `[rows, draws]`."""
    return tf.reduce_sum(values, list(range(keep, len(values.shape))))


def log_mean_exp(values: tf.Tensor) -> tf.Tensor:
    """Over the draws, axis 1."""
    return tf.reduce_logsumexp(values, 1) - tf.math.log(tf.cast(keras.ops.shape(values)[1], values.dtype))


class Likelihood(keras.layers.Layer):
    """The base class of likelihoods. Subclass it to use any TFP distribution for the target.

    A subclass needs only `distribution`, and `units` if it takes more than one output for each target:

    ```python
    class Laplace(bl.likelihoods.Likelihood):
        def units(self, targets=1):
            return 2 * targets

        def distribution(self, parameters):
            loc, raw_scale = tf.split(parameters, 2, axis=-1)
            return tfp.distributions.Laplace(loc, tf.nn.softplus(raw_scale))
    ```

    The range of the target, and whether it is a whole number, are read from the distribution. If that has no
    finite variance, `variance` holds that of a Normal with the same quartiles. If it has no mean, `mean`
    holds the median.

    A likelihood with weights of its own reads them in `parameters(outputs)`, whose result goes to
    `distribution`. That keeps a `Predictive` from changing when the model trains on. Both methods take any
    leading axes.

    Args:
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    is_classification = False
    has_closed_form = False  # Whether `parameters` can integrate out Gaussian outputs.
    trains_on_density = True  # False where `training_log_probs` is not the distribution's own.
    origin: Any = 0.0  # In float64. The parameters describe the target less this; see `less_origin`.

    def __init__(self, *, ignore_nan: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.ignore_nan = ignore_nan

    def units(self, targets: int = 1) -> int:
        """Returns the number of units that the network's last layer needs.

        Args:
            targets: the number of targets in a row, or of classes.
        """
        return targets

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Takes the shape of the network's outputs, `[rows, ..., width]`."""
        width = input_shape[-1]
        if width and all(self.units(targets) != width for targets in range(1, width + 1)):
            raise ValueError(
                f"Expected `likelihood.units(targets)` outputs for a {type(self).__name__} likelihood: "
                f"{self.units(1)} for one target, {self.units(2)} for two. Received outputs of shape "
                f"{tuple(input_shape)}. Change the last layer."
            )

    def call(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.parameters(outputs)

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        """The distribution's parameters; given a `variance`, with that Gaussian noise averaged out."""
        return outputs

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        """Returns the TFP distribution of y. Its batch shape runs over rows, draws and independent outputs.

        Args:
            parameters: what the method `parameters` makes of the network's outputs. Unless a subclass
                overrides that, they are the outputs themselves.
        """
        raise NotImplementedError

    def scaled_to(self, y: Any) -> Self:
        """Returns a copy with `target_mean` and `target_scale`, if it has them, set from the data.

        The network then works with numbers near 1, while data and predictions stay in their own units. A new
        network's first `fit` does this by itself.

        Args:
            y: the training targets.
        """
        return self.from_config(self.get_config())

    # The distribution of each target by itself.

    @functools.cached_property
    def support(self) -> Support:
        """The values that a numeric target can take."""
        with tf.init_scope():
            return Support() if self.is_classification else support_of(self._probes())

    @functools.cached_property
    def has_variance(self) -> bool:
        """Whether the mean and the variance are finite, whatever the network outputs."""
        with tf.init_scope():
            return self.is_classification or all(
                np.isfinite([_moment(one, "mean"), _moment(one, "variance")]).all() for one in self._probes()
            )

    def _probes(self) -> list[tfd.Distribution]:
        """The distribution at a few sample outputs, from which its support and moments are read."""
        ramp = tf.linspace(0.0, 0.2, self._width(1))[None]
        return [self.marginals(self.parameters(start + ramp)) for start in (0.3, -3.0, 2.0)]

    def marginals(self, parameters: tf.Tensor) -> tfd.Distribution:
        """Each target's own distribution, with the batch shape of the mean."""
        distribution = self.distribution(parameters)
        while isinstance(distribution, tfd.Independent):
            distribution = distribution.distribution
        if isinstance(distribution, tfd.MultivariateNormalLinearOperator):
            return tfd.Normal(distribution.mean(), distribution.stddev())
        return distribution

    def mean(self, parameters: tf.Tensor) -> tf.Tensor:
        """E[y], or the median where there is none."""
        if self.has_variance:
            return self.distribution(parameters).mean()
        mean = _moment(marginals := self.marginals(parameters), "mean")
        return tf.where(tf.math.is_finite(mean), mean, self._quantile(marginals, 0.5))

    def variance(self, parameters: tf.Tensor) -> tf.Tensor:
        """Var[y], or where that is not finite the variance of a Normal with the same quartiles."""
        if self.has_variance:
            return self.distribution(parameters).variance()
        warnings.warn(
            f"Where {type(self).__name__} has no finite variance, `variance` holds that of a Normal with the "
            "same quartiles. For error bars use `interval`.",
            stacklevel=2,
        )
        variance = _moment(marginals := self.marginals(parameters), "variance")
        deviation = (self._quantile(marginals, 0.75) - self._quantile(marginals, 0.25)) / NORMAL_QUARTILES
        return tf.where(tf.math.is_finite(variance), variance, tf.square(deviation))

    def _quantile(self, marginals: tfd.Distribution, probability: float) -> tf.Tensor:
        inside = tf.ensure_shape(
            tf.fill(marginals.batch_shape_tensor(), self.support.inside), marginals.batch_shape
        )
        cdf = functools.partial(self.support.cdf, marginals)
        return tf.stop_gradient(quantiles(cdf, [probability], inside, 1.0, self.support, is_guess=True)[0])

    def widened(self, factor: Any) -> tuple["Likelihood", Any] | None:
        """How this family multiplies a mixture's variance by `factor` about its mean; None if it cannot.

        Args:
            factor: a number, or a tensor that broadcasts to `[rows, 1, ...]`, the shape of a draw's mean.

        Returns:
            A likelihood, and a function from the draws' parameters and their mean to its parameters.
        """
        return None

    def blurred(self, parameters: tf.Tensor, shift: Any, variance: Any) -> tuple["Likelihood", tf.Tensor]:
        """The distribution once each draw's location is unsure. A family that cannot say stays as it is.

        Args:
            shift, variance: of the noise on the location: in the target's units; or of its logarithm, for
                counts and amounts; or relative to the noise that logits imply. They broadcast to a mean.
        """
        return self, parameters

    # The targets.

    @property
    def has_origin(self) -> bool:
        return bool(np.any(self.origin))

    def less_origin(self, y: Any) -> Any:
        """Targets in the user's units, as the parameters describe them. They may have been so already."""
        if not self.has_origin:
            return y
        return less_origin(y, self.origin)

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        """The shape of y, and of the mean, for network outputs of `output_shape`."""
        example = self._example([1] * (len(output_shape) - 1) + [output_shape[-1]])
        return output_shape[:-1] + (example.batch_shape + example.event_shape)[len(output_shape) - 1 :]

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        """The shape of the log probabilities of targets of `shape`. No weight or mask can have more axes."""
        return shape[: len(shape) - len(self._example([1, self._width(shape[-1])]).event_shape)]

    def _width(self, targets: int) -> int:
        """The width of the network's outputs; before it is built, the width that this many targets need."""
        return (self.get_build_config() or {"input_shape": [self.units(targets)]})["input_shape"][-1]

    def _example(self, output_shape: list[int]) -> tfd.Distribution:
        with tf.init_scope():
            return self.distribution(self.parameters(tf.zeros(output_shape)))

    def shaped(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """y as float32 in the `shape` of the mean. A last axis of size 1 may differ; nothing is broadcast."""
        given, y = y.shape, tf.cast(y, tf.float32)
        if len(given) == len(shape) - 1 and shape[-1] == 1:
            y = y[..., None]
        elif len(given) == len(shape) + 1 and given[-1] == 1:
            y = y[..., 0]
        if not y.shape.is_compatible_with(shape):
            raise ValueError(
                f"Expected targets of shape {shape}, to match the network's outputs under a "
                f"{type(self).__name__} likelihood. Received: {given}. Reshape y, or change the last layer."
            )
        return y

    def observed(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor | None:
        """False for each entry of y that is to be ignored; None if the likelihood ignores none."""
        if not self.ignore_nan:
            return None
        event = list(range(len(self.entry_shape(shape)), len(shape)))
        return ~tf.reduce_any(tf.math.is_nan(self.shaped(y, shape)), event)

    def targets(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """`shaped` y, with a harmless value wherever it is not `observed`."""
        values, observed = self.shaped(y, shape), self.observed(y, shape)
        return (
            values
            if observed is None
            else tf.where(spread(observed, len(shape)), values, self.support.inside)
        )

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape, weight: tf.Tensor | None = None) -> None:
        """Raises for values that y cannot take. It runs before the compiled step.

        Args:
            weight: where it is 0, as at padding, a target may lie outside the support.
        """
        y = self.targets(y, shape)
        message = "Expected finite targets. Received: {}. Drop those rows, or pass `ignore_nan=True` to the "
        require(tf.math.is_finite(y), y, message + "likelihood.")
        if not self.support.is_real_line:
            valid = self.support.contains(y)
            require(
                valid if weight is None else valid | (spread(weight, len(y.shape)) == 0),
                y,
                f"Expected targets that are {self.support} under a {type(self).__name__} likelihood. "
                "Received: {}. Choose another likelihood. To leave some out, such as padding, give them a "
                "weight of 0.",
            )

    def class_weights(self, y: tf.Tensor, shape: tf.TensorShape, factors: Mapping[Any, float]) -> tf.Tensor:
        """For each entry of y, its class's factor, or 1."""
        labels, weight = self.labels(self.targets(y, shape)), 1.0
        for label, factor in factors.items():
            if not 0 <= factor < np.inf:
                raise ValueError(f"Expected finite class weights of zero or more. Received: {factors}")
            weight = tf.where(tf.equal(labels, int(label)), float(factor), weight)
        return weight

    def labels(self, targets: tf.Tensor) -> tf.Tensor:
        """The class number of each entry."""
        return tf.cast(targets, tf.int32)

    # The density.

    def log_densities(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """log p of each entry, `[rows, draws, ...]`, for `targets` with an axis of size 1 for the draws."""
        distribution = self.distribution(parameters)
        return tf.ensure_shape(distribution.log_prob(y), distribution.batch_shape)

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """What training maximises, as `log_densities`."""
        return self.log_densities(parameters, y)

    def log_prob(self, parameters: tf.Tensor, y: tf.Tensor, weight: tf.Tensor | None = None) -> tf.Tensor:
        """The weighted sum of each row's `training_log_probs`, `[rows, draws]`."""
        y, weight = self._weighted(parameters, y, weight)
        return _weighted_sum(self.training_log_probs(parameters, y), weight)

    def mixture_log_prob(
        self, parameters: tf.Tensor, y: tf.Tensor, weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        """log of the mean over draws of p(y | draw), `[rows]`.

        A row's largest weight multiplies the result, and each entry's share of that weight tempers its
        density. So a weight for the row simply multiplies, and a weight of 0 leaves an entry out.
        """
        y, weight = self._weighted(parameters, y, weight)
        densities = self.log_densities(parameters, y)
        if weight is None:
            return log_mean_exp(sum_over_outputs(densities))
        largest = row_weight(weight)
        shares = tf.math.divide_no_nan(weight, spread(largest, len(weight.shape)))
        return largest * log_mean_exp(_weighted_sum(densities, shares))

    def mean_shape(self, parameters: tf.Tensor) -> tf.TensorShape:
        """The shape of y for parameters `[rows, draws, ...]`."""
        distribution = self.distribution(parameters)
        shape = distribution.batch_shape + distribution.event_shape
        return shape[:1] + shape[2:]

    def _weighted(self, parameters: tf.Tensor, y: tf.Tensor, weight: tf.Tensor | None) -> tuple[Any, Any]:
        shape = self.mean_shape(parameters)
        targets, weight = self.targets(y, shape), product(weight, self.observed(y, shape))
        if weight is not None and not self.is_classification:  # An infinite gradient times 0 would be NaN.
            targets = tf.where(spread(weight, len(shape)) > 0, targets, self.support.inside)
        return targets[:, None], weight

    def mixture(self, parameters: tf.Tensor) -> tfd.Distribution:
        """The equal mixture of the draws, with one batch entry for each row."""
        components = self.distribution(parameters)
        components = tfd.Independent(components, len(components.batch_shape) - 2)
        equal = tf.zeros(tf.shape(parameters)[:2], parameters.dtype)
        return tfd.MixtureSameFamily(tfd.Categorical(equal), components)

    def class_probabilities(self, mean: tf.Tensor) -> tf.Tensor:
        """For classes: the mean as `[..., classes]`, summing to 1 over the last axis."""
        raise NotImplementedError

    def class_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        """For classes: what `confidence` is the largest of. By default, the probabilities."""
        return self.class_probabilities(self.distribution(parameters).mean())

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        """How much one row tells about its outputs: `[..., width]` → `[...]`. It weights a GP's precision."""
        return tf.ones_like(outputs[..., 0])

    @property
    def takes_logits(self) -> bool:
        """Whether a softmax or sigmoid at the network's end is to be undone."""
        return self.is_classification

    # The size of the noise.

    learns_noise = False  # Whether training sets it, so that validation rows can correct it.

    def is_unfitted(self) -> bool:
        """Whether the likelihood has a noise level that has been neither given nor learned."""
        return False

    def fit_noise(self, mean_square_error: tf.Tensor) -> None:
        """Sets that noise level from the mean squared error of each output, in the target's units."""

    def with_noise_scaled(self, parameters: tf.Tensor, factor: Any) -> tf.Tensor:
        """The parameters with each target's noise multiplied by its `factor`, if it `learns_noise`."""
        raise NotImplementedError

    def scale_noise(self, factor: np.ndarray) -> None:
        """Makes that change to all later `parameters`."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"ignore_nan": True} if self.ignore_nan else {})


def _moment(distribution: tfd.Distribution, name: str) -> tf.Tensor:
    """The mean or the variance; NaN where TFP has no formula for it."""
    try:
        return getattr(distribution, name)()
    except NotImplementedError:
        return tf.fill(distribution.batch_shape_tensor(), np.nan)


def _weighted_sum(log_probs: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor:
    """`[rows, draws, ...]` → `[rows, draws]`."""
    if weight is None:
        return sum_over_outputs(log_probs)
    if len(weight.shape) >= len(log_probs.shape):
        entries = log_probs.shape[:1] + log_probs.shape[2:]
        raise ValueError(f"Expected weights for entries of shape {entries}. Received: {weight.shape}")
    summed = sum_over_outputs(log_probs, len(weight.shape) + 1)
    return sum_over_outputs(tf.math.multiply_no_nan(summed, weight[:, None]))
