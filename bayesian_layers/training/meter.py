"""Compares a model's answers with and without some knowledge, and finds what would make up for it."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from bayesian_layers._compat.private import layers_of
from bayesian_layers.calibration.scaling import Temperature
from bayesian_layers.data.rows import Features
from bayesian_layers.likelihoods import Bernoulli
from bayesian_layers.likelihoods.positive import LogLinked, LogNormal, LogNormalByMean
from bayesian_layers.model import BayesianModel
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.softening import bisect, logarithm, softening, softening_and_shift
from bayesian_layers.training.trial import Held

_LEVEL = 0.9
_Z = float(special.ndtri((1 + _LEVEL) / 2))
_GAMMA_MARGIN = 1.2
BATCH_SIZE = 2048


class Answers(NamedTuple):
    """Each `[..., rows, targets]`, on the scale of `Likelihood.blurred`. For classes, only probabilities."""

    location: np.ndarray
    variance: np.ndarray

    def take(self, index: Any) -> "Answers":
        return Answers(self.location[index], self.variance[index])


def temperature_of(model: BayesianModel) -> float:
    return float(np.prod([stage.temperature for stage in model.stages if isinstance(stage, Temperature)]))


class Meter:
    """Reads a model's answers, and the shift and the variance that would make up for a loss of knowledge."""

    def __init__(self, model: BayesianModel) -> None:
        self._model, self._likelihood = model, model.likelihood
        self._is_logarithmic = isinstance(model.likelihood, LogLinked)
        is_log_normal = isinstance(model.likelihood, LogNormal | LogNormalByMean)
        is_log_normal |= getattr(model.likelihood, "amounts", None) == "log-normal"
        self._is_like_gamma = self._is_logarithmic and not is_log_normal
        # In a logarithm, a greater variance would pile the distribution up at zero.
        self.largest_change = 1.0 if self._is_logarithmic else np.inf
        # Shifts and priors of logits are kept as they are before the temperature.
        self._temperature, layers = temperature_of(model), layers_of(model.network, ColumnCodes)
        prior = np.array([list(layer.prior) for layer in layers[:1]]) / self._temperature
        self._has_prior, self._has_labels = bool(prior.size), isinstance(model.likelihood, Bernoulli)
        prior = np.stack([0 * prior[0], prior[0]], -1) if self._has_labels and prior.size else prior
        self._prior = prior if prior.size else np.zeros(1)
        df = getattr(model.likelihood, "df", None) or 0
        # For its variance, a Student-t's interval is narrower than a Normal's.
        self._z = stats.t.ppf((1 + _LEVEL) / 2, df) * np.sqrt(1 - 2 / df) if df >= 4 else _Z

    def answers(self, x: Features) -> Answers:
        found = self._model.predictive(x, batch_size=BATCH_SIZE).without_origin()
        mean, variance = np.asarray(found.mean, np.float64), np.asarray(found.variance, np.float64)
        if self._likelihood.is_classification:
            return Answers(self._probabilities(mean), variance)
        if self._is_logarithmic:
            mean = np.maximum(mean, 1e-30)
            return Answers(np.log(mean), np.log1p(variance / mean**2))
        return Answers(mean, variance)

    def _probabilities(self, mean: np.ndarray) -> np.ndarray:
        """`[rows, labels, classes]`."""
        found = np.asarray(self._likelihood.class_probabilities(np.float32(mean)), np.float64)
        return found.reshape(len(found), -1, found.shape[-1])

    def change(self, before: Answers, after: Answers) -> np.ndarray:
        """`[targets]`: the root of the variance that would make up for what moved all rows alike."""
        if self._likelihood.is_classification:  # By the mean-field rule, from the change of the log odds.
            moves = np.mean(logarithm(after.location) - logarithm(before.location), 0)
            return np.sqrt(np.pi / 8) * 2 * moves.std(-1)
        return np.abs(np.mean(after.location - before.location, 0))

    def cost_of_hiding(self, whole: Answers, hidden: Answers, periods: int) -> np.ndarray:
        """`[cases, 2, targets]`, from `hidden` answers for each case. The rows are in order of time."""
        if self._has_prior:
            variance, shift = softening_and_shift(hidden.location, whole.location, self._prior)
            shift = shift[..., 1] - shift[..., 0] if self._has_labels else shift[:, 0] - shift.mean(-1)
            return np.stack(np.broadcast_arrays(shift * self._temperature, variance), 1)
        if self._likelihood.is_classification:
            variance = softening(hidden.location, whole.location, self._prior)
            return np.stack([np.zeros_like(variance), variance], 1)
        moves = whole.location - hidden.location
        if self._is_logarithmic:
            shift = special.logsumexp(whole.location, 0) - special.logsumexp(hidden.location, 1)
            moves -= moves.mean(1, keepdims=True)
        else:
            shift = moves.mean(1)
            moves -= shift[:, None]
        # Where chance makes the zeros, the variance of a logarithm says little of the network's doubt.
        given = whole.variance if self._likelihood.support.closed else hidden.variance
        parts = (np.array_split(values, periods, -2) for values in (moves, whole.variance, given))
        return np.stack([shift, np.max(list(map(self._variance_for, *parts)), 0)], 1)

    def _variance_for(self, moves: np.ndarray, noise: np.ndarray, given: np.ndarray) -> np.ndarray:
        """What must be added to the `given` variance, for a target that has moved and has its own noise."""
        moment = np.mean(moves**2 + noise - given, -2)
        deviation, largest = np.sqrt(noise) + 1e-30, np.max(moves**2 + noise, -2)

        def is_short(added: np.ndarray) -> np.ndarray:
            reach = _Z * np.sqrt(given + np.square(added[..., None, :]))
            inside = special.ndtr((reach - moves) / deviation) - special.ndtr((-reach - moves) / deviation)
            return inside.mean(-2) < _LEVEL - 1e-6

        covering = bisect(is_short, 2 * np.sqrt(largest)) ** 2 * (_Z / self._z) ** 2
        if not self._is_like_gamma:
            return np.maximum(covering, moment)
        # Given a log-normal's great variance, a gamma would pile up at zero. So the factors' own is a bound.
        ratio = np.mean(np.exp(2 * moves), -2) / np.mean(np.exp(moves), -2) ** 2
        bound = (
            _GAMMA_MARGIN * np.log(ratio) + moves.mean(-2) ** 2 + np.maximum(np.mean(noise - given, -2), 0)
        )
        return np.clip(np.maximum(covering, moment), 0, np.maximum(bound, 0))

    def cost_of_trial(self, held: Held, x: Features) -> tuple[np.ndarray, float]:
        """The variance to add to the answers for `x`, and its size beside the variance of familiar rows."""
        y, whole = held.rows.y, self.answers(held.rows.x)
        if self._likelihood.is_classification:
            labels = np.eye(held.mean.shape[-1])[y] if y.ndim == 1 else y
            found, wanted = self._probabilities(held.mean), self._probabilities(labels)
            (added,) = softening(found[None], wanted, self._prior)
            return added, float(added.max())
        given = whole.variance if x is held.rows.x else self.answers(x).variance
        if self._is_logarithmic:  # A zero has no logarithm, so the final model stands in for the targets.
            least = np.exp(np.minimum(whole.location - 2, np.quantile(whole.location, 0.1, 0)))
            moves = whole.location - np.log(np.maximum(held.mean - self._likelihood.origin, least))
            added = self._variance_for(moves, whole.variance, whole.variance if y.min() == 0 else given)
        else:
            errors = y - held.mean
            added = np.maximum(np.quantile(np.square(errors / self._z) - given, _LEVEL, 0), 0)
        usual = np.median(whole.variance, 0)
        return added, float(np.max((added + np.median(given, 0)) / usual - 1))
