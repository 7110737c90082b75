"""The figures that responses determine. They hold a summary of the predictive, and none of its draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers import metrics
from bayesian_layers._inputs.weights import checked_weight, spread
from bayesian_layers.evaluation.bootstrap import Bootstrap
from bayesian_layers.evaluation.figures import probability_metrics
from bayesian_layers.evaluation.responses import Responses
from bayesian_layers.evaluation.served import MeanOf, region_values
from bayesian_layers.metrics.ranking import rank_cell
from bayesian_layers.metrics.streaming import StreamingMetric, Tally

_ENTRIES_AT_ONCE = 2**18
_ROWS_AT_ONCE = 4096
_ROUNDED_AWAY = 2.0**-25  # The most that float32 loses in a probability of 1.


class _RootMeanOf(MeanOf):
    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(super().summarise(mass, total))


class _RankedError(metrics.RiskCoverageArea):
    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        return Tally.of(y_pred["rmse"], cell=rank_cell(np.sqrt(y_pred["sharpness"], dtype=np.float32)))


_SUMMARIES: dict[str, Any] = {"rmse": _RootMeanOf, "sharpness": _RootMeanOf, "aurc": _RankedError}


def target_weights(versions: Sequence[Responses], y: Any, sample_weight: Any, notes: list[str]) -> np.ndarray:
    """Each target's weight: 0 where it is missing, or where any of the `versions` masks or refuses it."""
    missing = np.isnan(versions[0].targets(y))
    missing = missing.any(-1) if versions[0].is_classification else missing
    refused = ~np.all([one.answered for one in versions], 0)
    factors = [~refused, *(one.arrays["mask"] for one in versions if "mask" in one.arrays)]
    if sample_weight is not None:
        factors.append(checked_weight(sample_weight, tf.TensorShape(missing.shape)).numpy())
    weight = (~missing).astype(np.float32)
    for factor in factors:
        weight = weight * spread(factor, weight.ndim)
    if refused.any():
        notes.append(
            f"Rows left out, as their inputs were refused and their answers are NaN: {refused.sum():,}."
        )
    if missing.any():
        notes.append(f"Targets left out, as they are missing: {missing.sum():,}.")
    if not weight.any():
        raise ValueError(
            "Expected some rows that have an answer, a target and a weight above zero; got none."
        )
    return weight


def response_bootstraps(responses: Responses, y: Any, weight: np.ndarray, **options: Any) -> list[Bootstrap]:
    """All the figures. `weight` is from `target_weights`, and the options are those of `Bootstrap`."""
    found: list[Any]
    targets, found = responses.targets(y), []
    size = int(np.clip(_ENTRIES_AT_ONCE // targets[0].size, 1, _ROWS_AT_ONCE))
    for start in range(0, len(responses), size):
        rows = slice(start, start + size)
        part, truth, own = responses.take(rows), targets[rows], weight[rows]
        with np.errstate(all="ignore"):  # Where the weight is 0, anything may stand.
            values = _values(part, truth, own)
        values = {name: np.where(own > 0, value, 0.0) for name, value in values.items()}
        if not found:
            means: dict[str, StreamingMetric] = {n: _SUMMARIES.get(n, MeanOf)(name=n) for n in values}
            of_classes = [probability_metrics(truth.shape[-1])] if part.is_classification else []
            found = [Bootstrap(group, **options) for group in (*of_classes, means)]
        if part.is_classification:
            counts, even = own[..., None] > 0, 1 / truth.shape[-1]
            found[0].update(
                np.where(counts, truth, even), np.where(counts, part.class_probabilities, even), own
            )
        found[-1].update(truth, values, own)
    return found


def _values(responses: Responses, targets: np.ndarray, weight: np.ndarray) -> dict[str, np.ndarray]:
    """What each figure averages, for each target."""
    arrays, is_alone = responses.arrays, weight[0].size == 1
    if responses.is_classification:
        floor = np.finfo(np.float32).tiny
        least: Any = [_ROUNDED_AWAY, floor] if responses.kind == "bernoulli" else floor
        nll = -(targets * np.log(np.maximum(responses.class_probabilities, least))).sum(-1)
        found = {"nll" if is_alone else "marginal_nll": nll}
    else:
        error = targets - arrays["mean"]
        found = {"rmse": error**2, "mae": abs(error)}
        if (variance := arrays.get("variance")) is not None:
            normal_nll = (np.log(2 * np.pi * variance) + error**2 / variance) / 2
            found |= {"normal_nll": normal_nll, "sharpness": variance, "aurc": error**2}
    if "prediction_set" in arrays or {"lower", "upper"} <= set(arrays):
        found |= region_values(arrays, targets, weight, whole_rows=True)
        if not is_alone:
            each = region_values(arrays, targets, weight, whole_rows=False)
            found["target_coverage"] = each["conformal_coverage"]
    return found


def undetermined(responses: Responses) -> str:
    """A sentence on the figures that a model has, and its responses have not."""
    if not responses.is_classification:
        return (
            "`nll`, `crps`, `coverage_90` and `calibration_error` need the model: responses do not say what "
            "the distribution is. `normal_nll` scores their mean and variance as if it were a Normal."
        )
    if responses.class_probabilities[0, ..., 0].size == 1:
        return "`disagreement` and `pairwise_kl` need the model: responses do not hold its draws."
    return (
        "`nll`, `disagreement` and `pairwise_kl` need the model: responses do not hold its draws, which tie "
        "a row's labels together. `marginal_nll` is the mean NLL of one label."
    )


def response_rows(responses: Responses, y: Any, weight: np.ndarray) -> dict[str, np.ndarray]:
    """What `row_values` gives for a model, but for the `cdf`."""
    targets, arrays = responses.targets(y), responses.arrays
    if responses.is_classification:
        probabilities = responses.class_probabilities
        correct = np.take_along_axis(targets, probabilities.argmax(-1)[..., None], -1)[..., 0]
        found = {"confidence": probabilities.max(-1), "correct": correct, "label": targets.argmax(-1)}
    else:
        found = {"error": targets - arrays["mean"]} | {k: arrays[k] for k in ["variance"] if k in arrays}
    return {name: values[weight > 0] for name, values in found.items()}


def response_scores(responses: Responses) -> dict[str, np.ndarray]:
    """Those of `ood_scores` that responses hold, and an attached `ood_score`, for the answered rows."""
    arrays = responses.take(responses.answered).arrays
    is_classes = responses.is_classification
    names = (
        ("confidence", "entropy", "mutual_information") if is_classes else ("variance", "epistemic_variance")
    )
    return {
        name: (1 - values if name == "confidence" else values).mean(tuple(range(1, values.ndim)))
        for name in (*names, "ood_score")
        if (values := arrays.get(name)) is not None
    }
