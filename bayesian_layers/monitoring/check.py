"""What a monitor says of one batch."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Check:
    """What `Monitor.update` found. `print` shows it in one line.

    Attributes:
        rows: the number of rows in the batch.
        alarms: holds `"inputs"`, `"errors"`, both or neither. An alarm rests on this batch and those before
            it, and ends once rows are like the reference's again.
        columns: the columns that have moved, the most first: names, or places if the inputs have no names.
        reasons: a sentence for each change that is behind an alarm.
        estimated: the batch's `"accuracy"`, or a regression's `"mae"`, as estimated without its labels.
        intervals: a 95% interval for each of those, as `(lower, upper)`.
        measured: from the batch's labels, if it has any: `"accuracy"`, `"nll"` and `"ece"`; for a regression
            `"mae"` and `"nll"`; and the `"coverage"` of the sets or intervals that are served, or else of a
            regression's 90% intervals.
    """

    rows: int
    alarms: tuple[str, ...]
    columns: list[str | int]
    reasons: list[str]
    estimated: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    measured: dict[str, float]

    def __str__(self) -> str:
        parts = [f"ALARM {' and '.join(self.alarms)}" if self.alarms else "no alarm", f"{self.rows:,} rows"]
        for name, value in self.estimated.items():
            low, high = (written(name, end) for end in self.intervals[name])
            parts.append(f"estimated {TITLES[name]} {written(name, value)} ({low} to {high})")
        parts += [f"{TITLES[name]} {written(name, value)}" for name, value in self.measured.items()]
        if self.columns:
            parts.append(f"moved: {', '.join(map(str, self.columns[:5]))}{', ...' * (len(self.columns) > 5)}")
        return "; ".join(parts)


TITLES = {"accuracy": "accuracy", "mae": "MAE", "nll": "NLL", "ece": "ECE", "coverage": "coverage"}


def written(name: str, value: float) -> str:
    if name in ("accuracy", "coverage"):
        return f"{value:.1%}"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if name == "mae" else f"{value:.3f}"
