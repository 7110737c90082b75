"""Out-of-distribution scores from a variational autoencoder. They need no labels.

The model is a `BayesianModel` with one or more `LatentGaussian` layers, trained to predict its own input.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.layers.latent import ImportanceWeights, LatentGaussian
from bayesian_layers.likelihoods import Gaussian, Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import reader_of, require_fitted, require_one_output
from bayesian_layers.model.held_out import input_batches
from bayesian_layers.model.outputs import checked_output, output_mask


class NegativeLogDensity:
    """An OOD score from a variational autoencoder: -log p(x) in nats. It needs no labels.

    The density is estimated by importance sampling from the encoder (Burda et al., 2016):

        p(x) ≈ the mean over draws of p(x | z) p(z) / q(z | x),    z ~ q(z | x)

    With one draw it averages to the negative ELBO, and more draws bring it down towards the exact value.
    Inputs that are simpler than the training data can score lower than that data (Nalisnick et al., 2019a).
    `LikelihoodRatio` and `Typicality` address that.

    Args:
        model: a `BayesianModel` with a `bl.LatentGaussian` layer, trained to predict its own input.
        samples: the number of draws; by default the model's.
        batch_size: how many rows to predict at a time. It does not change the result.
    """

    def __init__(
        self, model: BayesianModel, *, samples: int | None = None, batch_size: int | None = None
    ) -> None:
        require_one_output(model, "a score from an autoencoder")
        require_count(samples=samples, batch_size=batch_size)
        self._model, self._batch_size = model, batch_size
        networks = [_LogWeight(network, model.likelihood) for network in networks_of(model.network)]
        self._weights = BayesianModel(
            networks, Gaussian(1.0), samples=samples or model.samples, seed=model.seed or 0, mc_dropout=False
        )

    def __call__(self, x: Any) -> np.ndarray:
        return np.concatenate(list(self._scores(x)))

    def _scores(self, x: Any) -> Iterator[np.ndarray]:
        self._check_model()
        for inputs in input_batches(self._model, x, self._batch_size):
            if not tf.is_tensor(inputs):
                raise ValueError("Expected an autoencoder with one input. Received one with several.")
            reader_of(self._model).read(inputs, inputs)  # Refuses values that the likelihood cannot give.
            log_weights = self._weights.predictive(inputs).draws.numpy()[..., 0].astype(np.float64)
            yield np.log(log_weights.shape[1]) - special.logsumexp(log_weights, 1)

    def _check_model(self) -> None:
        require_fitted(self._model)
        if not all(layer.stochastic for layer in layers_of(self._model.network, LatentGaussian)):
            raise ValueError(
                "Expected random codes, but their noise is off. Call `bl.set_stochastic(model, True)`."
            )


class LikelihoodRatio:
    """An OOD score from two autoencoders: log p_background(x) - log p(x) (Ren et al., 2019).

    What is easy for any model to predict, such as a blank background, cancels.

    Args:
        model: an autoencoder, as in `NegativeLogDensity`.
        background: a second autoencoder, trained on the same rows with a share of their entries replaced by
            random values. It learns their general statistics, but less of their structure.
        samples: the number of draws for each of the two; by default each model's own.
        batch_size: how many rows to predict at a time. It does not change the result.
    """

    def __init__(
        self,
        model: BayesianModel,
        background: BayesianModel,
        *,
        samples: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._model, self._batch_size = model, batch_size
        self._own, self._background = (
            NegativeLogDensity(one, samples=samples, batch_size=batch_size) for one in (model, background)
        )

    def __call__(self, x: Any) -> np.ndarray:
        batches = input_batches(self._model, x, self._batch_size)
        return np.concatenate([self._own(inputs) - self._background(inputs) for inputs in batches])


class Typicality:
    """An OOD score from an autoencoder that flags rows that are too likely, as well as too unlikely.

    The score is |-log p(x) - H|, where H is the mean of -log p over the training rows (Nalisnick et al.,
    2019b).

    Args:
        model: an autoencoder, as in `NegativeLogDensity`.
        x: training inputs, as arrays or a data set.
        samples: the number of draws; by default the model's.
        batch_size: how many rows to predict at a time. It does not change the result.

    Attributes:
        entropy: H.
    """

    def __init__(
        self, model: BayesianModel, x: Any, *, samples: int | None = None, batch_size: int | None = None
    ) -> None:
        self._density = NegativeLogDensity(model, samples=samples, batch_size=batch_size)
        self.entropy = float(self._density(x).mean())

    def __call__(self, x: Any, *, group_size: int = 1) -> np.ndarray:
        """Returns the score of each row, or of each group of rows.

        Args:
            x: the inputs, as arrays or a data set.
            group_size: score each run of this many rows together, from the mean of their -log p.
        """
        require_count(group_size=group_size)
        values = self._density(x)
        if len(values) % group_size:
            raise ValueError(f"Expected a multiple of group_size={group_size} rows. Received: {len(values)}")
        return np.abs(values.reshape(-1, group_size).mean(1) - self.entropy)


class _LogWeight(keras.Layer):
    """x → log p(x | z) + log p(z) - log q(z | x) for one draw of z, as `[rows, 1]`."""

    def __init__(self, network: keras.Layer, likelihood: Likelihood) -> None:
        super().__init__(autocast=False, dtype="float32", name="log_weight")
        self.network, self.likelihood = network, likelihood

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], 1

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        with ImportanceWeights().active() as codes:
            returned = self.network(inputs, training=False)
        if not codes.log_weights:
            raise ValueError(
                "Expected a variational autoencoder: a network with a `bl.LatentGaussian` layer, trained to "
                "predict its own input. For other models use `Mahalanobis`."
            )
        parameters = self.likelihood.parameters(checked_output(returned, self.likelihood)[:, None])
        mask = output_mask(returned)
        weight = None if mask is None else tf.cast(mask, tf.float32)
        return (self.likelihood.mixture_log_prob(parameters, inputs, weight) + sum(codes.log_weights))[
            :, None
        ]
