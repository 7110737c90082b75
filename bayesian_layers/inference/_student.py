"""The network that a distilled model is saved and served as."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers.inference._networks import WithDiagnostics
from bayesian_layers.layers.base import Layer
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.posteriors.base import read

DRAWS = 16
_FIRST_RAW_SPREAD = -2.0


def _stratified(shape: tuple[int, int], dtype: Any = None) -> np.ndarray:
    """Each column holds the same Normal quantiles, of mean 0 and variance 1, in an order of its own."""
    quantiles = special.ndtri((np.arange(shape[0]) + 0.5) / shape[0])
    columns = np.tile(quantiles[:, None] / quantiles.std(), (1, shape[1]))
    return np.random.default_rng(0).permuted(columns, axis=0).astype(np.float32)


class SpreadHead(Layer):
    """Draw s gives centre(x) + spread(x) ∘ ε_s, from one dense layer each, with fixed offsets ε_s.

    Outside a draw it gives the centre.
    """

    def __init__(self, features: int, units: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.kernel = self.add_weight((features, units), name="kernel")
        self.bias = self.add_weight((units,), "zeros", name="bias")
        self.spread_kernel = self.add_weight((features, units), "zeros", name="spread_kernel")
        self.spread_bias = self.add_weight((units,), "zeros", name="spread_bias")
        self.offsets = self.add_weight((DRAWS, units), _stratified, trainable=False, name="offsets")
        self.supports_masking = self.built = True

    def _parts(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        features = tf.cast(features, tf.float32)
        raw = keras.ops.matmul(features, self.spread_kernel) + self.spread_bias + _FIRST_RAW_SPREAD
        return keras.ops.matmul(features, self.kernel) + self.bias, tf.nn.softplus(raw)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        centre, spread = self._parts(features)
        if not (self.stochastic and (draw := current_draw())):
            return centre
        draw.noisy = True
        return centre + spread * tf.gather(read(self.offsets), draw.index % DRAWS)

    def all_draws(self, features: tf.Tensor) -> tf.Tensor:
        """`[rows, draws, ..., units]`."""
        centre, spread = self._parts(features)
        offsets = tf.reshape(self.offsets, [DRAWS, *[1] * (len(features.shape) - 2), -1])
        return centre[:, None] + spread[:, None] * offsets


@register
class Student(WithDiagnostics):
    """A plain network's features, under a `SpreadHead` for each output.

    Args:
        sizes: for each output, its name, the width of its features, and its units.
        diagnostics: how closely it follows its teacher.
    """

    def __init__(
        self,
        network: keras.Layer,
        *,
        sizes: Any,
        diagnostics: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self._sizes = tuple(map(tuple, sizes))
        self.heads = [SpreadHead(features, units, stochastic=self.stochastic) for _, features, units in sizes]
        self.record(diagnostics or {})

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = {name: head(features) for name, head, features in self._features(inputs, training)}
        return outputs.get(SINGLE, outputs)

    def all_draws(self, inputs: Any) -> dict[str, tf.Tensor]:
        """Each output's draws in training."""
        return {name: head.all_draws(features) for name, head, features in self._features(inputs, True)}

    def _features(self, inputs: Any, training: bool | None) -> list[tuple[str, SpreadHead, tf.Tensor]]:
        found = self.network(inputs, training=training)
        names = [name for name, *_ in self._sizes]
        return [(n, head, features_for(found, n)) for n, head in zip(names, self.heads, strict=True)]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sizes": self._sizes, "diagnostics": self.diagnostics}


def features_for(returned: Any, name: str) -> tf.Tensor:
    """The network returns one tensor for all outputs, or a dict with each one's."""
    features = returned.get(name) if isinstance(returned, Mapping) else returned
    if not tf.is_tensor(features):
        raise ValueError(
            "Expected the student's network to return one tensor of features, or a dict with one for each "
            f"of the teacher's outputs. Received: {returned!r}"
        )
    return features
