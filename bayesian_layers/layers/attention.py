"""Multi-head attention with probabilistic projections."""

from typing import Any, ClassVar

import keras

from bayesian_layers._config import register
from bayesian_layers.layers import flipout, rank1, reparameterization
from bayesian_layers.layers.composite import Composite
from bayesian_layers.layers.linear import LinearLayer, arguments_of


class Attention(Composite, keras.layers.MultiHeadAttention):
    """Multi-head attention whose four projections are `EinsumDense` layers of one family.

    These layers take the arguments, masks and call arguments of `keras.layers.MultiHeadAttention`, and the
    arguments of their family, such as `ensemble_size` or `prior`. Their `dropout` acts in training only.

    ```python
    tokens = keras.Input((None, 16))
    attended = bl.MultiHeadAttentionRank1(num_heads=2, key_dim=8, ensemble_size=4)(tokens, tokens)
    ```

    The projections are `query_dense`, `key_dense`, `value_dense` and `output_dense`. Each has its own
    `posterior` and KL.
    """

    replaces = keras.layers.MultiHeadAttention
    kind: ClassVar[type[LinearLayer]]

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras's `build` has no hook for its projections. It assigns each before building it, so they are
        # exchanged here, and the stock ones never get weights.
        if type(value) is keras.layers.EinsumDense:
            value = self.make_part(self.kind, **arguments_of(value))
        super().__setattr__(name, value)


@register
class MultiHeadAttentionReparameterization(Attention):
    """`MultiHeadAttention` with random kernels. See `Attention` and `Reparameterization`."""

    kind = reparameterization.EinsumDenseReparameterization


@register
class MultiHeadAttentionFlipout(Attention):
    """`MultiHeadAttention` with random kernels, trained by Flipout. See `Attention` and `Flipout`."""

    kind = flipout.EinsumDenseFlipout


@register
class MultiHeadAttentionRank1(Attention):
    """`MultiHeadAttention` as a Bayesian ensemble with rank-1 factors. See `Attention` and `Rank1`."""

    kind = rank1.EinsumDenseRank1


@register
class MultiHeadAttentionBatchEnsemble(Attention):
    """`MultiHeadAttention` as an ensemble that shares its kernels. See `Attention` and `BatchEnsemble`."""

    kind = rank1.EinsumDenseBatchEnsemble
