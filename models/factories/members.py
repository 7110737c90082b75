"""A deep ensemble of dense networks, as one network."""

import dataclasses
from typing import Any

import keras

from bayesian_layers._registry import FACTORIES
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.models.factory import LayerFactory


@FACTORIES.register("ensemble")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MembersFactory(LayerFactory):
    """Members that share no weights, and run as one batched product in each layer."""

    ensemble_size: int = 4

    def dense(self, units: int, **kwargs: Any) -> keras.Layer:
        return DenseMembers(units, ensemble_size=self.ensemble_size, **kwargs)

    def conv(self, rank: int, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        raise ValueError(
            'method="ensemble" is for the MLP. For other networks, give `BayesianModel` a list of them.'
        )
