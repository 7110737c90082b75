"""KL annealing."""

from typing import Any

import keras
import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import DeepEnsemble


class KLAnnealing(keras.callbacks.Callback):
    """A callback that raises the weight of the KL term linearly from 0 to 1 at the start of training.

    Use it when a variational network underfits because the prior dominates the first epochs.

    ```python
    model.fit(x, y, epochs=20, callbacks=[bl.KLAnnealing(epochs=5)])
    ```

    The weight follows the epoch number or the optimizer's step count, so a resumed run continues the ramp. It
    is 1 in validation, so that epochs can be compared, and after `fit`. Each epoch's logs get `kl_weight`,
    `nll` and `kl` (KL / N, before the weight). For a network outside a `BayesianModel`, `nll` is the rest of
    the loss, including other regularizers.

    Args:
        epochs: the length of the ramp in epochs.
        steps: its length in optimizer steps. Give either this or `epochs`.
    """

    def __init__(self, epochs: int | None = None, *, steps: int | None = None) -> None:
        super().__init__()
        if (epochs is None) == (steps is None):
            raise ValueError(f"Expected one of `epochs` and `steps`. Received: {epochs=}, {steps=}")
        require_count(epochs=epochs, steps=steps)
        self.epochs, self.steps = epochs or 0, steps or 0
        self._weight = self._trained_weight = -1.0

    def _set(self, weight: float) -> None:
        if weight != self._weight:
            self._weight = weight
            for layer in self._layers:
                layer.kl_scale.annealing.assign(weight)

    def on_train_begin(self, logs: Any = None) -> None:
        self._weight = -1.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._layers = layers_of(self.model, VariationalLayer)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.steps:
            progress = (int(self.model.optimizer.iterations.numpy()) + 1) / self.steps
        else:
            per_epoch = self.params.get("steps")
            progress = (self._epoch + ((batch + 1) / per_epoch if per_epoch else 1)) / self.epochs
        self._trained_weight = min(progress, 1.0)
        self._set(self._trained_weight)

    def on_test_begin(self, logs: Any = None) -> None:
        self._layers = layers_of(self.model, VariationalLayer)
        self._set(1.0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["kl_weight"] = self._trained_weight
        if "kl" not in logs:
            counters = [layer.row_counter for layer in self._layers]
            means = [counter.kl_sums.numpy() / max(counter.rows.numpy(), 1) for counter in counters]
            members = len(self.model.members) if isinstance(self.model, DeepEnsemble) else 1
            plain, weighted = sum(means, np.zeros(2)) / members
            logs.update(kl=float(plain), nll=float(logs["loss"] - weighted))

    def on_train_end(self, logs: Any = None) -> None:
        self._layers = layers_of(self.model, VariationalLayer)
        self._set(1.0)
