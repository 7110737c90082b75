"""What the layers have in common, and what `BayesianModel` asks of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import require_count
from bayesian_layers._draws.noise import FreshNoise, Noise, current_draw, noise_for
from bayesian_layers.layers.ledger import Ledger
from bayesian_layers.likelihoods import Likelihood


class Layer(keras.layers.Layer):
    """A layer whose config is the options that it declared with `set_options`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._option_names: tuple[str, ...] = ()

    def set_options(self, **options: Any) -> None:
        """Stores constructor arguments as attributes of the same names, and saves them with the layer."""
        for name, value in options.items():
            setattr(self, name, value)
        self._option_names = (*self._option_names, *options)

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names}
        return {**super().get_config(), **keras.saving.serialize_keras_object(options)}

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        """The layer's own trainable variables, as `kernel`, `bias`, `factor` or `scale`.

        `scale` stands for whatever shapes a posterior or a prior besides its location.
        """
        return {}

    def settle(self) -> None:
        """Brings state that trails the weights up to date. `BayesianModel` calls it after training."""


class VariationalLayer(Layer):
    """A layer with a prior: it adds kl_weight · KL / N to the loss, once however often it is called.

    Args:
        num_examples: N. By default it is taken from the data that `fit` is given.
        kl_weight: 1 gives the ELBO; below 1, a colder posterior.
        seed: seeds the noise of training and of a bare network.
    """

    def __init__(
        self,
        *,
        num_examples: int | None = None,
        kl_weight: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not kl_weight >= 0:
            raise ValueError(f"Expected `kl_weight` to be zero or more. Received: {kl_weight!r}")
        self.set_options(num_examples=None, kl_weight=kl_weight, seed=seed)
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.known_examples = self.add_weight(
            name="num_examples", initializer="zeros", dtype="float32", trainable=False, autocast=False
        )
        self.ledger = Ledger(self.known_examples)
        self.has_kl = False
        if num_examples is not None:
            set_num_examples(self, num_examples)

    def kl(self) -> tf.Tensor:
        """KL(posterior ‖ prior) of the layer's weights, averaged over ensemble members; not yet over N."""
        raise NotImplementedError

    def charge_kl_to(self, variable: keras.Variable) -> None:
        """Puts the KL into `losses`, as part of a trainable variable's regularizer. Call it in `build`."""
        users = variable.regularizer

        def regularizer(value: keras.Variable) -> tf.Tensor:
            term = self.ledger.scale(self.kl(), self.kl_weight)
            return term + tf.cast(users(value), term.dtype) if users else term

        variable.regularizer, self.has_kl = regularizer, True

    def begin_call(self, inputs: tf.Tensor, training: bool | None) -> Noise:
        """Counts the batch if this is training, and returns the call's noise. Call it first in `call`."""
        if training and self.has_kl and self.trainable and not current_draw():
            self.ledger.update_state(tf.shape(inputs)[0])
        return noise_for(self.seed_generator, owner=self)

    def kl_noise(self) -> Noise:
        """Noise for a sampled KL. It changes with each step, and reading it changes nothing."""
        return FreshNoise(lambda: tf.cast(self.seed_generator.state, tf.int32) + tf.constant([0, 1 << 30]))


class PosteriorLayer(Layer):
    """A layer whose posterior comes from a pass over the training data, such as a GP head."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Of the network's weights when the posterior was made; 0 while there is none.
        self.fingerprint = self.add_weight(
            name="fingerprint", initializer="zeros", dtype="int64", trainable=False
        )

    def tap(self, inputs: tf.Tensor) -> None:
        """Offers the layer's inputs to the pass. Call it in `call`."""
        if draw := current_draw():
            draw.taps[id(self)] = inputs

    def posterior_weights(self) -> list[keras.Variable]:
        """The variables that `fit_posterior` writes."""
        raise NotImplementedError

    def clear_posterior(self) -> None:
        """Leaves the layer returning its mean, with no variance."""
        raise NotImplementedError

    def fit_posterior(self, batches: Iterable["Features"], likelihood: Likelihood) -> None:
        """Makes the posterior. `batches` are eager, cover all replicas, and can be read again."""
        raise NotImplementedError


class Features(NamedTuple):
    """One batch of the pass, as a `PosteriorLayer` sees it.

    A network that is random below the layer gives each row once for each of a few draws, with the row's
    weight divided among them.
    """

    inputs: tf.Tensor
    y: tf.Tensor | None
    weight: tf.Tensor


def with_moments(sample: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """Marks a layer's output as a draw from N(mean, variance), entry by entry.

    If that tensor is the network's output, the predictive's moments and density are taken in closed form.
    """
    sample = tf.identity(sample)
    sample.gaussian_moments = (mean, variance)
    return sample


def member_of_rows(rows: tf.Tensor, ensemble_size: int) -> tf.Tensor:
    """Each row's member, `[rows]`: contiguous, near-equal blocks. In a draw, its one member, `[1]`."""
    if draw := current_draw():
        return tf.reshape(draw.index % ensemble_size, [1])
    return tf.range(rows) * ensemble_size // tf.maximum(rows, 1)


def set_num_examples(model: keras.Layer, num_examples: int) -> None:
    """Fixes N, by which the KL is divided, for every layer in `model`. It is saved with the model."""
    require_count(num_examples=num_examples)
    for layer in layers_of(model, VariationalLayer):
        layer.num_examples = int(num_examples)
        layer.known_examples.assign(float(num_examples))
        layer.ledger.fixed = True
