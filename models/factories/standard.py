"""The layers of the plain network, dropout, mean-field VI, BatchEnsemble, rank-1, LoRA ensembles and SNGP."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import keras

from bayesian_layers import layers, priors
from bayesian_layers._registry import FACTORIES
from bayesian_layers.layers.cells import RandomCell
from bayesian_layers.layers.maps import MAPS
from bayesian_layers.models.factory import LayerFactory
from bayesian_layers.posteriors.base import get as get_posterior

_OF_A_RANDOM_BIAS = ("bias_posterior", "bias_prior")

FACTORIES.register("deterministic")(LayerFactory)


@FACTORIES.register("mc-dropout")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MonteCarloDropout(LayerFactory):
    """Dropout that stays on at inference (Gal and Ghahramani, 2016)."""

    dropout_rate: float = 0.1

    def dropout(self, rate: float = 0.0, *, by_channel: bool = False, **kwargs: Any) -> keras.Layer:
        return layers.MCDropout(self.dropout_rate, by_channel=by_channel, **kwargs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Swapped(LayerFactory):
    """Swaps every linear layer for its namesake in one family; `layer_options` goes to each of them."""

    family: ClassVar[str]
    layer_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def _options(self) -> dict[str, Any]:
        return dict(self.layer_options)

    def dense(self, units: int, **kwargs: Any) -> keras.Layer:
        return getattr(layers, f"Dense{self.family}")(units, **self._options() | kwargs)

    def conv(self, rank: int, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        return getattr(layers, f"Conv{rank}D{self.family}")(filters, kernel_size, **self._options() | kwargs)

    def layer(self, kind: type[keras.Layer], *args: Any, **kwargs: Any) -> keras.Layer:
        namesake = getattr(layers, kind.__name__ + self.family, None)
        if namesake is None or namesake.replaces is not kind:
            return kind(*args, **kwargs)
        options = self._options()
        if issubclass(namesake, RandomCell):  # A cell's bias is never random.
            options = {name: value for name, value in options.items() if name not in _OF_A_RANDOM_BIAS}
        return namesake(*args, **options | kwargs)


@FACTORIES.register("mfvi")
class MeanFieldFactory(_Swapped):
    """Mean-field variational inference with Flipout (Wen et al., 2018).

    Under batch normalisation only the ratio of a kernel's noise to its mean matters, and a prior about zero
    raises that ratio until the network underfits. So the prior of such a kernel is tied to its mean.
    """

    family = "Flipout"

    def normalized_conv2d(
        self, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any
    ) -> keras.Layer:
        options = self._options() | kwargs
        if get_posterior(options.get("posterior", "normal")).has_moments:
            options.setdefault("prior", priors.Tied(scale=None))
        return self.conv2d(filters, kernel_size, **options)


@FACTORIES.register("batch-ensemble")
@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchEnsembleFactory(_Swapped):
    """Members that share each kernel and own a rank-1 factor of it (Wen et al., 2020)."""

    family = "BatchEnsemble"
    ensemble_size: int = 4

    def _options(self) -> dict[str, Any]:
        return {"ensemble_size": self.ensemble_size, **self.layer_options}


@FACTORIES.register("rank1")
class Rank1Factory(BatchEnsembleFactory):
    """BatchEnsemble with a Normal posterior over the factors (Dusenberry et al., 2020)."""

    family = "Rank1"


@FACTORIES.register("rank1-cauchy")
class Rank1CauchyFactory(Rank1Factory):
    """Rank-1 with Cauchy factors."""

    def _options(self) -> dict[str, Any]:
        return {"posterior": "cauchy", **super()._options()}


@FACTORIES.register("lora-ensemble")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRAFactory(BatchEnsembleFactory):
    """Members that share frozen kernels, and own low-rank updates and a head (Halbheer et al., 2024).

    It is for networks that are then given trained kernels, as by `bert` and `convert`.
    """

    family = "LoRAEnsemble"
    rank: int = 8

    def _options(self) -> dict[str, Any]:
        return {"rank": self.rank, **super()._options()}

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        return self.dense(units, rank=None, kernel_initializer="zeros", spread=1.0, **kwargs)


@FACTORIES.register("sngp")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SpectralNormalizedGP(LayerFactory):
    """Hidden layers of bounded spectral norm under a random-feature GP head (Liu et al., 2020).

    `head_options` goes to `RandomFeatureGaussianProcess`.
    """

    spectral_bound: float = 6.0
    head_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def dense(self, units: int, **kwargs: Any) -> keras.Layer:
        return layers.SpectralNormalization(super().dense(units, **kwargs), bound=self.spectral_bound)

    def conv(self, rank: int, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        layer = super().conv(rank, filters, kernel_size, **kwargs)
        return layers.SpectralNormalization(layer, bound=self.spectral_bound)

    def layer(self, kind: type[keras.Layer], *args: Any, **kwargs: Any) -> keras.Layer:
        layer = kind(*args, **kwargs)
        is_bounded = kind in MAPS and kind is not keras.layers.EinsumDense
        return layers.SpectralNormalization(layer, bound=self.spectral_bound) if is_bounded else layer

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        return layers.RandomFeatureGaussianProcess(
            units, **{"use_bias": False, **self.head_options, **kwargs}
        )


@FACTORIES.register("mcd-gp")
@dataclasses.dataclass(frozen=True, kw_only=True)
class DropoutGP(MonteCarloDropout, SpectralNormalizedGP):
    """SNGP with Monte Carlo dropout in its hidden layers."""
