"""Estimates a batch's error with no labels, from what the model claims for each row."""

import dataclasses

import numpy as np
import scipy.optimize
from scipy import special

_Z = 1.96
_SMALLEST_CLAIM = 1e-7


@dataclasses.dataclass(eq=False)
class ErrorModel:
    """A regression of a row's error on its claim: logistic for mistakes, and log-linear for absolute errors.

    Its prior is that the claim is right, so it needs few labels, or none.

    Attributes:
        centre: the log of a regression's typical claim, which also stands in for one that is infinite.
        covariance: of the `weights`.
        dispersion: the variance of an absolute error, over the square of its mean.
    """

    is_classification: bool
    centre: float
    weights: np.ndarray
    covariance: np.ndarray
    dispersion: float = np.pi / 2 - 1

    @classmethod
    def fit(cls, claims: np.ndarray, errors: np.ndarray, is_classification: bool) -> "ErrorModel":
        """`errors` is NaN for a row with no label."""
        usable = claims[np.isfinite(claims) & (claims > 0)]
        centre = 0.0 if is_classification or not len(usable) else float(np.median(np.log(usable)))
        known = ~np.isnan(errors)
        model = cls(is_classification, centre, np.array([0.0, 1.0]), np.zeros((2, 2)))
        if not is_classification:
            model.weights[0] = centre + np.log(2 / np.pi) / 2  # As for a Normal.
        if not known.any():
            return model
        terms, errors = model.terms(claims[known]), errors[known]
        if not is_classification:
            model.weights[0] = np.log(max(errors.mean(), 1e-30) / np.exp(terms[:, 1]).mean())
        model.weights, model.covariance = regression(terms, errors, model.weights, is_classification)
        if not is_classification:
            expected = np.exp(terms @ model.weights)
            model.dispersion = float(np.sum((errors - expected) ** 2) / np.sum(expected**2))
        return model

    def terms(self, claims: np.ndarray) -> np.ndarray:
        if self.is_classification:
            scores = special.logit(np.clip(claims, _SMALLEST_CLAIM, 1 - _SMALLEST_CLAIM))
        else:
            scores = np.log(np.maximum(claims, 1e-300)) - self.centre
            scores = np.clip(np.where(np.isfinite(scores), scores, 0.0), -20, 20)
        return np.stack([np.ones(len(claims)), scores], 1)


def regression(
    terms: np.ndarray, errors: np.ndarray, prior: np.ndarray, is_logistic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The weights, under a Normal prior of unit variance, and their covariance (White's, for errors' sizes)."""
    unit = 1.0 if is_logistic else max(float(errors.mean()), 1e-30)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores, offset = terms @ weights, weights - prior
        mean = special.expit(scores) if is_logistic else np.exp(np.minimum(scores, 300))
        total = (np.logaddexp(0, scores) if is_logistic else mean) - errors * scores
        return total.sum() / unit + offset @ offset / 2, terms.T @ (mean - errors) / unit + offset

    weights = scipy.optimize.minimize(loss, prior, jac=True, method="BFGS").x
    mean = special.expit(terms @ weights) if is_logistic else np.exp(terms @ weights)
    slopes, eye = (mean * (1 - mean) if is_logistic else mean / unit), np.eye(len(prior))
    inverse = np.linalg.inv(terms.T * slopes @ terms + eye)
    if is_logistic:
        return weights, inverse
    return weights, inverse @ (terms.T * ((errors - mean) / unit) ** 2 @ terms + eye) @ inverse


@dataclasses.dataclass
class Estimate:
    """Sums over one batch's rows. The interval allows for the rows' luck, and for the reference's."""

    model: ErrorModel
    rows: int = 0
    total: float = 0.0
    variance: float = 0.0
    gradient: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))

    def add(self, claims: np.ndarray) -> None:
        model, terms = self.model, self.model.terms(claims)
        scores = terms @ model.weights
        errors = special.expit(scores) if model.is_classification else np.exp(scores)
        slopes = errors * (1 - errors) if model.is_classification else errors
        self.rows, self.total = self.rows + len(claims), self.total + float(errors.sum())
        self.variance += float(slopes.sum() if model.is_classification else model.dispersion * errors @ errors)
        self.gradient += slopes @ terms

    def result(self) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
        """The estimate and its interval, by the figure's name."""
        name = "accuracy" if self.model.is_classification else "mae"
        if not self.rows:
            return {name: np.nan}, {name: (np.nan, np.nan)}
        mean = self.total / self.rows
        spread = _Z * np.sqrt(self.variance + self.gradient @ self.model.covariance @ self.gradient) / self.rows
        if not self.model.is_classification:
            factor = float(np.exp(spread / mean))
            return {name: mean}, {name: (mean / factor, mean * factor)}
        spread += 0.5 / self.rows  # Mistakes come whole.
        return {name: 1 - mean}, {name: (float(max(1 - mean - spread, 0)), float(min(1 - mean + spread, 1)))}
