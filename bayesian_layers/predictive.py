"""The posterior predictive of a batch of rows, and stages that act on it."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import tensorflow as tf
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import Configurable
from bayesian_layers._inputs.origins import less_origin
from bayesian_layers._inputs.weights import as_weight, product
from bayesian_layers.likelihoods.base import Likelihood, sum_over_outputs
from bayesian_layers.likelihoods.inverse_cdf import quantiles

_THINNEST_TAIL = 4.99e-6


class Parameters(NamedTuple):
    """The likelihood's parameters, each `[rows, draws or components, ...]`.

    The last three are there when the network ends in a layer whose outputs are Gaussian given the layers
    below. It has one component for each draw of those layers, and so just one if they are not random.

    Attributes:
        draws: of each joint function sample.
        marginals: of each component, with its Gaussian integrated out.
        centres: of each component, at its Gaussian's mean.
        latent_variance: the variance of that Gaussian, in the network's own units.
    """

    draws: tf.Tensor
    marginals: tf.Tensor | None = None
    centres: tf.Tensor | None = None
    latent_variance: tf.Tensor | None = None

    @property
    def components(self) -> tf.Tensor:
        """The equally weighted parts of the predictive mixture."""
        return self.draws if self.marginals is None else self.marginals

    def map(self, function: Any) -> "Parameters":
        return Parameters(*(None if value is None else function(value) for value in self))


class Predictive:
    """The predictive distribution p(y | x, data) of some rows. `BayesianModel.predictive` returns it.

    ```python
    predictive = model.predictive(x_test)  # Of a regression.
    lower, upper = predictive.interval(0.9)
    nll = -np.mean(predictive.log_prob(y_test))
    first_ten = predictive[:10]
    ```

    Every array is a tensor whose first axis is the rows, and `np.asarray` converts it. `len` counts the rows,
    and a slice or an array of row numbers selects some. They are float32. Where that cannot hold the target,
    such as a Unix time, the mean, the draws and the quantiles are float64.

    Args:
        likelihood: the model's likelihood.
        parameters: the likelihood's parameters for each row and each draw.
        mask: the Keras mask of the network's output. It is False at padding, which `log_prob` and the metrics
            leave out.
    """

    origin: Any = None  # If the target has one, the parameters describe the target less this.
    stamp: Any = None  # The state of the model that made it, for a threshold that is fitted to it.
    classes: Any = None  # An estimator's labels, which may then stand for the class numbers.

    def __init__(self, likelihood: Likelihood, parameters: Parameters, *, mask: Any = None) -> None:
        self.likelihood = likelihood
        self.parameters = parameters
        self.mask = mask

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        """Where TensorFlow needs one tensor, that is the mean."""
        return self.mean if dtype is None else tf.cast(self.mean, dtype)

    def __len__(self) -> int:
        return self.parameters.draws.shape[0]

    def __getitem__(self, rows: Any) -> "Predictive":
        numbers = tf.range(len(self)).numpy()[rows].reshape(-1)
        chosen = self.with_parameters(self.parameters.map(lambda value: tf.gather(value, numbers)))
        chosen.mask = None if self.mask is None else tf.gather(self.mask, numbers)
        chosen.stamp = self.stamp
        return chosen

    def with_parameters(self, parameters: Parameters) -> "Predictive":
        """Returns a copy with the same likelihood and mask, but other parameters. Recalibration uses it.

        Args:
            parameters: the new ones, in the form of `predictive.parameters`.
        """
        other = copy.copy(self)
        for name in list(vars(other)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        other.parameters, other.stamp = parameters, None
        return other

    def with_origin(self, origin: Any) -> "Predictive":
        """The predictive of origin + y, where this one's parameters describe y."""
        if not np.any(origin) and self.origin is None:
            return self
        other = self.with_parameters(self.parameters)
        other.origin, other.stamp = (origin if np.any(origin) else None), self.stamp
        return other

    def without_origin(self) -> "Predictive":
        """The float32 predictive of the target less its origin. Errors and densities are the same."""
        return self.with_origin(None)

    def plus_origin(self, values: tf.Tensor) -> tf.Tensor:
        """Values of `without_origin()`, in the target's units."""
        return values if self.origin is None else tf.cast(values, tf.float64) + self.origin

    def less_origin(self, y: Any) -> tf.Tensor:
        """Targets for `without_origin()`."""
        y = y.to_numpy() if hasattr(y, "to_numpy") else y
        if self.classes is not None and not tf.is_tensor(y) and np.size(y) == len(y):
            numbers = {label: number for number, label in enumerate(self.classes.tolist())}
            if not (unknown := [label for label in np.ravel(y).tolist() if label not in numbers]):
                return tf.constant([numbers[label] for label in np.ravel(y).tolist()])
            if isinstance(unknown[0], str):
                raise ValueError(f"Expected labels from {list(numbers)[:20]}. Received: {unknown[0]!r}")
        if self.origin is None:
            return tf.convert_to_tensor(y)
        return less_origin(y, self.origin)

    @cached_property
    def draws(self) -> tf.Tensor:
        """The mean under each draw, `[rows, draws, ...]`. A draw is the same function for every row."""
        return self.plus_origin(self._draw_means)

    @cached_property
    def _draw_means(self) -> tf.Tensor:
        return self.likelihood.mean(self.parameters.draws)

    @cached_property
    def _component_means(self) -> tf.Tensor:
        marginals = self.parameters.marginals
        return self._draw_means if marginals is None else self.likelihood.mean(marginals)

    @cached_property
    def mean(self) -> tf.Tensor:
        """The prediction: the mean of y. For classes, the probability of each class."""
        return self.plus_origin(tf.reduce_mean(self._component_means, 1))

    @cached_property
    def variance(self) -> tf.Tensor:
        """The total variance of y: aleatoric plus epistemic. For classes, that of the one-hot outcome."""
        if self.likelihood.is_classification:
            return self.mean * (1 - self.mean)
        return self.aleatoric_variance + self.epistemic_variance

    @cached_property
    def aleatoric_variance(self) -> tf.Tensor:
        """The variance from noise in the data, which more rows cannot remove: the draws' mean variance."""
        if self.likelihood.is_classification:
            return self.variance - self.epistemic_variance
        return tf.reduce_mean(self._noise_variances, 1)

    @cached_property
    def _noise_variances(self) -> tf.Tensor:
        centres = self.parameters.centres
        return self.likelihood.variance(self.parameters.components if centres is None else centres)

    @cached_property
    def epistemic_variance(self) -> tf.Tensor:
        """The variance from not knowing the weights, which more rows reduce: that of the draws' means."""
        if self.likelihood.is_classification:
            return tf.minimum(tf.math.reduce_variance(self.draws, 1), self.variance)
        between = tf.math.reduce_variance(self._component_means, 1)
        if self.parameters.centres is None:
            return between
        within = self.likelihood.variance(self.parameters.components) - self._noise_variances
        return between + tf.reduce_mean(tf.maximum(within, 0), 1)

    @cached_property
    def distribution(self) -> tfd.Distribution:
        """The mixture as a TFP distribution. For the categorical likelihood it is over class numbers."""
        if self.origin is None:
            return self.likelihood.mixture(self.parameters.components)
        return tfb.Shift(self.origin)(
            self.likelihood.mixture(tf.cast(self.parameters.components, tf.float64))
        )

    def log_prob(self, y: Any, *, sample_weight: Any = None) -> tf.Tensor:
        """Returns log p(y | x, data) for each row, `[rows]`. Masked and ignored targets are left out.

        Args:
            y: the targets, in any form that `fit` takes.
            sample_weight: multiplies the result for each row, or for each position in a row.
        """
        y = self.less_origin(y)
        weight = product(None if sample_weight is None else as_weight(sample_weight), self.mask)
        if tf.executing_eagerly():
            self.likelihood.check_targets(y, self.mean.shape, weight)
        return self.likelihood.mixture_log_prob(self.parameters.components, y, weight)

    @cached_property
    def class_probabilities(self) -> tf.Tensor | None:
        """The mean as `[rows, ..., classes]` (Bernoulli: `[rows, labels, 2]`); None for regression."""
        return self.likelihood.class_probabilities(self.mean) if self.likelihood.is_classification else None

    def _require_classes(self, name: str) -> None:
        if not self.likelihood.is_classification:
            raise AttributeError(f"`{name}` is for classes. For regression use `variance` or `interval`.")

    def _for_each_output(self, values: tf.Tensor) -> tf.Tensor:
        """Drops the output axis of a single Bernoulli logit, so that one decision a row is `[rows]`."""
        return values[:, 0] if values.shape[1:] == [1] and len(self.mean.shape) == 2 else values

    @cached_property
    def confidence(self) -> tf.Tensor:
        """The largest class probability. Under a one-vs-all likelihood, the largest unnormalised score.

        The shape is `[rows]`. If a row has several labels or positions, there is one value for each.
        `entropy` and `mutual_information` have the same shape.
        """
        self._require_classes("confidence")
        scores = tf.reduce_mean(self.likelihood.class_scores(self.parameters.components), 1)
        return self._for_each_output(tf.reduce_max(scores, -1))

    @cached_property
    def entropy(self) -> tf.Tensor:
        """The total uncertainty about the class: the entropy of the averaged probabilities, in nats."""
        self._require_classes("entropy")
        return self._for_each_output(_entropy(self.class_probabilities))

    @cached_property
    def mutual_information(self) -> tf.Tensor:
        """The epistemic uncertainty about the class, in nats. It is high where the draws disagree.

        It is the entropy of the draws' mean minus their mean entropy, also known as BALD.
        """
        self._require_classes("mutual_information")
        draws = self.likelihood.class_probabilities(self.draws)
        gap = _entropy(tf.reduce_mean(draws, 1)) - tf.reduce_mean(_entropy(draws), 1)
        return tf.minimum(tf.maximum(self._for_each_output(gap), 0), self.entropy)

    def cdf(self, y: Any) -> tf.Tensor:
        """Returns P(Y ≤ y) for each target of a regression, in the shape of `mean`.

        Args:
            y: the values at which to evaluate it, one for each target.
        """
        return self._cdf_function()(self.likelihood.targets(self.less_origin(y), self.mean.shape))

    def _cdf_function(self, copies: int = 1) -> Callable[[tf.Tensor], tf.Tensor]:
        """Of so many copies of the rows, end to end."""
        marginals = self.likelihood.marginals(tf.concat([self.parameters.components] * copies, 0))
        return lambda y: tf.reduce_mean(self.likelihood.support.cdf(marginals, y[:, None]), 1)

    def quantile(self, probability: float) -> tf.Tensor:
        """Returns a quantile of each target of a regression: the least y with P(Y ≤ y) ≥ `probability`.

        Args:
            probability: between 0 and 1; 0.5 gives the median.
        """
        if not 0 < probability < 1:
            raise ValueError(f"Expected a probability between 0 and 1. Received: {probability!r}")
        return self._quantiles(probability)[0]

    def _quantiles(self, *probabilities: float) -> list[tf.Tensor]:
        if self.likelihood.is_classification:
            raise ValueError("Quantiles and intervals are for regression. For classes use `mean`.")
        if max(probabilities) > 1 - _THINNEST_TAIL:
            raise ValueError(
                "Expected a level of at most 0.99999, or a probability of at most 0.999995, as float32 "
                f"cannot tell a thinner upper tail. Received a tail of {1 - max(probabilities):.1g}."
            )
        rows, likelihood = self.without_origin(), self.likelihood
        cdf, moments = rows._cdf_function(len(probabilities)), (rows.mean, tf.sqrt(rows.variance))
        found = quantiles(
            cdf, probabilities, *moments, likelihood.support, is_guess=not likelihood.has_variance
        )
        return list(map(self.plus_origin, found))

    def interval(self, level: float = 0.9) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the central prediction interval of a regression, as `(lower, upper)`.

        For counts the bounds are whole numbers and belong to the interval, so it holds at least `level`.

        Args:
            level: the probability that the interval holds y.
        """
        if not 0 < level < 1:
            raise ValueError(f"Expected `level` between 0 and 1, such as 0.9. Received: {level!r}")
        lower, upper = self._quantiles((1 - level) / 2, (1 + level) / 2)
        return lower, upper

    def summary(self) -> dict[str, tf.Tensor]:
        """Returns the dict of means and uncertainties that `predict` and the exports give, as tensors."""
        names = ["mean", "variance", "epistemic_variance"]
        if self.likelihood.is_classification:
            names += ["confidence", "entropy", "mutual_information"]
        return {name: getattr(self, name) for name in names}


def _entropy(probabilities: tf.Tensor) -> tf.Tensor:
    logs = tf.math.log(tf.maximum(probabilities, 1e-37))  # The gradient of `xlogy` is NaN at 0.
    return sum_over_outputs(-probabilities * logs, len(probabilities.shape) - 1)


@dataclasses.dataclass(eq=False)
class Stage(Configurable):
    """A step after the network, such as a recalibration or a decision rule; see `BayesianModel.attach`.

    A stage is a registered dataclass of plain values, so that it is saved with the model. Its methods use
    only TensorFlow operations, so that it is exported too.

    A stage holds for the model as it was when the stage was fitted, or else attached. Once what it
    `depends_on` has changed, the model refuses to predict with it.

    Args:
        output: for a model with several outputs, the name of the one that the stage is for.
    """

    output: str | None = dataclasses.field(default=None, kw_only=True, repr=False)
    reads_features: ClassVar[bool] = False  # `outputs_for` then gets each network's features as `inputs`.
    depends_on: ClassVar[tuple[str, ...]] = ("weights",)  # Fields of `model.stamps.Stamp`.
    if_unreadable: ClassVar[dict[str, Any]] = {}  # What its outputs are for a text that could not be read.
    fitted_by: ClassVar[str] = "the function that made it"
    stamp = cast(Any, None)  # The state of the model that it was fitted to; None if it was made by hand.

    @property
    def adjusts(self) -> bool:
        """Whether it changes the predictive, and so bears on more than `predict` and the exports."""
        return type(self).adjust is not Stage.adjust or type(self).adjust_by is not Stage.adjust_by

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        """The places of the hidden layers that `measure` needs."""
        return ()

    def get_config(self) -> dict[str, Any]:
        return {k: v for k, v in super().get_config().items() if k != "output" or v is not None}

    def adjust(self, predictive: Predictive) -> Predictive:
        """Changes the predictive, as recalibration does. It is given the predictive `without_origin`."""
        return predictive

    def measure(self, hidden: list[tf.Tensor]) -> tf.Tensor:
        """Something of each row, from its `hidden_layers`."""
        raise NotImplementedError

    def adjust_by(self, predictive: Predictive, measured: tf.Tensor | None) -> Predictive:
        """`adjust`, for a stage that has `hidden_layers`. It is also given what `measure` returned."""
        return self.adjust(predictive)

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        """Returns the entries that this stage adds to `predict` and the exports.

        Args:
            predictive: a `Predictive`, from `model.predictive(x)`.
        """
        return {}

    def outputs_for(self, predictive: Predictive, inputs: Any) -> dict[str, tf.Tensor]:
        """`outputs`, for a stage that also reads the rows' inputs."""
        return self.outputs(predictive)

    def check_inputs(self, inputs: Any) -> None:
        """Warns of rows that the stage was not fitted for. `predict` calls it, outside the compiled step."""


class Threshold(Stage):
    """A threshold fitted to the model's current predictions. Recalibrating the model removes it."""

    depends_on = ("weights", "noise", "recalibration", "draws")
