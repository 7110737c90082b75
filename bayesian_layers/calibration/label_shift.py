"""Corrects a classifier for new shares of its classes (Saerens et al., 2002; Alexandari et al., 2020)."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf
from scipy import special

from bayesian_layers._config import register
from bayesian_layers._inputs.batch import Batch, unpack
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.calibration._attaching import attach_fitted, replacing
from bayesian_layers.calibration._logits import as_logits, by_class, with_average
from bayesian_layers.calibration.scaling import Temperature, best_temperature
from bayesian_layers.likelihoods import Bernoulli
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.gathered import HeldOut, gathered
from bayesian_layers.model.held_out import batch_predictive, held_out, input_batches
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.predictive import Predictive, Stage

_BIAS_SPREADS = (0.1, 0.3, 1.0, 3.0)
_CONCENTRATIONS = np.geomspace(0.3, 3e4, 11)  # Of the new shares about the old, in rows.
_NO_CHANGE_ODDS = 3.0  # The prior log-odds that there is nothing to correct.
_LEAST_LOG = -200.0  # What a class that is ruled out counts as.
_MOST_ENTRIES = 2**19  # Of the probabilities that the shares are estimated from.


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class LabelShift(Stage):
    """The stage that `fit_label_shift` attaches. It gives softmax(log(p) / temperature + offsets).

    Args:
        temperature: calibrates the average of the draws.
        offsets: one for each class. They calibrate it, and weight it by its new share over its old.
        shares: the estimate of each class's share of the new rows. Under a Bernoulli likelihood, this and
            `offsets` have a pair for each label: no, then yes.
        output: for a model with several outputs, the name of the one that this is for.
    """

    temperature: float
    offsets: Any
    shares: Any
    fitted_by = "`bl.calibration.fit_label_shift`"

    def adjust(self, predictive: Predictive) -> Predictive:
        predictive, offsets = as_logits(predictive), tf.constant(np.array(self.offsets), tf.float32)
        is_pairs = isinstance(predictive.likelihood, Bernoulli)
        draws = predictive.parameters.draws / self.temperature
        draws += offsets[:, 1] - offsets[:, 0] if is_pairs else offsets
        return with_average(predictive, by_class(predictive) / self.temperature + offsets, draws)


@takes_estimator
@progress("Calibrating")
def fit_label_shift(
    model: BayesianModel,
    x: Any,
    *,
    reference: Any,
    batch_size: int | None = None,
    output: str | None = None,
) -> Any:
    """Corrects a classifier's probabilities for new rows in which the classes have other shares.

    ```python
    stage = bl.calibration.fit_label_shift(model, x_test, reference=(x_val, y_val))
    new_shares, probabilities = stage.shares, model.predict(x_test)["mean"]
    ```

    It needs no labels of the new rows, and assumes that each class looks as it did. The model is first
    calibrated on the reference rows, with a temperature and a bias for each class. The new shares then come
    from expectation-maximisation. Both stay as they were unless the rows show otherwise.

    Do this before fitting conformal sets or decision thresholds: it removes them, with a warning.

    Args:
        model: a trained `BayesianModel` or estimator for classes.
        x: the new inputs, as arrays or a data set.
        reference: `(x, y)` or a data set of labelled rows that the model was not trained on.
        batch_size: how many rows to predict at a time. It does not change the result.
        output: for a model with several outputs, the one to correct. By default, each that has classes.

    Returns:
        The `LabelShift` stage. For several outputs, a dict of stages by name.
    """

    def fit(data: Data, name: str) -> LabelShift:
        with replacing(model, LabelShift, name):
            known = held_out(model, data, batch_size, name)
            if not known.predictive.likelihood.is_classification:
                raise ValueError("Label shift is for classes, and this model is a regression.")
            return _fitted(known, gathered(_with_own_answers(model, x, batch_size, name)))

    rows = unpack(tuple(reference) if isinstance(reference, list) else reference)[:3]
    return attach_fitted(model, fit, rows, output, lambda one: one.is_classification)


@refit.register
def _(stage: LabelShift, model: BayesianModel, rows: NewRows) -> None:
    fit_label_shift(model, rows.training, reference=rows.validation, output=stage.output)


def _with_own_answers(
    model: BayesianModel, x: Any, batch_size: int | None, name: str
) -> Iterator[tuple[Batch, Predictive]]:
    """Unlabelled batches in the form that `gathered` takes, which leaves out padding."""
    for inputs in input_batches(model, x, batch_size):
        predictive = batch_predictive(model, inputs, name)
        yield Batch(inputs, predictive.mean, tf.ones(len(predictive)), None, None), predictive


def _fitted(known: HeldOut, new: HeldOut) -> LabelShift:
    temperature = best_temperature(known, average=True).temperature
    likelihood = (logits := as_logits(known.predictive)).likelihood

    def tables(rows: HeldOut) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Log-probabilities and labels, `[problems, rows, classes]`, and weights. Each label is a problem."""
        logs = by_class(Temperature(temperature, average=True).adjust(rows.predictive)).numpy()
        labels = likelihood.class_probabilities(rows.targets).numpy()
        kept = np.random.default_rng(0).permutation(len(logs))[: max(_MOST_ENTRIES // logs.shape[-1], 5000)]
        logs, labels, weight = (
            np.moveaxis(np.float64(values[kept]).reshape(len(kept), -1, size), 0, 1)
            for values, size in ((logs, logs.shape[-1]), (labels, logs.shape[-1]), (rows.weight.numpy(), 1))
        )
        return np.maximum(logs, _LEAST_LOG), labels, np.broadcast_to(weight, (*logs.shape[:2], 1))

    offsets, shares = [], []
    for logs, labels, weight, new_logs, _, new_weight in zip(*tables(known), *tables(new), strict=True):
        weight = weight * weight.sum() / max(np.sum(weight**2), 1e-300)  # They sum to the effective count.
        biases, count = _biases(logs, labels * weight), weight.sum()
        old = np.sum(special.softmax(logs + biases, 1) * weight, 0) + 1
        old /= old.sum()
        ratios = special.softmax(new_logs + biases, 1)[new_weight[:, 0] > 0] / old
        offsets.append(biases + np.log(_new_shares(ratios, old, count) / old))
        shares.append(special.softmax(new_logs + offsets[-1], 1)[new_weight[:, 0] > 0].mean(0))
    own = slice(None) if isinstance(logits.likelihood, Bernoulli) else 0
    return LabelShift(
        temperature=temperature,
        offsets=np.array(offsets)[own].tolist(),
        shares=np.array(shares)[own].tolist(),
    )


def _average(values: list[np.ndarray], evidence: list[float], unchanged: np.ndarray) -> np.ndarray:
    """Bayes's average of no change and some alternatives, given the log evidence for each against it."""
    belief = special.softmax([_NO_CHANGE_ODDS + np.log(len(evidence)), *evidence])
    return belief @ np.stack([unchanged, *values])


def _biases(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A bias for each class, under a Normal prior whose spread is weighed by Laplace's approximation."""
    weight, zero = labels.sum(1, keepdims=True), np.zeros(logs.shape[1])

    def cost(biases: np.ndarray, spread: float) -> tuple[float, np.ndarray]:
        moved = special.log_softmax(logs + biases, 1)
        slope = np.sum(np.exp(moved) * weight - labels, 0) + biases / spread**2
        return biases @ biases / (2 * spread**2) - np.sum(moved * labels), slope

    found, evidence = [], []
    for spread in _BIAS_SPREADS:
        best = scipy.optimize.minimize(cost, zero, (spread,), "L-BFGS-B", jac=True)
        p = special.softmax(logs + best.x, 1)
        curvature = np.diag(np.sum(p * weight, 0)) - p.T @ (p * weight)
        volume = np.linalg.slogdet(np.eye(len(zero)) + spread**2 * curvature)[1] / 2
        found.append(best.x)
        evidence.append(cost(zero, spread)[0] - best.fun - volume)
    return _average(found, evidence, zero)


def _new_shares(ratios: np.ndarray, old: np.ndarray, reference_rows: float) -> np.ndarray:
    """Variational Bayes under Dirichlet priors about the `old` shares. `ratios` are p(y | x) / old."""
    # The old shares are estimates too, so the new rows count for no more than the reference's.
    discount = reference_rows / (reference_rows + len(ratios))
    found, evidence = [], []
    for concentration in _CONCENTRATIONS:
        prior = concentration * old
        counts, before = prior + discount * len(ratios) * old, 0 * old
        for _ in range(300):
            if np.abs(counts - before).sum() < 1e-5 * (counts - prior).sum():
                break
            shares = counts / counts.sum()
            before, counts = counts, prior + discount * shares * (ratios.T @ (1 / (ratios @ shares)))
        logs = special.digamma(counts) - special.digamma(counts.sum())
        divergence = _log_beta(prior) - _log_beta(counts) + (counts - prior) @ logs
        found.append(counts / counts.sum())
        evidence.append(discount * np.log(ratios @ np.exp(logs) + 1e-300).sum() - divergence)
    return _average(found, evidence, old)


def _log_beta(counts: np.ndarray) -> float:
    return special.gammaln(counts).sum() - special.gammaln(counts.sum())
