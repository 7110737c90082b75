"""Callbacks that record the weights during `fit`."""

from typing import Any

import keras
import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers.inference._batch_statistics import with_own_statistics
from bayesian_layers.inference._posterior import (
    Samples,
    as_bayesian,
    posterior_from,
    require_plain,
)
from bayesian_layers.inference._sgld import SGLD
from bayesian_layers.model import BayesianModel

State = dict[str, np.ndarray]


class Collector(keras.callbacks.Callback):
    """Visits the weights every `thin` steps after the first `burn_in`, by the optimizer's own count.

    `get_state` and `set_state` carry what it has seen through a checkpoint.
    """

    def __init__(self, *, burn_in: int, thin: int) -> None:
        super().__init__()
        require_count(thin=thin)
        if burn_in != 0:
            require_count(burn_in=burn_in)
        self.burn_in, self.thin = burn_in, thin
        self._visits, self._last_visit = 0, burn_in
        self._kept: list[np.ndarray] = []  # Flat copies of all the model's floating-point weights.

    def visit(self, weights: np.ndarray) -> None:
        raise NotImplementedError

    def _variables(self) -> list[keras.Variable]:
        return [weight for weight in self.model.weights if "float" in weight.dtype]

    def on_train_begin(self, logs: Any = None) -> None:
        require_plain(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        done = int(optimizer.iterations.numpy())
        exploring = isinstance(optimizer, SGLD) and not optimizer.is_sampling(done - 1)
        if done >= self._last_visit + self.thin and not exploring:
            self.visit(np.concatenate([np.ravel(v.numpy()) for v in self._variables()], dtype=np.float32))
            self._visits, self._last_visit = self._visits + 1, done

    def _source(self, likelihood: Any) -> BayesianModel:
        if self._visits < 2:
            raise ValueError(
                f"Expected two or more visits to the weights. Received: {self._visits}. Pass the callback to "
                f"`fit`, and train for more than burn_in + 2 · thin = {self.burn_in + 2 * self.thin} steps."
            )
        return as_bayesian(self.model, likelihood)

    def _samples(self, flat: np.ndarray) -> Samples:
        variables = self._variables()
        parts = np.split(flat, np.cumsum([np.prod(v.shape, dtype=int) for v in variables])[:-1], axis=1)
        return {id(v): part.reshape(len(flat), *v.shape) for v, part in zip(variables, parts, strict=True)}

    def get_state(self) -> State:
        """Returns what the callback has recorded, as a dict of arrays to keep in a checkpoint."""
        return {"counts": np.array([self._visits, self._last_visit]), "kept": np.array(self._kept)}

    def set_state(self, state: State) -> None:
        """Restores what the callback had recorded, to resume training.

        Args:
            state: the result of `get_state`.
        """
        self._visits, self._last_visit = map(int, state["counts"])
        self._kept = list(state["kept"])


class SampleCollector(Collector):
    """A callback that keeps the weights that `SGLD` or `CyclicalSGHMC` visit, as posterior samples.

    The samples are held in the host's memory. See `SGLD` for an example.

    Args:
        burn_in: the number of steps before the first sample.
        thin: the number of steps between samples.
        max_samples: the most samples to keep. Beyond this, every second one is dropped and the spacing
            doubles, so that those kept always span the whole run.
    """

    def __init__(self, *, burn_in: int = 0, thin: int = 100, max_samples: int = 32) -> None:
        super().__init__(burn_in=burn_in, thin=thin)
        require_count(max_samples=max_samples)
        self.max_samples = max_samples

    def visit(self, weights: np.ndarray) -> None:
        def spacing(visit: int) -> int:
            return 1 << (visit // self.max_samples).bit_length()

        if spacing(self._visits) > spacing(max(self._visits - 1, 0)):
            self._kept = self._kept[::2]
        if self._visits % spacing(self._visits) == 0:
            self._kept.append(weights)

    def posterior(self, x: Any = None, *, likelihood: Any = None) -> BayesianModel:
        """Returns a `BayesianModel` that averages over the samples.

        Args:
            x: training inputs, from which each sample's batch-normalisation statistics are computed anew.
                Without them, a sample has the moving averages of the step at which it was taken.
            likelihood: for a trained model that is not a `BayesianModel`; by default, that of its loss.
        """
        model, samples = self._source(likelihood), self._samples(np.stack(self._kept))
        return posterior_from(model, samples if x is None else with_own_statistics(model, samples, x))
