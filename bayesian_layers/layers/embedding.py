"""An embedding with a random table."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._checks import require
from bayesian_layers._config import register
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.random_weights import RandomWeightLayer
from bayesian_layers.posteriors import base as posteriors


@register
class EmbeddingReparameterization(RandomWeightLayer):
    """`Embedding` that learns a distribution over its table, so that rare tokens stay uncertain.

    ```python
    layer = bl.EmbeddingReparameterization(10_000, 32, mask_zero=True)
    ```

    The table is drawn once in each call, so a token has the same vector at every position. An id outside the
    table raises a `ValueError` in eager code. In a graph, which may not be able to raise, it gets a vector of
    NaN.

    Args:
        input_dim: the size of the vocabulary.
        output_dim: the width of each vector.
        embeddings_initializer: initializes the table's mean, `embeddings`.
        embeddings_regularizer: regularizes that mean.
        embeddings_constraint: constrains that mean.
        mask_zero: whether the id 0 is padding, to be masked.
        weights: initial values for the mean, such as pretrained vectors.
        posterior: the family of the table's posterior: a name or an object from `bl.posteriors`.
        prior: the table's prior. The default is N(0, 1). Tokens that training never sees move towards it.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        posterior: Any = "normal",
        prior: Any = "normal",
        **kwargs: Any,
    ) -> None:
        require_count(input_dim=input_dim, output_dim=output_dim)
        super().__init__(**{**kwargs, "autocast": False})  # Half precision would round ids given as floats.
        self.set_options(
            input_dim=int(input_dim),
            output_dim=int(output_dim),
            embeddings_initializer=keras.initializers.get(embeddings_initializer),
            embeddings_regularizer=keras.regularizers.get(embeddings_regularizer),
            embeddings_constraint=keras.constraints.get(embeddings_constraint),
            mask_zero=mask_zero,
        )
        self.set_distributions(posterior, prior)
        self.supports_masking = mask_zero
        if weights is not None:
            self.build()
            is_wrapped = isinstance(weights, list) and np.ndim(weights) == 3
            self.embeddings.assign(weights[0] if is_wrapped else weights)

    def build(self, input_shape: Shape | None = None) -> None:
        if self.built:
            return
        self.table = self.family.bind(
            self,
            "embeddings",
            (self.input_dim, self.output_dim),
            prior=self.given_prior,
            spread=0.1 / self.output_dim**0.5,
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
        )
        self.embeddings = self.table.loc
        self.add_weights_kl_loss()

    def random_weights(self) -> list[posteriors.RandomWeight]:
        return [self.table]

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        return {"kernel": [self.embeddings]}

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        known = (inputs >= 0) & (tf.cast(inputs, tf.int64) < self.input_dim)
        if tf.executing_eagerly():
            require(known, inputs, f"Expected ids from 0 to {self.input_dim - 1}. Received: {{}}")
        table = self.table.sample(self.begin_call(inputs, training))
        vectors = tf.gather(table, tf.where(known, tf.cast(inputs, tf.int32), 0))
        return tf.cast(tf.where(known[..., None], vectors, np.nan), self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.output_dim)
