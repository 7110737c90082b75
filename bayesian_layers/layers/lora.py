"""Ensembles whose members each learn a low-rank update of one frozen kernel."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import is_under_xla
from bayesian_layers._config import register
from bayesian_layers._draws.members import Members, from_own_block
from bayesian_layers._draws.noise import Noise, current_draw
from bayesian_layers._inputs.empty import on_any_rows
from bayesian_layers.layers.linear import LinearLayer
from bayesian_layers.layers.maps import ConvMap
from bayesian_layers.posteriors import RandomWeight
from bayesian_layers.posteriors.base import read


class LoRAEnsemble(LinearLayer):
    """Layers that fine-tune a pretrained kernel as an ensemble, with a low-rank update for each member.

    W and b are frozen, and member k learns A_k and B_k (Halbheer et al., 2024):

        y = map(x, W + A_k B_k) + b

    `bl.models.convert` makes these layers from a trained network. If you make one yourself, assign trained
    values to its `kernel` and `bias`.

    ```python
    adapted = bl.models.convert(network, "lora-ensemble", ensemble_size=4, rank=8).network
    ```

    With the kernel seen as a matrix, `down` holds the A_k as `[ensemble_size, inputs, rank]`, and `up` the
    B_k as `[ensemble_size, rank, outputs]`. Only they train, so the regularizers and constraints of W and b
    have no effect. Rows are given to members as in `Rank1`.

    Args:
        *args: the arguments of the Keras layer that it replaces, by position or by name.
        ensemble_size: the number of members. It must be the same in all layers of a network.
        rank: the rank of each update, capped at the kernel's own. None suits a last layer: each member then
            has a full update, in `up`, and trains a bias of its own.
        spread: how far apart the members start. An update's entries start with a standard deviation of spread
            / sqrt(inputs).
    """

    def __init__(
        self, *args: Any, ensemble_size: int = 4, rank: int | None = 8, spread: float = 0.05, **kwargs: Any
    ) -> None:
        require_count(ensemble_size=ensemble_size, rank=rank)
        if not 0 <= spread < math.inf:
            raise ValueError(f"Expected `spread` to be zero or more. Received: {spread!r}")
        super().__init__(*args, posterior="point", prior="normal", **kwargs)
        self.set_options(ensemble_size=ensemble_size, rank=rank, spread=spread)
        self.members = Members(self, ensemble_size)

    def build_weights(self, channels: int) -> None:
        members, (inputs, outputs) = self.ensemble_size, self.map.matrix_shape(channels)
        options = self.map.weight_options(self.map.kernel_prefix)
        self.kernel = self.add_weight(
            self.map.kernel_shape(channels), options["initializer"], trainable=False, name="kernel"
        )
        self.bias = self.down = None
        if shape := self.map.bias_shape(channels):
            is_own = self.rank is None
            self.bias = self.add_weight(
                (members, *shape) if is_own else shape,
                self.map.weight_options("bias")["initializer"],
                trainable=is_own,
                name="bias",
            )
        if self.rank is None:
            shape = self.map.kernel_shape(channels)
        else:
            shape = (min(self.rank, inputs, outputs), outputs)
            initializer = keras.initializers.RandomNormal(0, inputs**-0.5)
            self.down = self.add_weight((members, inputs, shape[0]), initializer, autocast=False, name="down")
        initializer = self._up_initializer(self.spread * inputs**-0.5)
        self.up_weight = self.family.bind(
            self, "up", (members, *shape), prior=self.given_prior, spread=0, initializer=initializer
        )
        self.up = self.up_weight.loc

    def _up_initializer(self, deviation: float) -> keras.Initializer:
        if self.down is not None:
            deviation *= math.sqrt(self.down.shape[1] / self.down.shape[2])
        return keras.initializers.RandomNormal(0, deviation)

    def start_updates(self, deviation: float) -> None:
        """Draws updates whose entries have this standard deviation. At 0 the members differ only in A."""
        self.up.assign(self._up_initializer(deviation)(self.up.shape, self.up.dtype))

    def random_weights(self) -> list[RandomWeight]:
        return [self.up_weight]

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        """Updates count as kernels, so weight decay pulls each member towards the frozen network."""
        own_bias = [self.bias] if self.bias is not None and self.rank is None else []
        return {"kernel": [self.up] if self.down is None else [self.down, self.up], "bias": own_bias}

    def affine(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        if self.down is None:
            return self._by_member(self._whole, inputs, self.up, *[self.bias] * (self.bias is not None))
        outputs = self.map.apply(inputs, self.cast(self.kernel))
        outputs += self._by_member(self._update, inputs, self.down, self.up)
        return outputs if self.bias is None else self.map.add_bias(outputs, self.cast(self.bias)[None])

    def _update(self, inputs: tf.Tensor, down: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
        return self.map.apply_product(inputs, down, up, self.input_channels)

    def _whole(self, inputs: tf.Tensor, update: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
        outputs = self.map.apply(inputs, self.cast(self.kernel) + update)
        return outputs if bias is None else self.map.add_bias(outputs, bias[None])

    def _by_member(
        self, function: Callable[..., tf.Tensor], inputs: tf.Tensor, *weights: keras.Variable
    ) -> tf.Tensor:
        """`function(a member's rows, its part of each weight)`, for the members that run."""
        members, stacks = self.ensemble_size, [self.members.by_block(self.cast(read(w))) for w in weights]
        if current_draw():
            return function(inputs, *(stack[0] for stack in stacks))
        rows = keras.ops.shape(inputs)[0]
        if isinstance(rows, int):
            edges = [-(-member * rows // members) for member in range(members + 1)]
            blocks = tf.split(inputs, [stop - start for start, stop in itertools.pairwise(edges)])
        elif is_under_xla():
            return from_own_block(
                [function(inputs, *own) for own in zip(*map(tf.unstack, stacks), strict=True)]
            )
        else:
            edges = -(-tf.range(members + 1) * rows // members)
            blocks = tf.split(inputs, edges[1:] - edges[:-1], num=members)
            blocks = [tf.ensure_shape(block, inputs.shape) for block in blocks]
        parts = zip(blocks, *map(tf.unstack, stacks), strict=True)
        # With fewer rows than members some blocks are empty, which a convolution does not take.
        is_convolution = isinstance(self.map, ConvMap)

        def apply(block: tf.Tensor, *own: tf.Tensor) -> tf.Tensor:
            return on_any_rows(lambda x: function(x, *own), block, may_be_empty=is_convolution)

        return tf.concat([apply(*part) for part in parts], 0)

    def get_config(self) -> dict[str, Any]:
        return {k: v for k, v in super().get_config().items() if k not in ("posterior", "prior")}


@register
class DenseLoRAEnsemble(LoRAEnsemble):
    """`Dense` as an ensemble of low-rank updates. See `LoRAEnsemble` for the arguments."""

    replaces = keras.layers.Dense


@register
class EinsumDenseLoRAEnsemble(LoRAEnsemble):
    """`EinsumDense` as an ensemble of low-rank updates. See `LoRAEnsemble` for the arguments."""

    replaces = keras.layers.EinsumDense


@register
class Conv1DLoRAEnsemble(LoRAEnsemble):
    """`Conv1D` as an ensemble of low-rank updates. See `LoRAEnsemble` for the arguments."""

    replaces = keras.layers.Conv1D


@register
class Conv2DLoRAEnsemble(LoRAEnsemble):
    """`Conv2D` as an ensemble of low-rank updates. See `LoRAEnsemble` for the arguments."""

    replaces = keras.layers.Conv2D


@register
class Conv3DLoRAEnsemble(LoRAEnsemble):
    """`Conv3D` as an ensemble of low-rank updates. See `LoRAEnsemble` for the arguments."""

    replaces = keras.layers.Conv3D
