"""Rules that decline to answer when uncertainty passes a threshold fitted on validation data."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from scipy import special

from bayesian_layers._arguments import require_level
from bayesian_layers._config import register
from bayesian_layers.calibration.conformal.quantile import false_alarm_threshold
from bayesian_layers.decisions._summaries import class_probabilities, require_predictive, uncertainty
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import labelled, predictive_of
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.predictive import Predictive, Threshold

TESTED_THRESHOLDS = 20


def _validation_scores(predictive: Predictive, score: str) -> np.ndarray:
    scores = np.asarray(uncertainty(predictive, score), np.float64)
    if not len(scores) or not np.isfinite(scores).all():
        raise ValueError("Expected validation rows with finite predictions. Received none, or NaN.")
    if len(scores) > 1 and np.ptp(scores) == 0:
        raise ValueError(
            f"Every validation row has the same {score}, so no threshold can tell them apart. "
            "Choose another `score`, or a model with uncertainty."
        )
    return scores


def _require_share(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value < 1:
            raise ValueError(f"Expected `{name}` to be a share, from 0 to below 1. Received: {value!r}")


def _top_class(predictive: Predictive, use: str) -> tf.Tensor:
    return tf.argmax(class_probabilities(predictive, use), -1, tf.int32)


@dataclasses.dataclass(eq=False, kw_only=True)
class _UncertaintyThreshold(Threshold):
    threshold: float
    score: str = "confidence"
    # The arguments of `fit`, for `update`. A file of 0.2 does not record them.
    fitted_for: dict[str, Any] | None = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.threshold = float(self.threshold)
        if not math.isfinite(self.threshold):
            raise ValueError(f"Expected a finite `threshold`. Received: {self.threshold}")

    @classmethod
    def _fitted_to(cls, predictive: Predictive, threshold: float, score: str, rates: dict[str, Any]) -> Self:
        rule = cls(threshold=threshold, score=score)
        rule.stamp, rule.fitted_for = predictive.stamp, rates
        return rule

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"fitted_for": self.fitted_for}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rule = super().from_config({name: value for name, value in config.items() if name != "fitted_for"})
        rule.fitted_for = config.get("fitted_for")
        return rule

    def _passes(self, predictive: Predictive) -> tf.Tensor:
        return uncertainty(predictive, self.score) <= self.threshold


@register
class Deferral(_UncertaintyThreshold):
    """A rule that answers the rows the model is sure of, and leaves the rest to a person (Chow, 1970).

    Once it is attached, `predict` also returns `accept`. For classes it returns `decision` too: the class, or
    -1 for a deferred row.

    ```python
    model.attach(bl.decisions.Deferral.fit(model.predictive(x_val), budget=0.2))
    accepted = model.predict(x_test)["accept"]
    ```

    Args:
        threshold: rows whose uncertainty is at most this are answered. `fit` chooses it.
        score: the measure of uncertainty. It is any of `bl.evaluation.ood_scores`, such as `"confidence"`
            (the uncertainty is 1 - confidence), `"entropy"` or, for regression, `"variance"`.
        output: for a model with several outputs, the name of the one that this is for.
    """

    fitted_by = "`bl.decisions.Deferral.fit`"
    if_unreadable: ClassVar[dict[str, Any]] = {"accept": False, "decision": -1}

    @classmethod
    def fit(
        cls,
        predictive: Predictive,
        y: Any = None,
        *,
        error_rate: float | None = None,
        budget: float | None = None,
        score: str | None = None,
        level: float | None = None,
    ) -> Self:
        """Returns a rule with its threshold chosen on validation rows. Give `error_rate`, `budget` or both.

        On new rows the rates hold up to sampling error, unless `level` is given.

        Args:
            predictive: the model's `Predictive` of the validation rows.
            y: their labels, which `error_rate` needs.
            error_rate: defer as few rows as possible while keeping the error rate of the answered ones at
                most this.
            budget: the share of the rows to defer. Together with `error_rate`, it is an upper limit.
            score: the measure of uncertainty; by default `"confidence"` for classes and `"variance"` for
                regression.
            level: makes `error_rate` hold on new rows with this probability, such as 0.9 (Geifman and
                El-Yaniv, 2017). The rows must have been used for nothing else.
        """
        require_predictive(predictive)
        _require_share(error_rate=error_rate, budget=budget)
        if error_rate is None and budget is None:
            raise ValueError("Expected a target: pass `error_rate`, `budget` or both.")
        if level is not None and (error_rate is None or not 0 < level < 1):
            raise ValueError(f"Expected `level` between 0 and 1, with an `error_rate`. Received: {level!r}")
        score = score or ("confidence" if predictive.likelihood.is_classification else "variance")
        scores = _validation_scores(predictive, score)
        values, value_of_row, counts = np.unique(scores, return_inverse=True, return_counts=True)
        answered = np.cumsum(counts)  # Equal scores are answered or deferred together.
        allowed = np.flatnonzero(
            len(scores) - answered <= (1 if budget is None else budget) * len(scores) + 1e-9
        )
        last, rates_asked = allowed[0], {"error_rate": error_rate, "budget": budget, "level": level}
        if error_rate is not None:
            errors = np.cumsum(np.bincount(value_of_row, _mistakes(predictive, y)))
            rates = errors / answered if level is None else _upper_bounds(errors, answered, level)
            if rates[allowed].min() > error_rate:
                best = allowed[rates[allowed].argmin()]
                raise ValueError(
                    f"No threshold{'' if budget is None else ' within the budget'} reaches an error rate of "
                    f"{error_rate:g}. The lowest is {rates[best]:.3g}, deferring "
                    f"{1 - answered[best] / len(scores):.1%} of the rows. Relax the target."
                )
            last = allowed[rates[allowed] <= error_rate][-1]
        elif answered[last] == len(scores):  # A budget of nothing defers no new row either.
            return cls._fitted_to(predictive, float(np.finfo(np.float32).max), score, rates_asked)
        # Halfway to the next score, so that rounding does not move a validation row across.
        halfway = np.float32(values[last : last + 2].mean())
        return cls._fitted_to(
            predictive, float(values[last] if halfway in values else halfway), score, rates_asked
        )

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        accept = self._passes(predictive)
        if not predictive.likelihood.is_classification or predictive.confidence.shape.rank > 1:
            return {"accept": accept}
        return {"accept": accept, "decision": tf.where(accept, _top_class(predictive, "Deferral"), -1)}


def _upper_bounds(errors: np.ndarray, answered: np.ndarray, level: float) -> np.ndarray:
    """Clopper-Pearson bounds on the error rates of some thresholds, all true at once; 1 for the others."""
    shares = np.arange(1, TESTED_THRESHOLDS + 1) / TESTED_THRESHOLDS
    tested, bounds = np.unique(np.searchsorted(answered, shares * answered[-1])), np.ones(len(errors))
    wrong, right = errors[tested], answered[tested] - errors[tested]
    bounds[tested] = np.where(
        right > 0, special.betaincinv(wrong + 1, right, 1 - (1 - level) / len(shares)), 1
    )
    return bounds


def _mistakes(predictive: Predictive, y: Any) -> np.ndarray:
    predicted = np.asarray(_top_class(predictive, "`error_rate`"))
    if y is None or len(y) != len(predicted):
        raise ValueError(
            f"Expected labels `y` for the {len(predicted)} rows, to count errors. "
            f"Received: {None if y is None else len(y)}"
        )
    likelihood, y = predictive.likelihood, predictive.less_origin(np.asarray(y))
    likelihood.check_targets(y, predictive.mean.shape)
    truth = likelihood.class_probabilities(likelihood.targets(y, predictive.mean.shape))
    return np.asarray(truth).argmax(-1).reshape(-1) != predicted


@register
class OpenSet(_UncertaintyThreshold):
    """A rule that answers "none of the above" for inputs that belong to no known class.

    Once it is attached, `predict` also returns `known`, and `label`: the class, or -1 for none of them.

    ```python
    model.attach(bl.decisions.OpenSet.fit(model.predictive(x_val), false_alarm_rate=0.05))
    labels = model.predict(x_test)["label"]
    ```

    Args:
        threshold: rows whose uncertainty is above this are rejected. `fit` chooses it.
        score: the measure of uncertainty, as in `Deferral`.
        output: for a model with several outputs, the name of the one that this is for.
    """

    fitted_by = "`bl.decisions.OpenSet.fit`"
    if_unreadable: ClassVar[dict[str, Any]] = {"known": False, "label": -1}

    @classmethod
    def fit(
        cls, predictive: Predictive, *, false_alarm_rate: float = 0.05, score: str = "confidence"
    ) -> Self:
        """Returns a rule with its threshold chosen on validation rows. No unknown inputs are needed.

        Of n rows' scores, the threshold is the ceil((n + 1)(1 - rate))-th smallest: the conformal bound of
        Vovk et al. (2005).

        Args:
            predictive: the model's `Predictive` of validation rows of the known classes.
            false_alarm_rate: a new row like these is rejected with at most this probability.
            score: the measure of uncertainty, as in `Deferral`.
        """
        class_probabilities(predictive, "OpenSet")
        require_level(false_alarm_rate=false_alarm_rate)
        scores = _validation_scores(predictive, score)
        threshold = false_alarm_threshold(scores, false_alarm_rate)
        return cls._fitted_to(predictive, threshold, score, {"false_alarm_rate": false_alarm_rate})

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        known = self._passes(predictive)
        return {"known": known, "label": tf.where(known, _top_class(predictive, "OpenSet"), -1)}


@refit.register(Deferral)
@refit.register(OpenSet)
def _(stage: Any, model: BayesianModel, rows: NewRows) -> None:
    rule = dataclasses.replace(stage)  # A threshold that was given by hand stays.
    if settings := dict(stage.fitted_for):
        name, batches = stage.output or "", list(rows.validation)
        if settings.get("error_rate") is not None:
            settings["y"] = tf.concat(
                [b.for_output(name).y for b in labelled(model, iter(batches), None).batches()], 0
            )
        rule = stage.fit(predictive_of(model, iter(batches), name), score=stage.score, **settings)
    rule.output = stage.output
    model.attach(rule)
