"""A Keras loss: what it takes, and how it stands in for a likelihood's NLL in training."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.weights import spread
from bayesian_layers.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Poisson
from bayesian_layers.likelihoods.base import sum_over_outputs
from bayesian_layers.likelihoods.numeric import RealValued

_ON_ERRORS = ("mean_squared_error", "mean_absolute_error", "huber", "log_cosh")
_ON_RATIOS = ("mean_absolute_percentage_error", "mean_squared_logarithmic_error")
_HINGES = ("hinge", "squared_hinge", "categorical_hinge")
_FOR_ONE_CLASS = ("sparse_categorical_crossentropy", "categorical_crossentropy")
# The likelihood that each of Keras's losses stands for.
_LIKELIHOODS = {
    **dict.fromkeys((*_FOR_ONE_CLASS, "categorical_focal_crossentropy", "kl_divergence"), "categorical"),
    **dict.fromkeys(("binary_crossentropy", "binary_focal_crossentropy"), "bernoulli"),
    **dict.fromkeys((*_ON_ERRORS, *_ON_RATIOS), "gaussian"),
    "poisson": "poisson",
}
# The losses that are a likelihood's own NLL, but for a constant or a factor.
_OWN = {
    Categorical: _FOR_ONE_CLASS,
    Bernoulli: ("binary_crossentropy",),
    Gaussian: ("mean_squared_error",),
    Poisson: ("poisson",),
}


class KerasLoss:
    """Any loss that `keras.Model.compile` takes for one output.

    Attributes:
        name: that of the Keras function behind it; None for a user's own.
        likelihood: the name of the likelihood that it stands for, if there is one.
        reads: `"logits"`, `"probabilities"`, `"values"`, or None if it does not say.
    """

    def __init__(self, identifier: Any) -> None:
        loss = keras.losses.get(identifier)
        loss = self._loss = loss() if isinstance(loss, type) else loss
        is_object = isinstance(loss, keras.Loss)
        function = getattr(loss, "fn", None) if is_object and _is_from_keras(type(loss).call) else loss
        self.name = function.__name__ if inspect.isfunction(function) and _is_from_keras(function) else None
        self.likelihood = _LIKELIHOODS.get(self.name or "")
        self.ignore_class = getattr(loss, "ignore_class", None)
        self._is_summed = getattr(loss, "reduction", None) == "sum"
        from_logits = getattr(loss, "from_logits", None)
        if (
            from_logits is None
            and inspect.isfunction(loss)
            and "from_logits" in inspect.signature(loss).parameters
        ):
            from_logits = inspect.signature(loss).parameters["from_logits"].default is True
        if from_logits or self.name in _HINGES:
            self.reads: str | None = "logits"
        elif from_logits is not None or self.name in ("kl_divergence", "dice", "tversky"):
            self.reads = "probabilities"
        else:
            self.reads = "values" if self.name else None

    def __str__(self) -> str:
        return self.name or getattr(self._loss, "__name__", type(self._loss).__name__)

    def is_own(self, likelihood: Likelihood) -> bool:
        """Whether training on the likelihood's NLL is training on this loss."""
        is_plain = not getattr(self._loss, "label_smoothing", 0) and getattr(self._loss, "axis", -1) == -1
        return is_plain and not self._is_summed and self.name in _OWN.get(type(likelihood), ())

    def require_suits(self, likelihood: Likelihood) -> None:
        """Refuses a loss that cannot take the place of this likelihood's NLL."""
        kind = type(likelihood).__name__
        if self._is_summed:
            raise ValueError(
                "Expected a loss that is averaged over the rows, since KL / N is added to it. Received one "
                "with reduction='sum'. Leave `reduction` out."
            )
        has_weights = likelihood.trainable_weights and not isinstance(likelihood, Gaussian)
        if likelihood.units(2) != 2 or has_weights:
            raise ValueError(
                f"The loss {self} scores the mean alone, so it would leave the other parameters of a {kind} "
                "likelihood untrained. Leave `loss` out, or use a likelihood with one output for each target."
            )
        is_for_classes = self.reads in ("logits", "probabilities")
        takes = {"categorical": Categorical, "bernoulli": Bernoulli}.get(self.likelihood or "", Likelihood)
        if (is_for_classes and not likelihood.is_classification) or not isinstance(likelihood, takes):
            raise ValueError(f"Expected a loss that suits a {kind} likelihood. Received: {self}")

    def require_no_use_of_origin(self, likelihood: Likelihood, width: int) -> None:
        if likelihood.has_origin:
            require_depends_on_errors(self._values, width, f"the loss {self}")

    def _values(self, y: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        return (self._loss.call if isinstance(self._loss, keras.Loss) else self._loss)(y, predicted)

    def of_rows(
        self, likelihood: Likelihood, parameters: tf.Tensor, y: tf.Tensor, weight: tf.Tensor, *, logits: bool
    ) -> tf.Tensor:
        """Each row's loss, `[rows]`: its mean over the draws, and as an NLL is, its sum over the targets.

        Args:
            parameters: `[rows, draws, ...]`.
            weight: for each row or each position, and 0 where a target is masked.
            logits: whether the network returns logits, which a loss that does not say then gets too.
        """
        shape = likelihood.mean_shape(parameters)
        targets, entries = likelihood.targets(y, shape), len(likelihood.entry_shape(shape))
        takes_logits = likelihood.is_classification and (
            self.reads == "logits" or (logits and not self.reads)
        )
        has_numbers = len(y.shape) < len(shape) or y.shape[-1] != shape[-1]
        is_sparse = self.name == "sparse_categorical_crossentropy" or (not self.name and has_numbers)
        if is_sparse and entries < len(shape):
            targets = tf.cast(likelihood.labels(targets), y.dtype)
            targets = targets[..., None] if len(y.shape) == len(shape) and has_numbers else targets
        # Keras's losses average over a last axis. One of size 1 keeps the targets apart, for their weights.
        is_by_entry = entries == len(shape) and (self.likelihood is not None or len(weight.shape) == entries)
        losses = []
        for own in tf.unstack(parameters, axis=1):
            predicted = own if takes_logits else _mean(likelihood, own)
            if is_by_entry:
                values = self._values(targets[..., None], predicted[..., None])
            else:
                values = self._values(targets, predicted)
            values = self._with_standard_gradient(tf.cast(values, tf.float32), likelihood)
            losses.append(_summed_by_row(values, weight))
        return tf.add_n(losses) / len(losses)

    def _with_standard_gradient(self, values: tf.Tensor, likelihood: Likelihood) -> tf.Tensor:
        """The same values, with a gradient of the size that standardised targets would give.

        Otherwise the target's unit would set how much the data weighs against the KL.
        """
        if self.name not in _ON_ERRORS or not isinstance(likelihood, RealValued):
            return values
        with tf.init_scope():
            scale = tf.constant(likelihood.target_scale[..., None], tf.float64)
            standard, own = (self._values(0 * scale, error).numpy() for error in (scale / scale, scale))
        factor = np.divide(standard, own, out=np.ones_like(own), where=own > 0).astype(np.float32)
        fixed = tf.stop_gradient(values)
        return values if (factor == 1).all() else fixed + factor * (values - fixed)


def _is_from_keras(function: Any) -> bool:
    return function.__module__.startswith("keras.")


def _mean(likelihood: Likelihood, parameters: tf.Tensor) -> tf.Tensor:
    """Keras's own activations leave the logits on their result, from which its losses are more exact."""
    activations = {Categorical: keras.activations.softmax, Bernoulli: keras.activations.sigmoid}
    return activations.get(type(likelihood), likelihood.mean)(parameters)


def _summed_by_row(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Where the loss has itself averaged over rows or positions, their mean weight applies."""
    weight = tf.reduce_mean(weight, list(range(max(len(values.shape), 1), len(weight.shape))))
    return sum_over_outputs(tf.math.multiply_no_nan(values, spread(weight, len(values.shape))), keep=1)


def require_depends_on_errors(score: Any, width: int, what: str) -> None:
    """Refuses `score(y, predicted)` if it changes when both are shifted, as they are by a target's origin."""
    y = tf.constant(np.linspace(1, 2, 4 * width).reshape(4, width), tf.float32)
    predicted = y + tf.reverse(y, [0]) / 8
    here, there = (tf.nest.flatten(score(y + shift, predicted + shift)) for shift in (0.0, 4.0))
    if not all(np.allclose(a, b, rtol=1e-3, atol=1e-6) for a, b in zip(here, there, strict=True)):
        raise ValueError(
            f"The target varies too little for float32, so {what} would see it less its mean, and that "
            "changes its value. Use one that depends on the errors alone, such as 'mae'."
        )
