"""Recalibration by one number, chosen to minimise the NLL of held-out rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._config import register
from bayesian_layers._inputs.sources import Data
from bayesian_layers._inputs.weights import spread
from bayesian_layers._progress import progress
from bayesian_layers.calibration._attaching import attach_fitted, replacing
from bayesian_layers.calibration._logits import as_logits, pooled
from bayesian_layers.likelihoods import Bernoulli
from bayesian_layers.likelihoods.stretched import stretched
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import HeldOut, held_out
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.predictive import Parameters, Predictive, Stage

_ENOUGH_MISTAKES = 5
_CHANCE_GAIN = 3.0  # In the rows' summed NLL. A calibrated model gains more on one set of rows in seventy.
_MASK_RATIO = 1e3  # A margin of this many times the small ones comes from a mask.
_LARGEST_LOG = math.log(np.finfo(np.float32).max) / 2  # Of a factor whose square float32 can hold.
_REACH = 6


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
    fitted_by = "`bl.calibration.fit_temperature`"

    def __post_init__(self) -> None:
        require_positive(temperature=self.temperature)

    def adjust(self, predictive: Predictive) -> Predictive:
        if not predictive.likelihood.is_classification:
            raise ValueError("A temperature is for classes. For regression use `fit_variance_scale`.")
        predictive = as_logits(predictive)
        logits = predictive.parameters
        if self.average:
            logits = logits._replace(marginals=pooled(predictive)[:, None])
        tempered = logits.map(lambda values: values / self.temperature)
        return predictive.with_parameters(tempered._replace(latent_variance=logits.latent_variance))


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
    fitted_by = "`bl.calibration.fit_variance_scale`"

    def __post_init__(self) -> None:
        require_positive(factor=self.factor)

    def adjust(self, predictive: Predictive) -> Predictive:
        return widened(predictive, self.factor)


def widened(predictive: Predictive, factor: Any) -> Predictive:
    """A regression's predictive with its variance multiplied by a number, or by one for each row."""
    likelihood, mean = predictive.likelihood, predictive.mean[:, None]

    def like(values: tf.Tensor) -> Any:
        return spread(factor, len(values.shape)) if tf.is_tensor(factor) else factor

    wider, widen = likelihood.widened(like(mean)) or stretched(likelihood, like(mean))
    *parts, latent = predictive.parameters
    parameters = Parameters(*parts).map(lambda part: widen(part, mean))
    parameters = parameters._replace(latent_variance=None if latent is None else like(latent) * latent)
    return Predictive(wider, parameters, mask=predictive.mask)


@takes_estimator
@progress("Calibrating")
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

    It attaches the `Temperature` that minimises the NLL of the given rows. Where chance could explain the
    gain, the temperature stays near 1.

    ```python
    bl.calibration.fit_temperature(model, x_val, y_val)
    probabilities = model.predict(x_test)["mean"]  # Now calibrated.
    ```

    Do this before fitting conformal sets or decision thresholds: it removes them, with a warning.

    With fewer than five mistakes the labels are softened, as in Platt scaling. Beyond 128 MB of draws, a
    random share of the rows or pixels is used. Under DUQ and one-vs-all, `confidence` is a raw score, which
    the temperature leaves alone.

    Args:
        model: a trained `BayesianModel` or estimator.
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
        with replacing(model, Temperature, name):
            return best_temperature(held_out(model, data, batch_size, name), average=average)

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda one: one.is_classification)


@takes_estimator
@progress("Calibrating")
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
        model: a trained `BayesianModel` or estimator.
        x: held-out inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        batch_size: how many rows to predict at a time. It does not change the result.
        sample_weight: as in `fit`. Masked and ignored targets are left out.
        output: for a model with several outputs, the one to calibrate. By default, each regression.

    Returns:
        The stage. For several outputs, a dict of stages by name.
    """

    def make(stretch: float) -> VarianceScale:
        return VarianceScale(stretch**2)

    def fit(data: Data, name: str) -> VarianceScale:
        with replacing(model, VarianceScale, name):
            rows = held_out(model, data, batch_size, name)
            return make(math.exp(_minimum(functools.partial(_nll, make, rows))))

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda one: not one.is_classification)


@refit.register
def _(stage: Temperature, model: BayesianModel, rows: NewRows) -> None:
    fit_temperature(model, rows.validation, average=stage.average, output=stage.output)


@refit.register
def _(stage: VarianceScale, model: BayesianModel, rows: NewRows) -> None:
    fit_variance_scale(model, rows.validation, output=stage.output)


def best_temperature(rows: HeldOut, *, average: bool = False) -> Temperature:
    """The temperature of lowest NLL, as far as the rows show it to be better than 1."""

    def make(temperature: float) -> Temperature:
        return Temperature(temperature, average)

    rows = _without_masked_entries(rows, _margins(make(1.0).adjust(rows.predictive), rows.targets))
    weight = rows.weight.numpy().astype(float).reshape(len(rows.weight), -1)
    doubt, logits = _doubt(rows), make(1.0).adjust(rows.predictive)

    def softened_nll(log_temperature: float) -> float:
        # -(1 - doubt) log p - doubt log(1 - p). A masked class has no part in 1 - p, so it gets no doubt.
        tempered = make(math.exp(log_temperature)).adjust(rows.predictive)
        if not doubt:
            return rows.nll(tempered)
        weighted = _margins(tempered, rows.targets)[weight > 0] @ weight[weight > 0]
        return rows.nll(tempered) + doubt * weighted / len(weight)

    best = _minimum(softened_nll, math.log(_small_gap(logits)))
    by_row = weight.max(1)
    effective_rows = by_row.sum() ** 2 / np.sum(by_row**2)
    gain = (_nll(make, rows, 0.0) - _nll(make, rows, best)) / by_row.mean() * effective_rows
    belief = scipy.special.expit(gain - _CHANCE_GAIN) if gain > 0 else 0.0
    ratio = (1 - belief) + belief * math.exp(-abs(best))
    return make(float(ratio if best < 0 else 1 / ratio))


def _small_gap(predictive: Predictive) -> float:
    """A small gap between a draw's two largest logits. The search for a temperature starts at this size."""
    logits = predictive.parameters.components
    if not isinstance(predictive.likelihood, Bernoulli):
        logits = tf.subtract(*tf.unstack(tf.math.top_k(logits, 2).values, axis=-1))
    gaps = np.abs(logits.numpy())
    gaps = gaps[np.isfinite(gaps) & (gaps > 0)]
    return float(np.quantile(gaps, 0.1)) if gaps.size else 1.0


def _margins(predictive: Predictive, targets: tf.Tensor) -> np.ndarray:
    """log p - log(1 - p) of each label under the model average, `[rows, labels]`."""
    logits, labels = np.asarray(pooled(predictive), np.float64), targets.numpy()
    if isinstance(predictive.likelihood, Bernoulli):
        return np.where(labels >= 0.5, logits, -logits).reshape(len(labels), -1)
    is_label = np.arange(labels.shape[-1]) == labels.argmax(-1)[..., None]
    own, others = (
        scipy.special.logsumexp(np.where(part, logits, -np.inf), -1) for part in (is_label, ~is_label)
    )
    return (own - others).reshape(len(labels), -1)


def _without_masked_entries(rows: HeldOut, margins: np.ndarray) -> HeldOut:
    """Leaves out the labels that a mask such as -1e9 rules in or out, since no temperature bears on them."""
    sizes, weight = np.abs(margins).reshape(rows.weight.shape), rows.weight.numpy()
    usual = sizes[np.isfinite(sizes) & (sizes > 0) & (weight > 0)]
    if not usual.size:
        return rows
    weight = np.where(sizes <= _MASK_RATIO * max(np.quantile(usual, 0.1), 1), weight, 0)
    kept = weight.reshape(len(weight), -1).any(1)
    if kept.all():
        return rows._replace(weight=tf.constant(weight))
    return HeldOut(rows.predictive[kept], rows.targets[kept], tf.constant(weight[kept]))


def _doubt(rows: HeldOut) -> float:
    """How much to soften the labels, where the rows hold few mistakes (Platt, 1999).

    With none the best temperature is 0, and with one or two near misses it is not much more.
    """
    predictive, targets, weight = rows
    labels = predictive.likelihood.class_probabilities(targets).numpy()
    chosen = tf.argmax(predictive.class_probabilities, -1).numpy()[..., None]
    mistakes = np.sum((np.take_along_axis(labels, chosen, -1)[..., 0] < 1) & (weight.numpy() > 0))
    return max(float(1 - mistakes / _ENOUGH_MISTAKES), 0.0) / (len(targets) + 2)


def lowest_nll_factor(
    make: Callable[[float], Stage], rows: HeldOut, log_bounds: tuple[float, float], tolerance: float
) -> float:
    """The factor whose stage, `make(factor)`, gives the rows the lowest NLL. It searches the logarithm."""
    nll = functools.partial(_nll, make, rows)
    found = scipy.optimize.minimize_scalar(nll, bounds=log_bounds, options={"xatol": tolerance})
    return math.exp(found.x) if found.fun < nll(0.0) else 1.0  # A mixture's NLL has several minima.


def _nll(make: Callable[[float], Stage], rows: HeldOut, log_factor: float) -> float:
    return rows.nll(make(math.exp(log_factor)).adjust(rows.predictive))


def _minimum(nll: Callable[[float], float], guess: float = 0.0) -> float:
    """The logarithm of a factor at which `nll` is lowest, anywhere that float32 can hold the factor."""

    @functools.cache
    def rank(point: int) -> tuple[float, int]:
        value = nll(point) if abs(point) < _LARGEST_LOG else math.inf
        return value if math.isfinite(value) else math.inf, abs(point)

    # A mixture's NLL is flat towards both ends, so a coarse grid brackets the minimum first. The grid moves
    # on for as long as its best point is not its centre.
    centre, nearest = None, round(guess)
    while nearest != centre:
        centre, nearest = nearest, min(range(nearest - _REACH, nearest + _REACH + 1), key=rank)
    return scipy.optimize.minimize_scalar(nll, bounds=(nearest - 1, nearest + 1), options={"xatol": 1e-4}).x
