"""Out-of-distribution scores from a model's predictions. All are higher for rows unlike the training data."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._inputs.weights import spread
from bayesian_layers.calibration.scaling import Temperature
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import is_random, require_one_output
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import input_batches
from bayesian_layers.model.uncertainty_scores import NEED_DRAWS, uncertainty_scores
from bayesian_layers.predictive import Predictive


def ood_scores(predictive: Predictive) -> dict[str, np.ndarray]:
    """Returns the out-of-distribution scores that need only a model's predictions, by name.

    Each is `[rows]`, averaged over a row's outputs, and higher for rows unlike the training data.

    | Name | Value | Given for |
    |---|---|---|
    | `confidence` | 1 - confidence | classes |
    | `entropy`, `mutual_information` | as in `Predictive` | classes; the latter with several draws |
    | `energy` | -logsumexp(logits) (Liu et al., 2020) | the categorical likelihood |
    | `dempster_shafer` | K / (K + sum exp(logits)) (Sensoy et al., 2018) | the categorical likelihood |
    | `variance`, `epistemic_variance` | as in `Predictive` | regression; the latter with several draws |
    | `gp_variance` | the variance of a GP head's outputs | networks that end in one |

    Args:
        predictive: a `Predictive`, from `model.predictive(x)`.
    """
    has_draws = predictive.parameters.draws.shape[1] > 1
    return {
        name: _for_each_row(score(), predictive.mask)
        for name, score in uncertainty_scores(predictive).items()
        if has_draws or name not in NEED_DRAWS
    }


def _for_each_row(values: tf.Tensor, mask: tf.Tensor | None = None) -> np.ndarray:
    counted = True if mask is None else np.broadcast_to(spread(mask, len(values.shape)), values.shape)
    return values.numpy().mean(tuple(range(1, len(values.shape))), where=counted)


class ODIN:
    """An OOD score for a classifier: its uncertainty after a small step that raises its confidence.

    The score is 1 - max p(x + epsilon · sign(∇ₓ log max p(x))), at a high temperature (Liang et al., 2018).
    Only floating-point inputs are moved.

    Args:
        model: a trained `BayesianModel` or estimator for classes.
        temperature: divides the logits.
        epsilon: the size of the step, in the inputs' units. The paper's 0.0014 is for pixels from 0 to 1.
        samples: the number of draws.
        batch_size: how many rows to predict at a time. It does not change the result.
    """

    @takes_estimator
    def __init__(
        self,
        model: BayesianModel,
        *,
        temperature: float = 1000.0,
        epsilon: float = 0.0014,
        samples: int = 4,
        batch_size: int | None = None,
    ) -> None:
        require_one_output(model, "`ODIN`")
        require_positive(epsilon=epsilon or None)
        if not model.likelihood.is_classification:
            raise ValueError("ODIN is for classes. For regression use the variance, or Mahalanobis.")
        self._model, self._stage, self._epsilon = model, Temperature(temperature), epsilon
        # Asking a plain network for several draws would turn its dropout on.
        self._samples, self._batch_size = samples if is_random(model) else None, batch_size
        self._traces: dict[Any, Any] = {}

    def _top(self, inputs: Any) -> tf.Tensor:
        predictive = self._stage.adjust(self._model.predictive(inputs, samples=self._samples))
        return tf.reduce_max(predictive.class_probabilities, -1)

    def _score(self, inputs: Any) -> tf.Tensor:
        parts = tf.nest.flatten(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(movable := {i: part for i, part in enumerate(parts) if part.dtype.is_floating})
            objective = tf.math.log(self._top(inputs))
        gradients = tape.gradient(objective, movable) if movable else {}
        if not any(gradient is not None for gradient in gradients.values()):
            raise ValueError("ODIN needs a gradient for a floating-point input, and this network has none.")
        for i, gradient in gradients.items():
            if gradient is not None:  # A distance has no gradient at zero, nor has a missing value.
                parts[i] += self._epsilon * tf.where(tf.math.is_nan(gradient), 0.0, tf.sign(gradient))
        return 1 - self._top(tf.nest.pack_sequence_as(inputs, parts))

    def _traced(self, inputs: Any) -> Any:
        specs = tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in tf.nest.flatten(inputs))
        if specs not in self._traces:
            # Called eagerly, the model checks that its posterior is fitted.
            self._model.predictive(tf.nest.map_structure(lambda part: part[:1], inputs))
            function = tf.function(self._score, autograph=False)
            self._traces[specs] = function.get_concrete_function(tf.nest.pack_sequence_as(inputs, specs))
        return self._traces[specs]

    @takes_estimator
    def __call__(self, x: Any) -> np.ndarray:
        batches = input_batches(self._model, x, self._batch_size)
        return np.concatenate([_for_each_row(self._traced(inputs)(inputs)) for inputs in batches])
