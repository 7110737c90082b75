"""SWA-Gaussian (Maddox et al. 2019)."""

from typing import Any

import numpy as np

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers.inference._batch_statistics import batch_norms, with_own_statistics
from bayesian_layers.inference._collector import Collector
from bayesian_layers.inference._posterior import posterior_from
from bayesian_layers.model import BayesianModel


class SWAG(Collector):
    """A callback that fits a Gaussian posterior to the weights that SGD visits (Maddox et al., 2019).

    Use it while training an already trained network further, at a constant learning rate.

    ```python
    plain = bl.BayesianModel(network, "categorical")
    plain.compile(keras.optimizers.SGD(0.05))
    swag = bl.inference.SWAG(thin=10)
    plain.fit(x, y, epochs=20, callbacks=[swag])
    posterior = swag.posterior(x)
    ```

    The mean and variance are those of all the snapshots, and D holds the last K snapshots' deviations from
    that mean:

        θ ~ N(mean, scale · (diag(variance) + D Dᵀ / (K - 1)))

    Args:
        burn_in: the number of steps before the first snapshot.
        thin: the number of steps between snapshots.
        rank: K. The callback holds K + 2 copies of the weights.
    """

    def __init__(self, *, burn_in: int = 0, thin: int = 50, rank: int = 20) -> None:
        super().__init__(burn_in=burn_in, thin=thin)
        require_count(rank=rank)
        if rank < 2:
            raise ValueError(f"Expected a `rank` of 2 or more. Received: {rank}")
        self.rank = rank

    def visit(self, weights: np.ndarray) -> None:
        # Welford's update: the mean of squares less the squared mean would cancel in float32.
        mean, squares, *recent = self._kept or [weights, np.zeros_like(weights)]
        new_mean = mean + (weights - mean) / (self._visits + 1)
        squares = squares + (weights - mean) * (weights - new_mean)
        self._kept = [new_mean, squares, *[*recent, weights][-self.rank :]]

    def posterior(
        self,
        x: Any = None,
        *,
        likelihood: Any = None,
        samples: int | None = None,
        scale: float = 0.5,
        seed: int = 0,
    ) -> BayesianModel:
        """Returns a `BayesianModel` that averages over stored draws from the Gaussian.

        Args:
            x: training inputs, from which each draw gets its batch-normalisation statistics. A network with
                batch normalisation needs them.
            likelihood: for a trained model that is not a `BayesianModel`; by default, that of its loss.
            samples: the number of draws to store; by default the trained model's `samples`.
            scale: multiplies the covariance.
            seed: fixes the draws.
        """
        require_count(samples=samples)
        require_positive(scale=scale)
        model = self._source(likelihood)
        if x is None and batch_norms(model.network):
            raise ValueError(
                "Each draw needs its own batch-normalisation statistics. Pass training inputs `x`."
            )
        mean, squares, *recent = self._kept
        count, normal = samples or model.samples, np.random.default_rng(seed).standard_normal
        diagonal = normal((count, len(mean)), np.float32) * np.sqrt(np.maximum(squares, 0) / self._visits)
        low_rank = normal((count, len(recent)), np.float32) @ (np.stack(recent) - mean)
        draws = self._samples(mean + scale**0.5 * (diagonal + low_rank / (len(recent) - 1) ** 0.5))
        # The noise stays the model's own, which validation rows may have set.
        learned = {id(weight): draws[id(weight)] for weight in model.network.trainable_weights}
        return posterior_from(model, with_own_statistics(model, learned, x))
