"""Estimates a batch's error with no labels, from what the model claims for each row."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import scipy.optimize
from scipy import special

_Z = 1.96
_SMALLEST_CLAIM = 1e-7
_POWER_DOUBT = 0.25  # The prior deviation of the power of the claim with which an absolute error grows.
_FEWEST_FOR_SHARES = 50
_MOST_CLEAN_ROWS = 1000


class AnsweredRows(NamedTuple):
    """What is known of each row.

    Attributes:
        claims: the probability of a mistake, or the standard deviation, by the model's word.
        distances: from the reference in each watched layer, `[rows, layers]`.
        answers: the class that was chosen.
        errors: NaN without a label.
    """

    claims: np.ndarray
    distances: np.ndarray
    answers: np.ndarray
    errors: np.ndarray

    @staticmethod
    def joined(parts: Sequence["AnsweredRows"]) -> "AnsweredRows":
        return AnsweredRows(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray) -> "AnsweredRows":
        return AnsweredRows(*(part[rows] for part in self))


def _log_odds(claims: np.ndarray) -> np.ndarray:
    return special.logit(np.clip(claims, _SMALLEST_CLAIM, 1 - _SMALLEST_CLAIM))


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
            model.weights[:] = centre + np.log(2 / np.pi) / 2, 1 / _POWER_DOUBT  # As for a Normal.
        if not known.any():
            return model
        terms, errors = model.terms(claims[known]), errors[known]
        if not is_classification:
            model.weights[0] += np.log(max(errors.mean(), 1e-30) / np.exp(terms @ model.weights).mean())
        model.weights, model.covariance = _fit_weights(terms, errors, model.weights, is_classification)
        if not is_classification:
            expected = np.exp(terms @ model.weights)
            model.dispersion = float(np.sum((errors - expected) ** 2) / np.sum(expected**2))
        return model

    def terms(self, claims: np.ndarray) -> np.ndarray:
        if self.is_classification:
            scores = _log_odds(claims)
        else:
            scores = np.log(np.maximum(claims, 1e-300)) - self.centre
            scores = _POWER_DOUBT * np.clip(np.where(np.isfinite(scores), scores, 0.0), -20, 20)
        return np.stack([np.ones(len(claims)), scores], 1)

    def sums(self, rows: AnsweredRows) -> np.ndarray:
        """All that `estimate` needs of these rows. The sums of a batch's pieces add up."""
        terms = self.terms(rows.claims)
        errors = (special.expit if self.is_classification else np.exp)(terms @ self.weights)
        slopes = errors * (1 - errors) if self.is_classification else errors
        variance = slopes.sum() if self.is_classification else self.dispersion * errors @ errors
        return np.array([len(terms), errors.sum(), variance, *(slopes @ terms)])

    def estimate(self, sums: np.ndarray) -> tuple[float, float]:
        """The mean error, and a deviation that allows for the rows' luck and for the reference's."""
        (rows, total, variance), gradient = sums[:3], sums[3:]
        return total / rows, np.sqrt(variance + gradient @ self.covariance @ gradient) / rows


def _fit_weights(
    terms: np.ndarray, errors: np.ndarray, prior: np.ndarray, is_logistic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The weights, under a Normal prior of unit variance, and their covariance (for sizes, White's)."""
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


@dataclasses.dataclass(eq=False)
class ShiftModel:
    """For a classifier of images, which stays sure of itself as they are damaged.

    A logistic regression gives each row a risk, from its claim and its distances. One row says little, so the
    mean risk rises less than the error does. A batch's error is therefore the reference's, plus `gains` times
    the rise in its mean risk and the skew of its answers towards some classes. Both regressions are fitted
    on the reference and on damaged copies of it.

    Attributes:
        shares: of the classes among the reference's labels.
        gain: takes the place of `gains` for a batch too small to show a skew.
        misfit: the error under a kind of damage that the fit has not seen, as a share of the rise.
        noise: the variance of a reference row's mistake less its risk.
    """

    is_classification: ClassVar[bool] = True
    centre: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    rows: int
    error: float
    risk: float = 0.0
    gain: float = 1.0
    gains: np.ndarray = dataclasses.field(default_factory=lambda: np.array([1.0, 0.0]))
    misfit: float = 0.0
    noise: float = 0.0

    @classmethod
    def fit(
        cls, clean: AnsweredRows, kinds: Sequence[Sequence[AnsweredRows]], counts: np.ndarray
    ) -> "ShiftModel":
        """`kinds` has the damaged sets by their kind of damage, and `counts` the labels of each class."""
        model, gaps = cls._fitted(clean, [rows for kind in kinds for rows in kind], counts), []
        for kind in kinds:
            blind = cls._fitted(
                clean, [rows for other in kinds if other is not kind for rows in other], counts
            )
            gaps += [blind.estimate(blind.sums(rows))[0] - rows.errors.mean() for rows in kind]
        rises = [rows.errors.mean() - model.error for kind in kinds for rows in kind]
        model.misfit = float(np.linalg.norm(gaps) / np.linalg.norm([*rises, 0.1]))
        return model

    @classmethod
    def _fitted(
        cls, clean: AnsweredRows, damaged: Sequence[AnsweredRows], counts: np.ndarray
    ) -> "ShiftModel":
        centre, scale = clean.distances.mean(0), clean.distances.std(0) + 0.01
        prior = np.append([0.0, 1.0], np.zeros(len(centre)))
        model = cls(
            centre, scale, prior, counts / counts.sum(), len(clean.errors), float(clean.errors.mean())
        )
        some = clean.take(np.random.default_rng(0).permutation(model.rows)[:_MOST_CLEAN_ROWS])
        joined = AnsweredRows.joined([some, *damaged])
        model.weights = _fit_weights(model._terms(joined), joined.errors, prior, True)[0]
        model.risk = float(model._risks(clean).mean())

        signs = np.array([model._signs(model.sums(rows)) for rows in damaged])
        rises = np.array([rows.errors.mean() for rows in damaged]) - model.error
        # A row of the prior, that the risk is right, keeps the gains sane for a model that nothing harms.
        signs, rises = np.append(signs, [[0.1, 0]], 0), np.append(rises, 0.1)
        model.gains = scipy.optimize.nnls(signs, rises)[0]
        model.gain = float(scipy.optimize.nnls(signs[:, :1], rises)[0][0])
        model.noise = float(np.var(clean.errors - model.gain * model._risks(clean)) + 1 / model.rows)
        return model

    def _terms(self, rows: AnsweredRows) -> np.ndarray:
        distances = (rows.distances - self.centre) / self.scale
        return np.column_stack([np.ones(len(distances)), _log_odds(rows.claims), distances])

    def _risks(self, rows: AnsweredRows) -> np.ndarray:
        return special.expit(self._terms(rows) @ self.weights)

    def sums(self, rows: AnsweredRows) -> np.ndarray:
        return np.append(self._risks(rows).sum(), np.bincount(rows.answers, minlength=len(self.shares)))

    def _signs(self, sums: np.ndarray) -> np.ndarray:
        """The rise and the skew. A skew with no rise is a new mix of classes, which does no harm."""
        counts, rows = sums[1:], sums[1:].sum()
        rise = sums[0] / rows - self.risk
        pairs = counts @ (counts - 1) / max(rows * (rows - 1), 1)  # So that chance adds no skew.
        skew = np.sqrt(max(pairs - 2 * counts @ self.shares / rows + self.shares @ self.shares, 0))
        return np.array([rise, min(skew, 3 * max(rise, 0))])

    def estimate(self, sums: np.ndarray) -> tuple[float, float]:
        rows, signs = sums[1:].sum(), self._signs(sums)
        rise = signs @ self.gains if rows >= _FEWEST_FOR_SHARES else self.gain * signs[0]
        error = float(np.clip(self.error + rise, 0, max(1 - self.shares.min(), self.error)))
        luck = max(error * (1 - error), self.noise) / rows + self.noise / self.rows
        return error, np.sqrt(luck + (self.misfit * rise) ** 2)


def estimates(
    model: ErrorModel | ShiftModel, sums: np.ndarray, rows: int
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """`Check.estimated` and `Check.intervals`, from the `sums` of this many answered rows."""
    name = "accuracy" if model.is_classification else "mae"
    error, deviation = map(float, model.estimate(sums) if rows else (np.nan, np.nan))
    if not model.is_classification:
        factor = float(np.exp(_Z * deviation / error))
        return {name: error}, {name: (error / factor, error * factor)}
    spread = _Z * deviation + 0.5 / max(rows, 1)  # Mistakes come whole.
    lower, upper = np.clip([1 - error - spread, 1 - error + spread], 0, 1).tolist()
    return {name: 1 - error}, {name: (lower, upper)}
