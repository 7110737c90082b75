"""`Monitor`: takes batches, and says after each whether to act."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayesian_layers._arguments import require_level
from bayesian_layers._files import PathLike, exists
from bayesian_layers._progress import progress
from bayesian_layers.evaluation.logs import is_responses
from bayesian_layers.model.fronts import front_of
from bayesian_layers.monitoring import outcomes, signals, storage
from bayesian_layers.monitoring.alarm import Alarm, Change, Track
from bayesian_layers.monitoring.check import Check
from bayesian_layers.monitoring.estimate import ErrorModel, ShiftModel, estimates
from bayesian_layers.monitoring.features import FeatureSummary, LayerSummary
from bayesian_layers.monitoring.pieces import Logged, Predicted
from bayesian_layers.monitoring.plot import plot_history
from bayesian_layers.monitoring.reference import (
    FEWEST_ROWS,
    Reference,
    answered_rows,
    form_of,
    input_values,
    read_reference,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCHES_KEPT = 1000
_COLUMNS_KEPT = 5


@dataclasses.dataclass(eq=False)
class State:
    """All that is saved.

    Attributes:
        fingerprint: of the model; None for logged responses.
    """

    reference: Reference
    fingerprint: dict[str, str] | None
    output: str | None
    classes: list[Any] | None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def identity(self) -> str:
        """It is the same after any number of batches."""
        text = repr((self.fingerprint, self.reference.inputs.hits.tolist(), self.reference.figures))
        return hashlib.sha256(text.encode()).hexdigest()


_SAVED = (
    *(State, Reference, Alarm, Track, ErrorModel, ShiftModel, FeatureSummary, LayerSummary),
    *(signals.Numbers, signals.Dates, signals.Blanks, signals.Categories, signals.Failures),
)


class Monitor:
    """Watches a served model, batch by batch, for inputs that have moved and errors that have grown.

    ```python
    monitor = bl.monitoring.Monitor(model, x_validation, y_validation)
    check = monitor.update(x_test)  # Or `update(x, y)`, once there are labels.
    print(check.alarms, check.columns, check.estimated)
    ```

    It keeps summaries, and no row. Its memory does not grow with the rows that it is given.

    Args:
        model: a `BayesianModel` or an estimator. With None, each `x` is logged responses instead: the dict
            that an export returns, or TF Serving's JSON.
        x_reference: rows of the kind that the model should meet, on which it was not trained. A thousand or
            more are best; with fewer, only larger changes are found.
        y_reference: their labels. Without them the monitor takes no labels, and trusts the model's word.
        false_alarm_rate: the greatest chance of ever raising an alarm, over any number of batches, while the
            rows are independent and like the reference's.
        tolerance: changes in a share of the rows, such as those above some value, that are too small for an
            alarm. For mistakes it is half of their share in the reference, from a fifth of this up to this.
        ignore: columns that may change, such as a running number.
        output: for a model with several outputs, the name of the one to watch.
        classes: for logged responses, the label of each class, if `y` holds labels and not class numbers.
    """

    @progress("Reading the reference")
    def __init__(
        self,
        model: Any,
        x_reference: Any = None,
        y_reference: Any = None,
        *,
        false_alarm_rate: float = 0.01,
        tolerance: float = 0.05,
        ignore: Sequence[str | int] = (),
        output: str | None = None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        require_level(false_alarm_rate=false_alarm_rate, tolerance=tolerance)
        if is_responses(model) and (x_reference is None or y_reference is None):  # As in `evaluate`.
            model, x_reference, y_reference = None, model, y_reference if x_reference is None else x_reference
        if x_reference is None:
            raise ValueError("Expected `x_reference`: rows like those that the model should meet.")
        if model is not None and classes is not None:
            raise ValueError("Expected `classes` only with logged responses. A model has its own.")
        labels = None if classes is None else np.asarray(classes, object).tolist()
        self._model, source = model, _source(model, output, labels)
        reference = read_reference(
            source,
            x_reference,
            y_reference,
            rate=false_alarm_rate,
            tolerance=tolerance,
            ignore=[ignore] if isinstance(ignore, str | int) else list(ignore),
        )
        fingerprint = source.fingerprint() if isinstance(source, Predicted) else None
        self._state = State(reference, fingerprint, output, labels)

    def _checked_source(self) -> Logged | Predicted:
        state = self._state
        source = _source(self._model, state.output, state.classes)
        if isinstance(source, Predicted) and state.fingerprint:
            now = source.fingerprint()
            if changed := [part for part, then in state.fingerprint.items() if now[part] != then]:
                raise ValueError(
                    "Expected the model that this monitor was made for; got one that differs in its "
                    f"{' and '.join(changed)}. Each version needs a monitor of its own: make a new one, "
                    "from rows on which that version was not trained."
                )
        return source

    @progress("Checking")
    def update(self, x: Any, y: Any = None) -> Check:
        """Takes one batch of any size, and returns a `Check`.

        Give a row once without its label, once with it, or both: labels may come long after their rows.

        Args:
            x: the rows, in any form that the model predicts from; or the logged responses.
            y: their labels, if known. NaN or None marks a row that has none.
        """
        reference, source = self._state.reference, self._checked_source()
        inputs, errors = reference.inputs, reference.errors
        answered, sums, figures = 0, np.zeros(1), outcomes.Figures()
        rows, hits, failures = 0, np.zeros_like(inputs.hits), np.zeros_like(errors.hits if errors else [])
        for piece in source.read(x, y, hidden=reference.features is not None):
            if isinstance(source, Logged) and form_of(piece) != reference.form:
                raise ValueError(
                    f"Expected responses like the reference's: {reference.form}. Received: {form_of(piece)}"
                )
            values = input_values(piece, reference.columns, reference.features)
            rows, hits = rows + len(piece.answers), hits + inputs.count(values)
            known = answered_rows(piece, values, reference.features)
            answered, sums = answered + len(known.claims), sums + reference.error_model.sums(known)
            if not piece.has_label.any():
                continue
            if errors is None:
                raise ValueError(
                    "Expected no labels, since the reference had none to compare with. Make the monitor with "
                    f"`y_reference`, for at least {FEWEST_ROWS} rows."
                )
            figures.add(piece)
            failures += errors.count(outcomes.failure_values(piece))
        if not rows:
            raise ValueError("Expected some rows in the batch; got none.")

        # Nothing has been changed until here, so a batch that is refused leaves no trace.
        track = int(figures.rows > 0)
        inputs.update(hits, rows, track)
        if errors and figures.rows:
            errors.update(failures, figures.rows)
        changes = {"inputs": inputs.changes(track), "errors": errors.changes() if errors else []}
        changes["inputs"].sort(key=lambda one: one.signal not in reference.columns)  # Causes before effects.
        check = Check(
            rows,
            tuple(name for name, found in changes.items() if found),
            [reference.columns[one.signal] for one in changes["inputs"] if one.signal in reference.columns],
            [self._sentence(one, name) for name in ("errors", "inputs") for one in changes[name]],
            *estimates(reference.error_model, sums, answered),
            figures.result(),
        )
        self._record(check, figures.rows, inputs.largest_change(track))
        return check

    def _sentence(self, change: Change, alarm: str) -> str:
        columns = self._state.reference.columns
        shares = f"{change.now:.0%} of the recent rows {change.event}, "
        shares += f"against {change.before:.0%} in the reference."
        if alarm == "errors":
            return shares
        is_column = change.signal in columns
        return f"{f'Column {columns[change.signal]!r}' if is_column else f'The {change.signal}'}: {shares}"

    def _record(self, check: Check, labels: int, change: float) -> None:
        history = self._state.history
        entry = {"batch": history[-1]["batch"] + 1 if history else 1, "rows": check.rows, "labels": labels}
        entry |= {alarm: alarm in check.alarms for alarm in ("inputs", "errors")}
        [(name, value)], [(lower, upper)] = check.estimated.items(), check.intervals.values()
        estimated = {"change": change, f"estimated_{name}": value, "lower": lower, "upper": upper}
        history.append(entry | estimated | check.measured | {"columns": check.columns[:_COLUMNS_KEPT]})
        del history[:-_BATCHES_KEPT]

    @property
    def reference(self) -> dict[str, float]:
        """The reference's own figures, with the keys of `Check.measured`."""
        return dict(self._state.reference.figures)

    @property
    def history(self) -> pd.DataFrame:
        """A line for each of the latest 1,000 batches, by its number from 1.

        It has the `rows` and `labels`; whether the alarms `inputs` and `errors` stood; the largest `change`
        in a share of the recent inputs; the estimate with its `lower` and `upper` ends; the figures that were
        measured; and the first five `columns` that had moved.
        """
        name = "accuracy" if self._state.reference.error_model.is_classification else "mae"
        names = [
            "batch",
            "rows",
            "labels",
            "inputs",
            "errors",
            "change",
            f"estimated_{name}",
            "lower",
            "upper",
        ]
        return pd.DataFrame(self._state.history, columns=[*names, *self.reference, "columns"]).set_index(
            "batch"
        )

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draws the history, with the batches at which an alarm stood, and returns the Matplotlib figure.

        Args:
            figure: the figure to draw in; by default a new one.
        """
        return plot_history(self.history, self.reference, figure)

    def reset(self, *, false_alarm_rate: float | None = None) -> None:
        """Forgets every batch, and keeps the reference. The chance of a false alarm then counts anew.

        Args:
            false_alarm_rate: a new one; by default it stays.
        """
        reference = self._state.reference
        changes: dict[str, Any] = {}
        if false_alarm_rate is not None:
            require_level(false_alarm_rate=false_alarm_rate)
            changes["rate"] = false_alarm_rate / 2
        reference.inputs = dataclasses.replace(reference.inputs, tracks=[], **changes)
        reference.errors = reference.errors and dataclasses.replace(reference.errors, tracks=[], **changes)
        self._state.history = []

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the monitor, without its model, to one file.

        Args:
            path: a file's name, such as `"monitor.npz"`. An earlier save of this monitor is replaced.
            overwrite: whether to replace any other file too.
        """
        if not overwrite and exists(path) and not self._is_saved_at(path):
            raise FileExistsError(
                f"'{path}' exists, and is not this monitor's file. Choose another, or pass `overwrite=True`."
            )
        storage.write(self._state, path)

    def _is_saved_at(self, path: PathLike) -> bool:
        try:
            return storage.read(path, _SAVED).identity() == self._state.identity()
        except ValueError:
            return False

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> Self:
        """Reads a saved monitor, which goes on exactly as if it had never stopped.

        Args:
            path: the file that `save` wrote.
            model: the model or estimator that it watches; None if it watches logged responses.
        """
        monitor = cls.__new__(cls)
        monitor._state, monitor._model = storage.read(path, _SAVED), model
        if model is None and monitor._state.fingerprint:
            raise ValueError("Expected the model that this monitor watches: `Monitor.load(path, model)`.")
        if model is not None and not monitor._state.fingerprint:
            raise ValueError("Expected no model, since this monitor watches logged responses.")
        monitor._checked_source()
        return monitor


def _source(model: Any, output: str | None, classes: list[Any] | None) -> Logged | Predicted:
    return Logged(output, classes) if model is None else Predicted(front_of(model), output)
