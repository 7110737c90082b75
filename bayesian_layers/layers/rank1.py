"""Ensembles that share one kernel: rank-1 Bayesian layers, and BatchEnsemble as their noiseless case."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import posteriors, priors
from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers._draws.members import Members
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.linear import LinearLayer
from bayesian_layers.layers.random_weights import RandomWeightLayer
from bayesian_layers.posteriors.base import get as get_posterior
from bayesian_layers.posteriors.base import read
from bayesian_layers.posteriors.mean_field import MeanField

FACTOR_LIMIT = 10.0  # Random factors are clipped here, which a Cauchy's tails need.
_TASKS = "tasks"


class Factored(RandomWeightLayer):
    """A layer whose members each have factors for the inputs and the outputs of a shared kernel."""

    def __init__(
        self,
        *args: Any,
        ensemble_size: int = 4,
        posterior: Any = "normal",
        prior: Any = None,
        factor_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        require_count(ensemble_size=ensemble_size)
        family = get_posterior(posterior)
        if not isinstance(family, MeanField | posteriors.Point):
            raise ValueError(f"Expected 'normal', 'cauchy' or 'point' factors. Received: {family}")
        super().__init__(*args, posterior=family, prior=prior, **kwargs)
        self.members = Members(self, ensemble_size)
        initializer = factor_initializer or keras.initializers.RandomNormal(0.9, 0.19**0.5)
        self.set_options(ensemble_size=ensemble_size, factor_initializer=keras.initializers.get(initializer))

    def default_prior(self) -> priors.Prior:
        return priors.Cauchy(1, 0.1) if isinstance(self.family, posteriors.Cauchy) else priors.Normal(1, 0.25)

    def bind_factors(self, name: str, width: int) -> posteriors.RandomWeight:
        return self.family.bind(
            self,
            name,
            (self.ensemble_size, width),
            prior=self.given_prior,
            spread=1e-4 if isinstance(self.family, posteriors.Cauchy) else 0.03,
            initializer=self.factor_initializer,
        )

    def kl(self) -> tf.Tensor:
        return super().kl() / self.ensemble_size

    def of_rows(self, values: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        """From `[members, ...]`, the part of each row's member: `[rows or 1, ...]`."""
        # A product, not a gather: optimizers mishandle the repeated indices of a gather's gradient.
        choice = tf.one_hot(self.members.of_rows(tf.shape(inputs)[0]), self.ensemble_size)
        if len(values.shape) == 2:
            return choice @ values
        return tf.reshape(choice @ tf.reshape(values, [self.ensemble_size, -1]), [-1, *values.shape[1:]])

    def draw_factors(
        self, weight: posteriors.RandomWeight, noise: Noise, inputs: tf.Tensor, channels: int
    ) -> list[tf.Tensor]:
        """s and r for each row of `inputs`, where s has `channels` entries."""
        factors = self.of_rows(read(weight.loc), inputs)
        if isinstance(weight, MeanField):
            factors += self.of_rows(weight.scale(), inputs) * weight.standard(noise, tf.shape(factors))
            factors = tf.clip_by_value(factors, -FACTOR_LIMIT, FACTOR_LIMIT)
        return tf.split(tf.cast(factors, self.compute_dtype), [channels, -1], 1)


class PointFactored(Factored):
    """Factors that are points, and so have no prior and no KL."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if given := sorted(kwargs.keys() & {"posterior", "prior"}):
            raise ValueError(f"BatchEnsemble factors are points; use a rank-1 layer. Received: {given}")
        super().__init__(*args, posterior="point", **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {k: v for k, v in super().get_config().items() if k not in ("posterior", "prior")}


class Rank1(Factored, LinearLayer):
    """Layers that hold an ensemble of Bayesian networks in little more memory than one plain layer.

    The members share the kernel W. Member k has a bias and two random vectors of its own, the rank-1 factors
    s and r (Dusenberry et al., 2020):

        y = map(x ∘ s_k, W) ∘ r_k + b_k

    ```python
    layer = bl.DenseRank1(64, activation="relu", ensemble_size=4)
    ```

    `factors` and `posterior` have the shape `[ensemble_size, input channels + output channels]`, with s
    before r. Training draws new factors for each row, and averages the members' KLs.

    In a `BayesianModel` every member sees every row. Outside one, the layer splits a batch into contiguous,
    near-equal blocks, one for each member. In inference, which member gets which block changes from call to
    call.

    Args:
        *args: the arguments of the Keras layer that it replaces, by position or by name.
        ensemble_size: the number of members. It must be the same in all layers of a network.
        posterior: the family of the factors' posterior: `"normal"` or `"cauchy"`.
        prior: the factors' prior. By default N(1, 0.25²), or Cauchy(1, 0.1) for a Cauchy posterior.
        factor_initializer: initializes the factors' locations. The default is a Normal with mean 0.9 and mean
            square 1, so that members start apart and the outputs keep the Keras layer's scale.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def build_weights(self, channels: int) -> None:
        self.kernel = self.add_weight(
            name="kernel",
            shape=self.map.kernel_shape(channels),
            **self.map.weight_options(self.map.kernel_prefix),
        )
        self.factor_weight = self.bind_factors("factors", channels + self.map.output_channels(channels))
        self.factors, self.bias = self.factor_weight.loc, None
        if bias_shape := self.map.bias_shape(channels):
            shape = (self.ensemble_size, *bias_shape)
            self.bias = self.add_weight(name="bias", shape=shape, **self.map.weight_options("bias"))

    def random_weights(self) -> list[posteriors.RandomWeight]:
        return [self.factor_weight]

    def affine(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        before, after = self.draw_factors(self.factor_weight, noise, inputs, self.input_channels)
        # One factor passes through the map, which spares a backward convolution.
        if self.input_channels == 1:
            after *= before
        else:
            inputs = self.map.scale_inputs(inputs, before)
        outputs = self.map.apply(inputs, self.cast(self.kernel))
        outputs = self.map.by_channel(tf.multiply, outputs, after)
        if self.bias is not None:
            outputs = self.map.add_bias(outputs, self.cast(self.of_rows(read(self.bias), inputs)))
        return outputs


class BatchEnsemble(PointFactored, Rank1):
    """Layers that hold an ensemble of plain networks in little more memory than one (Wen et al., 2020).

    They are `Rank1` layers whose factors are ordinary weights, so there is no prior and no KL.

    ```python
    layer = bl.DenseBatchEnsemble(64, activation="relu", ensemble_size=4)
    ```

    The arguments are those of `Rank1`, without `posterior` and `prior`.
    """

    _tasks = ""  # What a `TaskEnsemble` has learned beside the weights, as JSON.

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._tasks:
            store[_TASKS] = np.frombuffer(self._tasks.encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name != _TASKS})
        self._tasks = np.asarray(store[_TASKS]).tobytes().decode() if _TASKS in names else ""


@register
class DenseRank1(Rank1):
    """`Dense` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Dense


@register
class Conv1DRank1(Rank1):
    """`Conv1D` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv1D


@register
class Conv2DRank1(Rank1):
    """`Conv2D` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv2D


@register
class Conv3DRank1(Rank1):
    """`Conv3D` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DRank1(Rank1):
    """`DepthwiseConv1D` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DRank1(Rank1):
    """`DepthwiseConv2D` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.DepthwiseConv2D


@register
class DenseBatchEnsemble(BatchEnsemble):
    """`Dense` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Dense


@register
class Conv1DBatchEnsemble(BatchEnsemble):
    """`Conv1D` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv1D


@register
class Conv2DBatchEnsemble(BatchEnsemble):
    """`Conv2D` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv2D


@register
class Conv3DBatchEnsemble(BatchEnsemble):
    """`Conv3D` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DBatchEnsemble(BatchEnsemble):
    """`DepthwiseConv1D` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DBatchEnsemble(BatchEnsemble):
    """`DepthwiseConv2D` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.DepthwiseConv2D


@register
class Conv1DTransposeRank1(Rank1):
    """`Conv1DTranspose` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv1DTranspose


@register
class Conv2DTransposeRank1(Rank1):
    """`Conv2DTranspose` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv2DTranspose


@register
class Conv3DTransposeRank1(Rank1):
    """`Conv3DTranspose` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.Conv3DTranspose


@register
class EinsumDenseRank1(Rank1):
    """`EinsumDense` as a Bayesian ensemble with rank-1 factors. See `Rank1` for the arguments."""

    replaces = keras.layers.EinsumDense


@register
class Conv1DTransposeBatchEnsemble(BatchEnsemble):
    """`Conv1DTranspose` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv1DTranspose


@register
class Conv2DTransposeBatchEnsemble(BatchEnsemble):
    """`Conv2DTranspose` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv2DTranspose


@register
class Conv3DTransposeBatchEnsemble(BatchEnsemble):
    """`Conv3DTranspose` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.Conv3DTranspose


@register
class EinsumDenseBatchEnsemble(BatchEnsemble):
    """`EinsumDense` as an ensemble that shares its kernel. See `BatchEnsemble` for the arguments."""

    replaces = keras.layers.EinsumDense
