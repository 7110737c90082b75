"""The noise-contrastive prior, which raises uncertainty just outside the training data."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import Configurable, register
from bayesian_layers._draws.noise import FreshNoise
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.dropout import MCDropout
from bayesian_layers.likelihoods.base import sum_over_outputs
from bayesian_layers.model.objective import Step


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class NoiseContrastivePrior(Configurable):
    """A penalty that makes a model unsure of inputs just outside its training data (Hafner et al., 2019).

    Pass it to `BayesianModel.compile(penalties=...)`. It adds noise ε ~ N(0, input_scale²) to each batch, and
    pulls the predictions there towards a wide Normal:

        weight · KL(q(f(x + ε)) ‖ N(centre, output_scale²))

    In regression f is the mean of y, and the centre is the row's own target. For classes f is the logits, and
    the centre is 0. q is the Normal with the mean and variance of f over the passes and the members. The KL
    runs in the opposite direction to the paper's, because a few passes then give an unbiased gradient when f
    is Normal. It is summed over outputs and averaged over rows.

    Choose `input_scale` near the distance at which the model should become unsure. The penalty costs a little
    fit on the data itself, and batch normalisation sees the noisy passes too.

    Args:
        input_scale: the noise's standard deviation, in the units of the network's inputs. Every
            floating-point input gets it.
        output_scale: the wide Normal's standard deviation, in the target's units or in logits.
        weight: multiplies the term.
        samples: the number of passes over the noisy batch in each step; at least 3.
    """

    input_scale: float
    output_scale: float
    weight: float = 0.5
    samples: int = 4

    def __post_init__(self) -> None:
        require_positive(input_scale=self.input_scale, output_scale=self.output_scale, weight=self.weight)
        require_count(samples=self.samples)
        if self.samples < 3:  # With two, the gradient of the log-variance has no mean.
            raise ValueError(
                f"Expected `samples` of 3 or more, to estimate a variance. Received: {self.samples}"
            )

    def __call__(self, step: Step) -> tf.Tensor:
        x, likelihood = self._perturbed(step), step.likelihood
        values, centre = tf.concat([step.forward(x, all_members=True) for _ in range(self.samples)], 1), 0.0
        if not likelihood.is_classification:
            values = likelihood.mean(likelihood.parameters(values))
            centre = likelihood.targets(step.y, values.shape[:1] + values.shape[2:])
        count = values.shape[1]
        mean, variance = tf.nn.moments((values / self.output_scale), 1)
        variance *= count / (count - 1)
        fitted = tfd.Normal(mean - centre / self.output_scale, tf.sqrt(variance + 1e-12))
        # The square of a sample mean is too large by variance / count.
        each = fitted.kl_divergence(tfd.Normal(0.0, 1.0)) - variance / (2 * count)
        return self.weight * tf.reduce_mean(step.weight * sum_over_outputs(each, keep=1))

    def _perturbed(self, step: Step) -> Any:
        layers = layers_of(step.network, keras.Layer)
        random = [layer for layer in layers if isinstance(layer, VariationalLayer | MCDropout)]
        if not random:
            raise ValueError(
                "Expected variational, ensemble or MCDropout layers under a noise-contrastive prior, but "
                f"'{step.network.name}' has none, and so no uncertainty to raise."
            )
        if not any(value.dtype.is_floating for value in tf.nest.flatten(step.x)):
            raise ValueError("Expected a floating-point input for a noise-contrastive prior to perturb.")
        noise = FreshNoise(random[0].seed_generator.next)  # Its state is then checkpointed with the network.

        def perturb(value: tf.Tensor) -> tf.Tensor:
            if not value.dtype.is_floating:
                return value
            return value + tf.cast(self.input_scale * noise.normal(tf.shape(value)), value.dtype)

        return tf.nest.map_structure(perturb, step.x)
