"""The base classes of the layers, and the hooks that `BayesianModel` calls on them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import is_recording, layers_of
from bayesian_layers._draws.noise import (
    FreshNoise,
    GaussianOutput,
    Noise,
    NoNoise,
    current_draw,
    require_no_export,
)
from bayesian_layers.layers.kl_scale import KLScale
from bayesian_layers.layers.row_counter import RowCounter
from bayesian_layers.layers.seen_data import SeenData
from bayesian_layers.likelihoods import Likelihood

_SEEN_DATA = "seen_data"


class Layer(keras.layers.Layer):
    """The base of this package's layers. Its config is the options that it declares with `set_options`.

    Args:
        stochastic: False turns the layer's noise off; see `bl.set_stochastic`.
    """

    def __init__(self, *, stochastic: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._option_names: tuple[str, ...] = ()
        self.stochastic = stochastic

    def set_options(self, **options: Any) -> None:
        """Stores constructor arguments as attributes of the same names, and saves them with the layer."""
        for name, value in options.items():
            setattr(self, name, value)
        self._option_names = (*self._option_names, *options)

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names}
        options |= {} if self.stochastic else {"stochastic": False}
        return {**super().get_config(), **keras.saving.serialize_keras_object(options)}

    def noise(self, *, shared: bool = True) -> Noise:
        """The noise for one call: the current draw's, or else fresh from the layer's `seed_generator`.

        Args:
            shared: whether every call of the layer in one draw gets the same noise, as its weights must.
        """
        if not self.stochastic:
            return NoNoise()
        draw = current_draw()
        return draw.noise(self if shared else None) if draw else FreshNoise(self._next_seed)

    def _next_seed(self) -> tf.Tensor:
        require_no_export(self, "is random, unless `bl.set_stochastic(network, False)` turns its noise off")
        return self.seed_generator.next()

    @property
    def is_random(self) -> bool:
        """Whether a draw's outputs depend on its seed, unless the noise is turned off."""
        return hasattr(self, "seed_generator")

    def record_inputs(self, inputs: tf.Tensor) -> None:
        """Records this layer's inputs for `fit_posterior`, or for an initialisation from the data."""
        if draw := current_draw():
            draw.layer_inputs[id(self)] = inputs

    def record_output(self, sample: tf.Tensor, moments: tuple[tf.Tensor, tf.Tensor] | None) -> tf.Tensor:
        """Records that `sample`, which it returns, is Gaussian with this mean and variance in each entry.

        If that tensor is the network's output, the predictive's moments and density are in closed form.
        """
        if draw := current_draw():
            draw.gaussians.append(GaussianOutput(self, sample, moments if self.stochastic else None))
        return sample

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        """Returns the layer's own trainable variables, grouped as `kernel`, `bias`, `factor` and `scale`.

        Use it to give groups their own learning rate or weight decay. `scale` holds every variable of a
        posterior or a prior other than its location.
        """
        return {}

    def refresh(self) -> None:
        """Refreshes values derived from the weights, such as spectral norms. Called after training."""

    def derived_weights(self) -> list[keras.Variable]:
        """The variables that `refresh` writes."""
        return []

    def default_penalty(self, likelihood: Any) -> Any:
        """A penalty that training under this likelihood needs, for when `compile` has none of its class."""


class FeatureLayer(Layer):
    """A network's first layer that turns raw inputs into features, such as a pretrained backbone.

    Out-of-distribution scores read its outputs. While it is frozen, the check for what is stale
    ignores its weights, so a head that was fitted on the features stays valid on top of the layer.
    """

    @property
    def is_frozen_backbone(self) -> bool:
        return not self.trainable_weights

    def new_input(self) -> keras.KerasTensor:
        """A fresh `keras.Input` for what the layer takes."""
        raise NotImplementedError

    def as_rows(self, x: Any) -> Any:
        """What the user has passed, such as a list of paths, as something whose rows can be sliced."""
        return x

    def as_batch(self, rows: Any) -> Any:
        """Some of those rows, or a data set's batch, in the form of `new_input`."""
        return rows

    def serving_signatures(self) -> dict[str, Any]:
        """Further signatures for a SavedModel, as `preprocessors` of `BayesianModel.export`."""
        return {}


class VariationalLayer(Layer):
    """The base of every layer with a prior. It adds kl_weight · KL / N to the loss.

    The term counts once, however often the layer is called.

    Args:
        num_examples: N, the number of training rows. By default `fit` counts them.
        kl_weight: multiplies the KL. 1 gives the evidence lower bound (ELBO); less gives a narrower, "cold"
            posterior.
        seed: seeds the noise in training, and in calls outside a `BayesianModel`.
        stochastic: False turns the layer's noise off; see `bl.set_stochastic`.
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
        self.kl_scale = KLScale(self.known_examples)
        self.row_counter = RowCounter(self.kl_scale)
        self.has_kl = self.has_own_prior = False
        if num_examples is not None:
            set_num_examples(self, num_examples)

    def kl(self) -> tf.Tensor:
        """Returns KL(posterior ‖ prior) of the layer's weights: averaged over members, not divided by N."""
        raise NotImplementedError

    def scaled_kl(self) -> tuple[tf.Tensor, tf.Tensor]:
        """KL / N; and the layer's term in the loss, which is that times `kl_weight` and any annealing."""
        return self.kl_scale.apply(self.kl(), self.kl_weight, self.row_counter.rows_seen())

    def add_kl_loss(self, variable: keras.Variable) -> None:
        """Puts the KL into `losses`, as part of a trainable variable's regularizer. Call it in `build`."""
        variable.regularizer, self.has_kl = KLRegularizer(self, variable.regularizer), True

    def begin_call(self, inputs: tf.Tensor, training: bool | None) -> Noise:
        """Counts the batch if this is training, and returns the call's noise. Call it first in `call`."""
        if training and self.has_kl and self.trainable and not current_draw():
            self.row_counter.note_call(tf.shape(inputs)[0])
        return self.noise()

    def kl_noise(self) -> Noise:
        """Noise for a sampled KL. It changes with each step, and reading it changes nothing."""
        return FreshNoise(lambda: tf.cast(self.seed_generator.state, tf.int32) + tf.constant([0, 1 << 30]))


class KLRegularizer(keras.regularizers.Regularizer):
    """A layer's KL term, plus the `other` regularizer that the user gave the same variable.

    Unlike `add_loss`, a regularizer counts once however often the layer is called, and works in loops.
    """

    def __init__(self, layer: VariationalLayer, other: Any) -> None:
        self.layer, self.other = layer, other

    def __call__(self, variable: keras.Variable) -> tf.Tensor:
        counter = self.layer.row_counter
        ends_step = counter.end_step()
        if not ends_step and is_recording():  # A loop of the user's own that leaves `training` unsaid.
            counter.require_num_examples()
        plain, weighted = self.layer.scaled_kl()
        if ends_step:
            counter.kl_sums.assign_add(tf.stack([plain, weighted]) * tf.cast(counter.batch_rows, tf.float32))
        weighted = tf.cast(weighted, keras.backend.result_type(variable.dtype, "float32"))
        return weighted + tf.cast(self.other(variable), weighted.dtype) if self.other else weighted


class PosteriorLayer(Layer):
    """A layer whose posterior comes from a pass over the training data, such as a GP head.

    Attributes:
        seen_data: the data sets that the posterior rests on.
        can_update: whether `fit_posterior` can add rows to the present posterior; see `updating`.
        fits_noise: whether `fit_posterior` also sets the size of the likelihood's noise.
    """

    is_random = True
    can_update = fits_noise = _is_updating = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Of the network's weights when the posterior was made; 0 while there is none.
        self.fingerprint = self.add_weight(
            name="fingerprint", initializer="zeros", dtype="int64", trainable=False
        )
        self.seen_data = SeenData()

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.seen_data.parts:
            store[_SEEN_DATA] = self.seen_data.as_array()

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name != _SEEN_DATA})
        self.seen_data = SeenData.from_array(store[_SEEN_DATA]) if _SEEN_DATA in names else SeenData()

    def posterior_weights(self) -> list[keras.Variable]:
        """The variables that `fit_posterior` writes."""
        raise NotImplementedError

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Within it, `fit_posterior` takes the present posterior as its prior, if the layer `can_update`."""
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False

    @property
    def is_updating(self) -> bool:
        return self._is_updating

    def clear_posterior(self) -> None:
        """Leaves the layer returning its mean, with no variance."""
        raise NotImplementedError

    def fit_posterior(self, batches: Iterable["PosteriorBatch"], likelihood: Likelihood) -> None:
        """Makes the posterior. `batches` are eager, cover all replicas, and can be read again."""
        raise NotImplementedError


class PosteriorBatch(NamedTuple):
    """One batch of the posterior pass: a `PosteriorLayer`'s own inputs, with targets and weights.

    The layers below run with their noise off. If they are an ensemble, each row comes once for each member,
    with its weight divided among them.
    """

    inputs: tf.Tensor
    y: tf.Tensor | None
    weight: tf.Tensor


@contextlib.contextmanager
def trainable(variables: list[keras.Variable], is_trainable: bool) -> Iterator[None]:
    """Within it, these variables do or do not train."""
    before = [variable.trainable for variable in variables]
    for variable in variables:
        variable.trainable = is_trainable
    try:
        yield
    finally:
        for variable, own in zip(variables, before, strict=True):
            variable.trainable = own


def set_num_examples(model: keras.Layer, num_examples: int) -> None:
    """Sets N, the number of training rows by which the KL is divided, in every layer of a model.

    `fit` counts N itself, and a later `fit` on fewer rows does not lower it. Call this for an endless data
    set or a training loop of your own, which are refused without it. N is saved with the model.

    Args:
        model: a model or a single layer.
        num_examples: N.
    """
    require_count(num_examples=num_examples)
    for layer in layers_of(model, VariationalLayer):
        layer.num_examples = int(num_examples)
        layer.known_examples.assign(float(num_examples))
        layer.kl_scale.is_given = True


def set_stochastic(model: keras.Layer, stochastic: bool) -> None:
    """Turns the noise of every layer in a model off, or on again. The setting is saved and exported.

    With it off, each weight is at its posterior mean, `MCDropout` drops nothing, and a GP gives its mean. The
    members of an ensemble, and a sampler's stored weights, are still averaged.

    Args:
        model: a model or a single layer.
        stochastic: False for off, True for on.
    """
    for layer in layers_of(model, keras.Layer):
        if isinstance(layer, Layer) or hasattr(layer, "mc_dropout"):  # A `BayesianModel` may draw dropout.
            layer.stochastic = bool(stochastic)
    for part in layers_of(model, keras.Model):  # Keras keeps its compiled steps until they are dropped.
        part.train_function = part.test_function = part.predict_function = None
