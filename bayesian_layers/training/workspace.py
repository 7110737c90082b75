"""Where a method is trained: on which devices, with what shown, and with what kept."""

import dataclasses
import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from bayesian_layers.model import BayesianModel


@dataclasses.dataclass(kw_only=True)
class Workspace:
    """Keeps nothing. The command's subclass keeps checkpoints and models in the run's folder.

    Attributes:
        strategy: the caller of `train` enters its scope.
        quiet_seconds: nothing is shown until training has taken this long.
    """

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)
    quiet_seconds: float = math.inf

    def saved(self, method: str) -> BayesianModel | None:
        """The model of `method` on the same data, if one has been kept."""
        return None

    def resume(
        self, fit_name: str, callbacks: Sequence[keras.callbacks.Callback], epochs: int
    ) -> tuple[list[keras.callbacks.Callback], int]:
        """The callbacks to put after those of one `fit`, and the epoch at which it starts."""
        return [], 0

    def advice_on_divergence(self) -> str:
        return "Try a lower `learning_rate`, and look for extreme values in the data."
