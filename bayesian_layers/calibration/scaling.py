"""Recalibration by one number, chosen to minimise the NLL of held-out rows."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._config import register
from bayesian_layers._inputs.sources import Data
from bayesian_layers.calibration._attaching import attach_fitted
from bayesian_layers.likelihoods import Bernoulli, Categorical, HeteroscedasticCategorical
from bayesian_layers.likelihoods.base import log_mean_exp
from bayesian_layers.likelihoods.stretched import stretched
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import HeldOut, held_out
from bayesian_layers.predictive import Parameters, Predictive, Stage, Threshold

_WIDEST = 1e4  # A factor is sought between this and its inverse.
_ENOUGH_MISTAKES = 5


def has_logits(predictive: Predictive) -> bool:
    """Whether the parameters are plain logits, not scores that carry a distance."""
    return type(predictive.likelihood) in (Categorical, HeteroscedasticCategorical, Bernoulli)


@register
@dataclasses.dataclass(eq=False)
class Temperature(Stage):
    """Divides logits by `temperature` (Guo et al., 2017), which keeps each draw's top class.

    With `average`, the draws are pooled first, p = softmax(log(mean p) / T) (Rahaman and Thiery, 2021), which
    keeps the top class of the model average. `draws` are still tempered one by one.
    """

    temperature: float
    average: bool = False

    def __post_init__(self) -> None:
        require_positive(temperature=self.temperature)

    def adjust(self, predictive: Predictive) -> Predictive:
        if not predictive.likelihood.is_classification:
            raise ValueError("A temperature is for classes. For regression use `fit_variance_scale`.")
        if not has_logits(predictive):
            predictive = _WithRawScores(predictive)
        logits = predictive.parameters
        if self.average:
            logits = logits._replace(marginals=_pooled(predictive)[:, None])
        tempered = logits.map(lambda values: values / self.temperature)
        return predictive.with_parameters(tempered._replace(latent_variance=logits.latent_variance))


def _pooled(predictive: Predictive) -> tf.Tensor:
    """The logits of the model average."""
    logits = predictive.parameters.components
    if isinstance(predictive.likelihood, Bernoulli):
        return log_mean_exp(tf.math.log_sigmoid(logits)) - log_mean_exp(tf.math.log_sigmoid(-logits))
    return log_mean_exp(tf.nn.log_softmax(logits))


class _WithRawScores(Predictive):
    """Another class likelihood's predictive, as logits. `confidence` stays the raw score."""

    def __init__(self, raw: Predictive) -> None:
        def logits(parameters: tf.Tensor | None) -> tf.Tensor | None:
            if parameters is None:
                return None
            probabilities = raw.likelihood.class_probabilities(raw.likelihood.mean(parameters))
            return tf.math.log(tf.maximum(probabilities, np.finfo(np.float32).tiny))

        *parts, latent_variance = raw.parameters
        ignoring = {name: getattr(raw.likelihood, name, None) for name in ("ignore_class", "ignore_nan")}
        parameters = Parameters(*map(logits, parts))._replace(latent_variance=latent_variance)
        super().__init__(Categorical(**ignoring), parameters, mask=raw.mask)
        self._raw = raw

    @property
    def confidence(self) -> tf.Tensor:
        return self._raw.confidence

    def __getitem__(self, rows: Any) -> Predictive:
        chosen: Any = super().__getitem__(rows)
        chosen._raw = self._raw[rows]
        return chosen


@register
@dataclasses.dataclass(eq=False)
class VarianceScale(Stage):
    """Multiplies the variance, and each of its two parts, by `factor` (Levi et al., 2022).

    The mixture is stretched about its mean, which stays; the draws and the noise stretch with it. Counts
    and amounts stay above zero, so for them the epistemic part grows only about as much. A count's variance
    never falls below its mean, and a Poisson becomes a negative binomial.
    """

    factor: float

    def __post_init__(self) -> None:
        require_positive(factor=self.factor)

    def adjust(self, predictive: Predictive) -> Predictive:
        likelihood, mean = predictive.likelihood, predictive.mean[:, None]
        wider, widen = likelihood.widened(self.factor) or stretched(likelihood, self.factor)
        *parts, latent = predictive.parameters
        widened = Parameters(*parts).map(lambda part: widen(part, mean))
        widened = widened._replace(latent_variance=None if latent is None else self.factor * latent)
        return Predictive(wider, widened, mask=predictive.mask)


def fit_temperature(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    average: bool = False,
    batch_size: int | None = None,
    sample_weight: Any = None,
    output: str | None = None,
) -> Any:
    """Fits a `Temperature` on rows that the model was not trained on, attaches it, and returns it.

    Args:
        sample_weight: as in `fit`. Masked and ignored targets are left out.
        output: for a model with several outputs, the one to recalibrate. By default it is each that has
            classes, and the result is a dict by their names.
    """

    def fit(data: Data, name: str) -> Temperature:
        with _replacing(model, Temperature, name):
            rows = held_out(model, data, batch_size, name)
            if rows.predictive.likelihood.is_classification:
                rows = rows._replace(targets=_with_some_doubt(rows))
            return _best(lambda value: Temperature(value, average), rows)

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda one: one.is_classification)


def fit_variance_scale(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    sample_weight: Any = None,
    output: str | None = None,
) -> Any:
    """Fits a `VarianceScale` on rows that the model was not trained on, attaches it, and returns it.

    The arguments are those of `fit_temperature`. Of several outputs, by default each regression is scaled.
    """

    def fit(data: Data, name: str) -> VarianceScale:
        with _replacing(model, VarianceScale, name):
            return _best(lambda value: VarianceScale(value**2), held_out(model, data, batch_size, name))

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda one: not one.is_classification)


def _with_some_doubt(rows: HeldOut) -> tf.Tensor:
    """Softens the labels where the rows hold few mistakes (Platt, 1999).

    With none the best temperature is 0, and with one or two near misses it is not much more.
    """
    predictive, targets, weight = rows
    labels = predictive.likelihood.class_probabilities(targets).numpy()
    chosen = tf.argmax(predictive.class_probabilities, -1).numpy()[..., None]
    mistakes = np.sum((np.take_along_axis(labels, chosen, -1)[..., 0] < 1) & (weight.numpy() > 0))
    if mistakes >= _ENOUGH_MISTAKES:
        return targets
    doubt, classes = float(1 - mistakes / _ENOUGH_MISTAKES) / (len(targets) + 2), labels.shape[-1]
    return targets * (1 - doubt) + (1 - targets) * doubt / (classes - 1)


def lowest_nll_factor(
    make: Callable[[float], Stage], rows: HeldOut, log_bounds: tuple[float, float], tolerance: float
) -> float:
    """The factor whose stage, `make(factor)`, gives the rows the lowest NLL. It searches the logarithm."""
    nll = functools.partial(_nll, make, rows)
    return math.exp(scipy.optimize.minimize_scalar(nll, bounds=log_bounds, options={"xatol": tolerance}).x)


def _nll(make: Callable[[float], Stage], rows: HeldOut, log_factor: float) -> float:
    return rows.nll(make(math.exp(log_factor)).adjust(rows.predictive))


def _best(make: Callable[[float], Any], rows: HeldOut) -> Any:
    # A mixture's NLL is flat towards both ends, so a coarse grid brackets the minimum first.
    grid = np.linspace(-math.log(_WIDEST), math.log(_WIDEST), 19)
    nearest = int(np.argmin([_nll(make, rows, point) for point in grid]))
    bounds = grid[max(nearest - 1, 0)], grid[min(nearest + 1, len(grid) - 1)]
    return make(lowest_nll_factor(make, rows, bounds, 1e-4))


@contextlib.contextmanager
def _replacing(model: BayesianModel, kind: type[Stage], name: str) -> Iterator[None]:
    """Takes off an output's stages that a new one of this kind voids, and puts them back on failure."""
    before = model.stages
    model.detach(kind, output=name or None)
    model.detach(Threshold, output=name or None)
    try:
        yield
    except BaseException:
        for stage in before:
            model.attach(stage)
        raise
    if void := [type(s).__name__ for s in before if isinstance(s, Threshold) and s not in model.stages]:
        warnings.warn(f"Recalibration removed {void}, whose rates no longer hold. Fit again.", stacklevel=6)
