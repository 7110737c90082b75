"""Classes whose labels are noisy, and more so for some inputs than for others."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.classification import Categorical


@LIKELIHOODS.register("heteroscedastic-categorical", for_classes=True)
class HeteroscedasticCategorical(Categorical):
    """For classes with noisy labels, where the noise depends on the input (Collier et al., 2021).

    Its name is `"heteroscedastic-categorical"`. It is a softmax of logits with noise that the network
    predicts:

        p(y | x) = E softmax((μ(x) + V(x) z + d(x) ⊙ ε) / temperature),    z, ε ~ N(0, I)

    V is `[classes, rank]`, and says which classes are mistaken for each other. The network outputs μ, then d
    before a softplus, then V row by row: `units(classes)` numbers in all.

    The expectation is a mean over fixed values of z and ε, the same for every row, in training and in
    prediction. It is taken within each draw, so this noise counts as aleatoric.

    Args:
        rank: the number of columns of V.
        temperature: a higher one gives smoother gradients. Choose it on validation rows.
        noise_samples: how many values of the noise are averaged; an even number. Time and memory grow with
            it.
        **kwargs: those of `Categorical`, such as `ignore_class`.
    """

    def __init__(
        self, *, rank: int = 6, temperature: float = 1.0, noise_samples: int = 64, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_count(rank=rank, noise_samples=noise_samples)
        require_positive(temperature=temperature)
        if noise_samples % 2:
            raise ValueError(
                f"Expected an even `noise_samples`, as they come in opposite pairs. Received: {noise_samples}"
            )
        self.rank, self.temperature, self.noise_samples = int(rank), float(temperature), int(noise_samples)

    def units(self, targets: int = 1) -> int:
        return (2 + self.rank) * targets

    def _count_classes(self, width: int | None) -> int:
        classes, rest = divmod(width or 0, self.units(1))
        if classes < 2 or rest:
            raise ValueError(
                f"Expected `likelihood.units(classes)` outputs, which at rank {self.rank} is {self.units(1)} "
                f"for each of two or more classes. Received: {width}. Change the last layer."
            )
        return classes

    def build(self, input_shape: Sequence[int | None]) -> None:
        self._count_classes(input_shape[-1])

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        return output_shape[:-1].concatenate([self._count_classes(output_shape[-1])])

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        """log p + logsumexp(μ / temperature). That shift leaves p as it is, and keeps μ's energy score."""
        classes = self._count_classes(outputs.shape[-1])
        flat = tf.reshape(outputs, [-1, outputs.shape[-1]])
        loc, raw_scale, factors = tf.split(flat, [classes, classes, classes * self.rank], 1)
        shared, own = np.split(_normal_points(self.rank + classes, self.noise_samples), [self.rank])
        noise = tf.reshape(tf.reshape(factors, [-1, self.rank]) @ shared, [-1, classes, self.noise_samples])
        noise += tf.nn.softplus(raw_scale)[..., None] * own
        gain = tf.ones_like(loc) / self.temperature
        if variance is not None:
            gain = super().parameters(gain, tf.reshape(variance, [-1, variance.shape[-1]])[:, :classes])

        centre = super().parameters(loc) * gain
        top = tf.stop_gradient(tf.reduce_max(centre, 1, keepdims=True))  # Large logits would swamp the noise.
        logits = (centre - top)[..., None] + noise * gain[..., None]
        log_sum = tf.reduce_logsumexp(logits - tf.reduce_logsumexp(logits, 1, keepdims=True), 2)
        level = tf.reduce_logsumexp(centre, 1, keepdims=True) - np.log(self.noise_samples)
        return tf.reshape(log_sum + level, [*keras.ops.shape(outputs)[:-1], classes])

    def get_config(self) -> dict[str, Any]:
        own = {"rank": self.rank, "temperature": self.temperature, "noise_samples": self.noise_samples}
        return super().get_config() | own


def _normal_points(dimensions: int, count: int) -> np.ndarray:
    """`[dimensions, count]`: a Latin hypercube of N(0, I) in opposite pairs, with a variance of exactly 1.

    Saved models' predictions rest on these values. NumPy promises never to change `RandomState`'s.
    """
    random, pairs = np.random.RandomState(0), count // 2
    sizes = special.ndtri(0.5 + (np.arange(pairs) + 0.5) / count)
    sizes /= np.sqrt(np.mean(sizes**2))
    half = np.array([random.permutation(sizes) * random.choice([-1, 1], pairs) for _ in range(dimensions)])
    return np.concatenate([half, -half], 1).astype(np.float32)
