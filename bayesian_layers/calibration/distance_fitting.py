"""Fits distance scaling: as much doubt of shifted rows as pays, at a small cost on ordinary ones."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, join, pieces, unpack
from bayesian_layers._inputs.sources import BATCH_SIZE, Data
from bayesian_layers._progress import progress
from bayesian_layers.calibration._attaching import attach_fitted, replacing
from bayesian_layers.calibration._logits import as_logits, pooled
from bayesian_layers.calibration.distance_scaling import DistanceScaling, doubted, log_distance
from bayesian_layers.calibration.layer_distance import LayerDistance
from bayesian_layers.calibration.perturbations import KINDS, perturbed
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import (
    fix_seed,
    output_shape,
    reader_of,
    require_fitted,
    rows_at_once,
    served_predictive,
)
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.gathered import HeldOut, gathered_with_rows
from bayesian_layers.model.held_out import labelled, require_end
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.predictive import Parameters, Predictive

_FEWEST_ROWS, _MOST_ROWS, _COPIES = 20, 6000, 3600
_MOST_LAYERS, _MOST_FEATURES, _MOST_ENTRIES = 4, 1536, 2**19
# What ordinary rows may lose: a share of a classifier's NLL, or nats of a regression's for each target; and
# on average so much confidence, or that share of their precision in deviations.
_NLL_SHARE, _NATS, _CHANGE = 0.06, 0.01, 0.02
# Of the start and the steepness, in deviations of the ordinary rows' log distances; and of log(level).
_STARTS, _BOUNDS = (1.5, 30.0), ((0.75, 6.0), (-6.0, 6.0))
_MOST_TRIALS = 20


@takes_estimator
@progress("Calibrating")
def fit_distance_scaling(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    training_data: Any,
    shifted_data: Any = None,
    batch_size: int | None = None,
    output: str | None = None,
) -> Any:
    """Keeps a model calibrated when its inputs shift, by doubting rows that are unlike the training data.

    ```python
    bl.calibration.fit_distance_scaling(model, x_val, y_val, training_data=(x, y))
    confidence = model.predict(x_test + 5)["confidence"]  # Lower, for rows that are far.
    ```

    It lowers a row's confidence, or widens its interval, by the row's distance from the training rows in the
    network's hidden layers. The predicted class or mean stays, and rows like the training data change little.
    Prediction takes no further pass. The model keeps summaries of the training rows, and none of the rows.

    Do this after a temperature, and before fitting conformal sets or decision thresholds: it removes those,
    with a warning.

    The distance is Mahalanobis's, to the nearest class, in the inputs of up to four later layers, or in a
    frozen backbone's outputs. Its cost is learned from copies of `x`: images are translated, sheared,
    mirrored, striped, solarized or partly erased; numbers get noise; and cells, tokens and words are swapped
    between rows. On `x` itself, the NLL may rise by about 6% and the mean confidence fall by about 2 points.
    In a regression the limits are 0.01 nats, and intervals 2% wider on average.

    Args:
        model: a trained `BayesianModel` or estimator.
        x: held-out inputs like the training rows, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        training_data: the training rows or some of them, as `(x, y)` or a data set. Up to 6,000 are used.
        shifted_data: `(x, y)` or a data set of labelled rows under the shifts that you expect. By default
            it makes perturbed copies of `x`.
        batch_size: how many rows to predict at a time.
        output: for a model with several outputs, the one to calibrate. By default, each.

    Returns:
        The `DistanceScaling` stage. For several outputs, a dict of stages by name.
    """
    return _attach(model, (x, y, None), training_data, shifted_data, batch_size, output)


@refit.register
def _(stage: DistanceScaling, model: BayesianModel, rows: NewRows) -> None:
    _attach(model, (rows.validation, None, None), rows.training, None, None, stage.output, stage)


def _attach(
    model: BayesianModel,
    validation: tuple[Any, Any, Any],
    training_data: Any,
    shifted_data: Any,
    batch_size: int | None,
    output: str | None,
    earlier: DistanceScaling | None = None,
) -> Any:
    require_end(known := unpack(training_data)[0])
    training = reader_of(model).read(known, labelled=False).rereadable(math.inf)
    given = None if shifted_data is None else labelled(model, *unpack(shifted_data)[:3]).rereadable(math.inf)
    fix_seed(model)

    def fit(data: Data, name: str) -> DistanceScaling:
        with replacing(model, DistanceScaling, name):
            require_fitted(model, [stage for stage in model.stages if stage.adjusts])
            reading = _Reading(model, name, batch_size)
            layers, distance = reading.summary(training, earlier)
            ordinary = list(reading.sample(data.rereadable(math.inf)))
            near = reading.measured(ordinary, layers, distance, "the validation rows")
            shifted = reading.sample(given) if given else reading.copies(ordinary)
            far = reading.measured(shifted, layers, distance, "`shifted_data`" if given else None)
            return DistanceScaling(distance=distance, layers=layers, **_best_settings(near, far))

    return attach_fitted(model, fit, validation, output, lambda _: True)


class _Measured(NamedTuple):
    """Rows with their targets, and each one's log distance."""

    rows: HeldOut
    distances: tf.Tensor


@dataclasses.dataclass
class _Reading:
    """Runs one output of a model on samples of rows."""

    model: BayesianModel
    name: str
    batch_size: int | None

    def sample(self, data: Data) -> Iterator[Batch]:
        """A random share of the rows, in batches that are large enough to perturb where the shapes allow."""
        share, random = _MOST_ROWS / data.count(), np.random.default_rng(0)
        chosen = (_some(batch, random.random(int(batch.rows)) < share) for batch in data.batches())
        for _, alike in itertools.groupby(chosen, _shapes):
            waiting: list[Batch] = []
            for batch in alike:
                waiting.append(batch._replace(extras=None))
                if sum(int(one.rows) for one in waiting) >= BATCH_SIZE // 2:
                    yield join(waiting)
                    waiting = []
            if sum(int(one.rows) for one in waiting):
                yield join(waiting)

    def _run(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Predictive, dict[int, tf.Tensor]]]:
        for whole in batches:
            for batch in pieces(
                whole, int(min(self.batch_size or math.inf, rows_at_once(self.model, whole.x)))
            ):
                yield batch, *served_predictive(self.model, batch.x, self.name, with_hidden=True)

    def summary(self, data: Data, earlier: DistanceScaling | None) -> tuple[list[int], LayerDistance]:
        """Chooses the layers, and summarises the rows by their predicted classes."""
        layers, parts, labels = list(earlier.layers) if earlier else [], [], []
        for batch, predictive, hidden in self._run(self.sample(data)):
            layers = layers or _chosen_layers(hidden, int(batch.rows))
            parts.append([hidden[place].numpy() for place in layers])
            classes: Any = predictive.class_probabilities
            has_one = classes is not None and math.prod(classes.shape[1:-1]) == 1
            labels.append(np.argmax(classes, -1).ravel() if has_one else np.zeros(len(predictive), int))
        each, classes = [np.concatenate(one) for one in zip(*parts, strict=True)], np.concatenate(labels)
        if earlier is not None:
            return layers, LayerDistance.of(
                np.hstack(each), classes, earlier.distance.units, earlier.distance
            )
        if len(classes) < _FEWEST_ROWS:
            raise ValueError(f"Expected at least {_FEWEST_ROWS} rows in `training_data`; got {len(classes)}.")
        sizes = [np.sqrt(np.mean(np.square(one, dtype=np.float64))) or 1.0 for one in each]
        units = np.repeat(1 / np.array(sizes), [one.shape[1] for one in each]).astype(np.float32)
        return layers, LayerDistance.of(np.hstack(each), classes, units)

    def copies(self, batches: list[Batch]) -> Iterator[Batch]:
        """Perturbed copies, with every kind of perturbation about as often as any other."""
        random, rows = np.random.default_rng(0), sum(int(batch.rows) for batch in batches)
        in_place = len(output_shape(self.model, self.name)) > 2
        size = min(_COPIES // KINDS, rows)
        turns = itertools.cycle(random.permutation(len(batches)))
        for turn in range(KINDS * max(round(size * len(batches) / rows), 1)):
            batch = batches[next(turns)]
            yield batch._replace(x=perturbed(batch.x, turn, random, in_place=in_place))

    def measured(
        self, batches: Iterable[Batch], layers: list[int], distance: LayerDistance, source: str | None
    ) -> _Measured:
        """`source` names the rows if they are the user's own, none of which may be left out."""
        distances = []

        def pairs() -> Iterator[tuple[Batch, Predictive]]:
            for batch, predictive, hidden in self._run(batches):
                distances.append(log_distance(distance, [hidden[place] for place in layers]))
                if predictive.likelihood.is_classification:  # Only the average of the draws is changed.
                    predictive = as_logits(predictive)
                    average = Parameters(pooled(predictive)[:, None])
                    predictive = Predictive(predictive.likelihood, average, mask=predictive.mask)
                yield batch.for_output(self.name), predictive

        rows, numbers = gathered_with_rows(pairs(), 4 * _MOST_ENTRIES)
        # A perturbed row may be one that the network cannot take, such as a negative exposure.
        usable = np.isfinite(rows.log_probs().numpy())
        if source and not usable.all():
            raise ValueError(
                f"Expected targets that the model finds possible, but {np.sum(~usable)} of {len(usable)} in "
                f"{source} have no finite likelihood. Correct their inputs or targets, or leave them out."
            )
        rows = HeldOut(rows.predictive[usable], rows.targets[usable], rows.weight[usable])
        return _Measured(rows, tf.gather(tf.concat(distances, 0), numbers[usable]))


def _some(batch: Batch, chosen: np.ndarray) -> Batch:
    return tf.nest.map_structure(lambda part: None if part is None else tf.boolean_mask(part, chosen), batch)


def _shapes(batch: Batch) -> list[Any]:
    return [part.shape[1:] for part in tf.nest.flatten(batch) if part is not None]


def _chosen_layers(hidden: dict[int, tf.Tensor], rows: int) -> list[int]:
    """A few that differ, spread evenly through the network's later half, with the last among them."""
    places: list[int] = []
    for place, values in sorted(hidden.items()):
        if len(values) == rows and not any(np.array_equal(values, hidden[other]) for other in places):
            places.append(place)
    if not places:
        raise ValueError("Expected a network with a layer that has a kernel, whose inputs can be measured.")
    places = places[-max(math.ceil(len(places) / 2), 3) :]
    for count in range(_MOST_LAYERS, 0, -1):
        chosen = sorted({places[round(i)] for i in np.linspace(len(places) - 1, 0, count)})
        if sum(hidden[place].shape[1] for place in chosen) <= _MOST_FEATURES:
            break
    return chosen


def _best_settings(near: _Measured, far: _Measured) -> dict[str, Any]:
    """Those of the lowest NLL on both kinds of row, within the limits on what ordinary rows lose."""
    if (count := len(near.distances)) < _FEWEST_ROWS:
        raise ValueError(f"Expected at least {_FEWEST_ROWS} validation rows; got {count}.")
    centre, upper = np.quantile(near.distances, [0.5, 0.95]).tolist()  # Only the far side matters.
    unit = (upper - centre) / 1.645 + 1e-2
    on_near, on_far = (_scorer(one.rows, (one.distances - centre) / unit) for one in (near, far))
    before, is_classes = near.rows.nll(), near.rows.predictive.likelihood.is_classification
    allowed = max(_NLL_SHARE * before, 1e-4) if is_classes else _NATS * float(np.mean(near.rows.weight))

    def cost(settings: Sequence[float]) -> float:
        return on_near(*settings)[0] + on_far(*settings)[0]

    def room(start: float, *others: float) -> float:
        nll, change = on_near(start, *others)
        return min(1 - (nll - before) / allowed, 1 - change / _CHANGE)

    @functools.cache
    def with_best_start(*others: float) -> tuple[float, ...]:
        """It is usually the earliest that the limits allow."""
        first, last = _STARTS
        if room(first, *others) < 0 < room(last, *others):
            first = scipy.optimize.brentq(room, first, last, others, rtol=0.01)
        starts = [start for start in (first, 1.3 * first, 2 * first) if room(start, *others) > -0.1]
        return min(((start, *others) for start in (*starts, last)), key=cost)

    # Where no row is beyond the start the cost is flat, and it is never smooth enough for gradients.
    found = scipy.optimize.minimize(
        lambda others: cost(with_best_start(*others)),
        [2.0, 0.0],
        method="Nelder-Mead",
        bounds=_BOUNDS,
        options={"initial_simplex": [[1.5, -0.5], [3.5, 0.0], [1.5, 1.5]], "maxfev": _MOST_TRIALS},
    )
    start, steepness, log_level = with_best_start(*found.x)
    return {
        "start": float(centre + start * unit),
        "steepness": float(steepness / unit),
        "level": math.exp(log_level),
    }


def _scorer(rows: HeldOut, distances: tf.Tensor) -> Callable[[float, float, float], tuple[float, float]]:
    """From the settings to the rows' NLL, and how much less sure they have become."""
    before = rows.predictive

    @tf.function(autograph=False)
    def scores(settings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        own = before.with_parameters(before.parameters)  # Its caches will hold this graph's tensors.
        after = doubted(own, settings[1] * (distances - settings[0]), tf.exp(settings[2]))
        if own.likelihood.is_classification:
            return rows.log_probs(after), own.confidence - after.confidence
        return rows.log_probs(after), 1 - tf.sqrt((own.variance + 1e-30) / (after.variance + 1e-30))

    @functools.cache
    def score(*settings: float) -> tuple[float, float]:
        log_probs, changes = (np.float64(part) for part in scores(tf.constant(settings, tf.float32)))
        return -float(log_probs.mean()), float(np.nan_to_num(changes).mean())

    return score
