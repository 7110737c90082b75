"""Plain hidden layers under a head that classifies by distance."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from bayesian_layers import distance
from bayesian_layers._registry import FACTORIES
from bayesian_layers.models.factory import LayerFactory


@FACTORIES.register("duq")
@dataclasses.dataclass(frozen=True, kw_only=True)
class DUQFactory(LayerFactory):
    """RBF scores about moving centroids (van Amersfoort et al., 2020); `head_options` goes to `DUQ`."""

    head_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        return distance.DUQ(units, **self.head_options, **kwargs)


@FACTORIES.register("dm")
@FACTORIES.register("ova-dm")
class DistanceBased(LayerFactory):
    """Negative distances as logits (Padhy et al., 2020). The two methods differ in their likelihood."""

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        return distance.DistanceLogits(units, **kwargs)
