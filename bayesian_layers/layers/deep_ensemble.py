"""Several whole networks as one."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import register
from bayesian_layers._draws.members import Members


@register
class DeepEnsemble(keras.Model):
    """An ensemble of whole networks, new or already trained (Lakshminarayanan et al., 2017).

    `BayesianModel` makes one for you when it is given a list of networks.

    ```python
    ensemble = bl.DeepEnsemble([bl.models.mlp((8,), 3) for _ in range(4)])
    model = bl.BayesianModel(ensemble, "categorical")
    ```

    In a `BayesianModel` each member trains on the data in its own order, and every member predicts every row.
    Outside one, a batch is split into contiguous, near-equal blocks, one for each member. The members' losses
    (KL, regularizers) are averaged, as their NLLs are.

    Args:
        members: separately built networks, with the same inputs and the same output shape.
    """

    def __init__(self, members: Sequence[keras.Layer], **kwargs: Any) -> None:
        super().__init__(autocast=kwargs.pop("autocast", False), **kwargs)
        if (
            not isinstance(members, Sequence)
            or not members
            or not all(isinstance(m, keras.Layer) for m in members)
        ):
            raise ValueError(f"Expected a list of one or more Keras models. Received: {members!r}")
        if len({id(member) for member in members}) < len(members):
            raise ValueError(
                "Expected distinct networks, but received the same one twice. Build each by itself: "
                "`[make_network() for _ in range(4)]`."
            )
        self.members = list(members)
        self._turns = Members(self, len(members))
        self.built = all(member.built for member in members)

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        owner = self._turns.of_rows(tf.shape(tf.nest.flatten(inputs)[0])[0])
        order = None if training else tf.argsort(owner, stable=True)  # In training they are in order.
        inputs = inputs if training else tf.nest.map_structure(lambda x: tf.gather(x, order), inputs)
        blocks = []
        for index, member in enumerate(self.members):
            start, stop = (tf.reduce_sum(tf.cast(owner < edge, tf.int32)) for edge in (index, index + 1))
            block = tf.nest.map_structure(lambda x, rows=slice(start, stop): x[rows], inputs)
            blocks.append(member(block, training=training))
        return tf.concat(blocks, 0) if training else tf.gather(tf.concat(blocks, 0), tf.argsort(order))

    @property
    def losses(self) -> list[tf.Tensor]:
        return [loss / len(self.members) for loss in super().losses]

    def get_config(self) -> dict[str, Any]:
        members = [keras.saving.serialize_keras_object(member) for member in self.members]
        return {"name": self.name, "trainable": self.trainable, "members": members}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = [keras.saving.deserialize_keras_object(member) for member in config["members"]]
        return cls(**{**config, "members": members})


def networks_of(network: keras.Layer) -> list[keras.Layer]:
    """The members of a deep ensemble, or the network alone."""
    networks = list(network.members) if isinstance(network, DeepEnsemble) else [network]
    if any(layers_of(member, DeepEnsemble) for member in networks):
        raise ValueError(
            "Expected a DeepEnsemble to be the whole network, but received one inside another model. "
            "Move the surrounding layers into each member."
        )
    return networks
