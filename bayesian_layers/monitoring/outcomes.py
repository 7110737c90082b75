"""What a row's answer claims, what its label then shows, and the figures of a labelled batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bayesian_layers.monitoring.pieces import Piece, row_means
from bayesian_layers.monitoring.signals import Categories, Failures, Numbers, Signal

Values = dict[str, np.ndarray]

PREDICTION, CLAIM = "prediction", "uncertainty"
_UNLIKELY = (0.2, 0.05)
_MANY_ZEROS = 0.05
_BINS = 15
_MOST_TARGETS = 8


def claimed_error(piece: Piece) -> np.ndarray:
    """`[rows]`: the probability of the other classes, or the standard deviation. It may be infinite."""
    if piece.answers.is_classification:
        probabilities = piece.answers.class_probabilities
        is_top = probabilities.argmax(-1)[..., None] == np.arange(probabilities.shape[-1])
        return row_means((~is_top * probabilities).sum(-1), piece.present)  # 1 - p would round to 0.
    return row_means(np.sqrt(piece.answers.arrays.get("variance", 1.0)), piece.present)


def actual_error(piece: Piece) -> np.ndarray:
    """`[rows]`: the share of mistakes, or the mean absolute error."""
    if piece.answers.is_classification:
        return row_means(_is_wrong(piece), piece.counted)
    return row_means(abs(piece.targets - piece.answers.arrays["mean"]), piece.counted)


def _is_wrong(piece: Piece) -> np.ndarray:
    return piece.answers.class_probabilities.argmax(-1) != np.argmax(piece.targets, -1)


def first_class(piece: Piece, targets: np.ndarray | None = None) -> np.ndarray:
    """Each row's answer, or with `targets` its label. It serves where a row has just one."""
    if not piece.answers.is_classification:
        return np.zeros(len(piece.present), int)
    values = piece.answers.class_probabilities if targets is None else targets
    return values.reshape(len(values), -1, values.shape[-1])[:, 0].argmax(1)


def answer_values(piece: Piece) -> Values:
    """What shows a change in the inputs through the answers."""
    answers, found = piece.answers, {CLAIM: claimed_error(piece)}
    mean = answers.arrays["mean"]
    if answers.kind == "categorical":
        return found | (
            {PREDICTION: np.where(answers.answered, mean.argmax(1), -1)} if mean.ndim == 2 else {}
        )
    if mean.ndim > 2 or not 1 < mean.shape[1] <= _MOST_TARGETS:
        return found | {PREDICTION: row_means(mean, piece.present)}
    return found | {f"{PREDICTION} {place}": values for place, values in enumerate(mean.T)}


def answer_signal(values: np.ndarray, classes: Sequence[str]) -> Signal:
    """An answer's last digits depend on its batch and its machine."""
    is_class = values.dtype.kind == "i"
    return Categories(list(classes)) if is_class else Numbers.of(values, resolution=1e-4)


def failure_values(piece: Piece) -> Values:
    """For the alarm `errors`, of the rows that have a label."""
    has_label = piece.has_label
    return {name: values[has_label] for name, values in _failures(piece).items()}


def _failures(piece: Piece) -> Values:
    error, found = actual_error(piece), {}
    if piece.covered is not None:
        found["coverage"] = row_means(1.0 - piece.covered, piece.counted)
    if not piece.answers.is_classification:
        targets, mean = piece.targets, piece.answers.arrays["mean"]
        shares = {"zero": targets == 0, "negative": targets < 0, "small": targets < mean / 2}
        found |= {name: row_means(values, piece.counted) for name, values in shares.items()}
        if piece.nll is None:
            return found | {"size": np.log(np.maximum(error, 1e-300))}
        return found | {"nll": piece.nll / np.maximum(piece.counted.reshape(len(error), -1).sum(1), 1)}
    probabilities = piece.answers.class_probabilities
    given, is_wrong = (probabilities * piece.targets).sum(-1), _is_wrong(piece)
    unlikely = {f"below {level}": row_means(is_wrong & (given < level), piece.counted) for level in _UNLIKELY}
    return {"accuracy": error} | found | unlikely


def failure_signals(values: Values, is_classification: bool) -> dict[str, Signal]:
    """From the reference's values. A large loss is one that is a nat above their upper quartile.

    Where amounts are often zero, intervals start there. A fall then shows in neither coverage nor NLL.
    """
    has_zeros = "zero" in values and values["zero"].mean() >= _MANY_ZEROS and not values["negative"].any()
    left_out = {"zero", "negative"} if has_zeros else {"zero", "negative", "small"}
    words = {
        f"below {level}": f"have a label that the model gave less than {level:.0%}" for level in _UNLIKELY
    }
    words |= {
        "accuracy": "are answered wrongly",
        "small": "are below half of their prediction",
        "coverage": f"fall outside their {'sets' if is_classification else 'intervals'}",
    }

    def signal(name: str) -> Signal:
        if name in words:
            return Failures(words[name])
        edge = round(float(np.quantile(np.minimum(values[name], 1e30), 0.75)) + 1, 1)
        return Failures(
            f"have an NLL above {edge}" if name == "nll" else f"are off by over {np.exp(edge):.3g}", edge
        )

    return {name: signal(name) for name in values if name not in left_out}


@dataclasses.dataclass
class Figures:
    """Sums over the labelled rows of one batch."""

    rows: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    gaps: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(_BINS))
    positions: int = 0

    def add(self, piece: Piece) -> None:
        error, is_classification = actual_error(piece), piece.answers.is_classification
        found = {"accuracy": 1 - error} if is_classification else {"mae": error}
        if piece.nll is not None:
            found["nll"] = piece.nll
        if piece.covered is not None:
            found["coverage"] = row_means(piece.covered, piece.counted)
        has_label = piece.has_label
        self.rows += int(has_label.sum())
        for name, values in found.items():
            self.sums[name] = self.sums.get(name, 0.0) + float(values[has_label].sum())
        if is_classification:
            confidence = piece.answers.class_probabilities.max(-1)[piece.counted]
            bins = np.clip(np.ceil(confidence * _BINS).astype(int) - 1, 0, _BINS - 1)
            self.gaps += np.bincount(bins, confidence - ~_is_wrong(piece)[piece.counted], _BINS)
            self.positions += len(bins)

    def result(self) -> dict[str, float]:
        means = {name: total / self.rows for name, total in self.sums.items() if self.rows}
        return means | ({"ece": float(abs(self.gaps).sum() / self.positions)} if self.positions else {})
