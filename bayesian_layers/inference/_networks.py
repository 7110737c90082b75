"""The networks that a posterior is saved and served as."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from bayesian_layers._compat.private import with_mask
from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers.layers.base import Layer, trainable
from bayesian_layers.likelihoods import Gaussian, Heteroscedastic, Likelihood
from bayesian_layers.model.outputs import checked_output, output_mask


class NetworkWrapper(Layer):
    """A layer around a whole, built network, which declares that network's inputs as its own."""

    def __init__(self, network: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.set_options(network=network)
        self.built = True

    @property
    def inputs(self) -> Any:
        return getattr(self.network, "inputs", None)

    @property
    def input(self) -> Any:
        return self.inputs[0] if isinstance(self.network, keras.Sequential) else self.network.input

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


@register
class WithOwnNoise(NetworkWrapper):
    """A network that outputs its Gaussian likelihood's noise too, in the form that `Heteroscedastic` reads.

    The noise is then one more weight of the network, so each sample or member has its own.

    Args:
        units: the `target_mean` and `target_scale` to answer in, if they are not the likelihood's.
    """

    def __init__(
        self, network: keras.Layer, gaussian: Gaussian | Heteroscedastic, units: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        self.set_options(gaussian=gaussian, units=units)

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        returned = self.network(inputs, training=training)
        loc, scale = self.gaussian.split(checked_output(returned, self.gaussian))
        if self.units is not None:
            mean, size = (np.asarray(part, np.float32) for part in self.units)
            factor = self.gaussian.target_scale / size
            loc, scale = loc * factor + (self.gaussian.target_mean - mean) / size, scale * factor
        return with_mask(tf.concat([loc, tfp.math.softplus_inverse(scale)], -1), output_mask(returned))


@register
class WithLogOutputs(NetworkWrapper):
    """A network that returns probabilities or rates, as one that returns their logits or logarithms."""

    def __init__(self, network: keras.Layer, likelihood: Likelihood, returns: str, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.set_options(likelihood=likelihood, returns=returns)

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        returned = self.network(inputs, training=training)
        return with_mask(checked_output(returned, self.likelihood, self.returns), output_mask(returned))


class WithDiagnostics(NetworkWrapper):
    """Keeps the diagnostics of the algorithm that made it, as plain numbers."""

    @property
    def diagnostics(self) -> dict[str, float]:
        return dict(self._diagnostics)

    def record(self, diagnostics: Mapping[str, float]) -> None:
        self._diagnostics = tuple(diagnostics.items())  # Keras would track a dict.


@register
class WeightSamples(WithDiagnostics):
    """Stored values of a network's weights. Draw s runs the network with sample s; a bare call picks one.

    The network serves as a function only: its own variables are never read, so training it further changes
    nothing here.

    Args:
        shapes, dtypes: of each of `network.weights`, which do not exist yet while a file is being loaded. A
            shape leads with the number of samples, or with 1 where all samples agree.
        diagnostics: what the algorithm found out about its run, as plain numbers.
    """

    def __init__(
        self,
        network: keras.Layer,
        *,
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[str],
        diagnostics: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.record(diagnostics or {})
        self.ensemble_size = max(shape[0] for shape in shapes)
        self.seed_generator = keras.random.SeedGenerator()
        self.stacks = [self.add_store(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def add_store(self, shape: Sequence[int], dtype: str = "float32") -> keras.Variable:
        return self.add_weight(shape=shape, initializer="zeros", dtype=dtype, trainable=False, autocast=False)

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        if training and not any(stack.trainable for stack in self.stacks):
            raise ValueError(
                "A finished posterior cannot be trained. Use `model.update` for new rows; or train its "
                "source model, and make it again."
            )
        return self._run_each(inputs) if training else self.run_draw(inputs)

    @contextlib.contextmanager
    def open_for_update(self) -> Iterator[None]:
        """Within it each sample trains, as a member of an ensemble does."""
        pairs = zip(self.stacks, self.network.weights, strict=True)
        stacks = [stack for stack, variable in pairs if variable.trainable]
        with trainable(self.network.weights, False), trainable(stacks, True):
            yield

    def _run_each(self, inputs: Any) -> tf.Tensor:
        """Runs each sample on its own block of the rows."""
        if (count := self.ensemble_size) == 1:
            return self.run(inputs, self.sample(0))
        blocks = tf.nest.map_structure(lambda x: tf.reshape(x, [count, -1, *keras.ops.shape(x)[1:]]), inputs)
        values = [tf.broadcast_to(stack, [count, *stack.shape[1:]]) for stack in self.stacks]
        outputs = tf.map_fn(
            lambda own: tf.cast(self.run(*own), tf.float32), (blocks, values), fn_output_signature=tf.float32
        )
        mask = output_mask(self.run(inputs, self.sample(0)))  # A graph keeps no more of that pass.
        return with_mask(tf.reshape(outputs, [-1, *keras.ops.shape(outputs)[2:]]), mask)

    def run_draw(self, inputs: Any) -> tf.Tensor:
        if draw := current_draw():
            index = draw.index % self.ensemble_size
        else:
            index = tf.cast(self.noise().uniform([]) * self.ensemble_size, tf.int32)
        return self.run(inputs, self.sample(index))

    def sample(self, index: Any) -> list[tf.Tensor]:
        """One value for each of `network.weights`."""
        return [tf.gather(tf.convert_to_tensor(s), index if s.shape[0] > 1 else 0) for s in self.stacks]

    def run(self, inputs: Any, values: Sequence[tf.Tensor]) -> tf.Tensor:
        with keras.StatelessScope(list(zip(self.network.weights, values, strict=True))):
            return self.network(inputs, training=False)

    def get_config(self) -> dict[str, Any]:
        shapes, dtypes = [list(s.shape) for s in self.stacks], [s.dtype for s in self.stacks]
        return {**super().get_config(), "shapes": shapes, "dtypes": dtypes, "diagnostics": self.diagnostics}
