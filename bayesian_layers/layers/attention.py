"""Multi-head attention whose projections are `EinsumDense` layers of ours."""

from typing import Any, ClassVar

import keras

from bayesian_layers._config import register
from bayesian_layers.layers import flipout, rank1, reparameterization
from bayesian_layers.layers.composite import Composite
from bayesian_layers.layers.linear import LinearLayer, arguments_of


class Attention(Composite, keras.layers.MultiHeadAttention):
    """Keras's attention, with its masks and call arguments. Its `dropout` acts in training only.

    Its parts are the layers `query_dense`, `key_dense`, `value_dense` and `output_dense`.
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
    """`MultiHeadAttention` with random kernels."""

    kind = reparameterization.EinsumDenseReparameterization


@register
class MultiHeadAttentionFlipout(Attention):
    """`MultiHeadAttention` with random kernels, decorrelated over the rows of a batch."""

    kind = flipout.EinsumDenseFlipout


@register
class MultiHeadAttentionRank1(Attention):
    """`MultiHeadAttention` as an ensemble with random rank-1 factors."""

    kind = rank1.EinsumDenseRank1


@register
class MultiHeadAttentionBatchEnsemble(Attention):
    """`MultiHeadAttention` as an ensemble with rank-1 factors."""

    kind = rank1.EinsumDenseBatchEnsemble
