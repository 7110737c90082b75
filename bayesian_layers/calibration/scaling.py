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
    """The stage that `fit_temperature` attaches. It divides the logits by a number (Guo et al., 2017).

    Args:
        temperature: above 1 it makes the model less confident. Each draw keeps its top class.
        average: apply it after averaging the draws, p = softmax(log(mean p) / T), which keeps the top class
            of the average (Rahaman and Thiery, 2021). `Predictive.draws` are still scaled one by one.
        output: for a model with several outputs, the name of the one that this is for.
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
    """The stage that `fit_variance_scale` attaches. It multiplies the variance (Levi et al., 2022).

    The distribution is stretched about its mean, which stays the same. The aleatoric and epistemic parts both
    grow by the factor. Counts and amounts must stay above zero, so for them the epistemic part grows only
    approximately so. A count's variance never falls below its mean, and a Poisson becomes a negative
    binomial.

    Args:
        factor: multiplies the variance.
        output: for a model with several outputs, the name of the one that this is for.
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
    """Calibrates a classifier's probabilities by temperature scaling.

    It attaches the `Temperature` that minimises the NLL of the given rows.

    ```python
    bl.calibration.fit_temperature(model, x_val, y_val)
    probabilities = model.predict(x_test)["mean"]  # Now calibrated.
    ```

    Do this before fitting conformal sets or decision thresholds: it removes them, with a warning.

    Args:
        model: a trained `BayesianModel`.
        x: held-out inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        average: scale the average of the draws instead of each draw; see `Temperature`.
        batch_size: how many rows to predict at a time. It does not change the result.
        sample_weight: as in `fit`. Masked and ignored targets are left out.
        output: for a model with several outputs, the one to calibrate. By default, each that has classes.

    Returns:
        The stage. For several outputs, a dict of stages by name.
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
    """Calibrates a regression's error bars, by multiplying its variance by one factor.

    It attaches the `VarianceScale` that minimises the NLL of the given rows.

    ```python
    bl.calibration.fit_variance_scale(model, x_val, y_val)
    lower, upper = model.predictive(x_test).interval(0.9)
    ```

    Args:
        model: a trained `BayesianModel`.
        x: held-out inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        batch_size: how many rows to predict at a time. It does not change the result.
        sample_weight: as in `fit`. Masked and ignored targets are left out.
        output: for a model with several outputs, the one to calibrate. By default, each regression.

    Returns:
        The stage. For several outputs, a dict of stages by name.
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
