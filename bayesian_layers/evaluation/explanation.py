"""`explain`: which inputs make a row uncertain."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from bayesian_layers._arguments import require_choice, require_count
from bayesian_layers._inputs.batch import pick
from bayesian_layers._inputs.sources import is_stream
from bayesian_layers._inputs.typical import LEVELS, MOST_COLUMNS
from bayesian_layers._inputs.weights import spread
from bayesian_layers._progress import progress
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.evaluation.attribution import Parts, integrated_gradients, shapley_values
from bayesian_layers.evaluation.baseline import made_up_rows
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import likelihoods_of, output_name, reader_of
from bayesian_layers.model.fronts import Front, front_of

_MEASURES = {"total": ("variance", "entropy"), "epistemic": ("epistemic_variance", "mutual_information")}
_MOST_REFERENCES = 64
_MOST_FOR_IMAGES = 8  # Each one costs a path of gradients.
_PATCHES = 8  # Along each side of an image whose network has no gradient.
_TABLE_BATCH = 2048


@progress("Explaining")
def explain(
    model: Any,
    x: Any,
    *,
    uncertainty: str = "total",
    reference: Any = None,
    output: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Tells which inputs make each row uncertain: by column for a table, and by pixel for an image.

    ```python
    parts = bl.evaluation.explain(regressor, frame)
    main_cause = parts.idxmax(axis=1)
    ```

    A row's parts add up to its uncertainty less that of a baseline, which is the same for every row. So a
    positive part adds doubt, and a negative one removes some. Columns get Shapley values, and pixels get
    integrated gradients.

    Args:
        model: a `BayesianModel` or an estimator. Its recalibration counts.
        x: one row or more, as a frame or arrays.
        uncertainty: `"total"` explains the entropy, or a regression's variance. `"epistemic"` explains the
            part that more data would remove: the mutual information, or the epistemic variance. Several
            targets are averaged.
        reference: ordinary rows to use as the baseline. Of many, 64 are drawn, or 8 images. By default, rows
            are made up from typical values of each training column, and an image is compared with a blank.
        output: for a model with several outputs, the name of the one to explain.
        batch_size: how many rows to predict at a time.
        seed: seeds the baseline, and the orders in which columns are tried.

    Returns:
        The parts, in the form and shape of `x`. A column that the model does not read gets 0. A DataFrame's
        `attrs["baseline"]` is the baseline's uncertainty.
    """
    front = front_of(model)
    require_count(batch_size=batch_size)
    require_choice("uncertainty", uncertainty, tuple(_MEASURES))
    if isinstance(x, pd.Series) and set(match_spelling(list(map(str, x.index)), front.columns)):
        x = x.to_frame().T.infer_objects()  # One row of a frame.
    structure, rows = _read(front, x)
    is_small = all(part.ndim <= 2 for part in rows)
    measure = _Measure(
        front.model,
        structure,
        output_name(front.model, output),
        batch_size or (_TABLE_BATCH if is_small else None),
    )
    first = measure.predictive([part[:1] for part in rows]).parameters
    if uncertainty == "epistemic" and first.draws.shape[1] == 1 and first.latent_variance is None:
        raise ValueError(
            "Expected a model with several draws, to have an epistemic uncertainty; this one makes one. Use "
            'uncertainty="total", or a method such as an ensemble.'
        )
    measure = dataclasses.replace(measure, uncertainty=uncertainty)
    dense = [place for place, part in enumerate(rows) if _is_dense(front, part)]
    random, most = np.random.default_rng(seed), _MOST_FOR_IMAGES if dense else _MOST_REFERENCES
    if reference is None:
        baselines = made_up_rows(front.model, rows, seed)
        # Columns drawn one by one can make a row that is like no real one, which the model would doubt.
        doubts = dataclasses.replace(measure, uncertainty="epistemic")(baselines)
        chosen = np.argsort(doubts, kind="stable")[: min(len(LEVELS), most)]
    else:
        baselines = _read(front, reference)[1]
        if (shapes := [part.shape[1:] for part in baselines]) != [part.shape[1:] for part in rows]:
            raise ValueError(f"Expected `reference` rows of the shape of those in x; got {shapes}.")
        chosen = random.permutation(len(baselines[0]))[:most]
    baselines = [part[chosen] for part in baselines]
    parts = _attributed(measure, rows, baselines, dense, random)
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError(
            "Expected a finite uncertainty for these rows and the baseline; got NaN or infinity. If "
            "`predict` answers these rows, pass some ordinary ones as `reference=`."
        )
    found = _in_form_of(x, front, tf.nest.pack_sequence_as(structure, parts))
    if isinstance(found, pd.DataFrame):
        name = _MEASURES[uncertainty][likelihoods_of(front.model)[measure.output].is_classification]
        found.attrs = {"baseline": float(np.mean(measure(baselines))), "uncertainty": name}
    return found


@dataclasses.dataclass(frozen=True)
class _Measure:
    """Each row's uncertainty, from a flat list of inputs. It is differentiable."""

    model: BayesianModel
    structure: Any
    output: str
    batch_size: int | None
    uncertainty: str = "total"

    def _predictives(self, parts: Sequence[Any]) -> Any:
        inputs, names = tf.nest.pack_sequence_as(self.structure, parts), list(likelihoods_of(self.model))
        # Fresh draws for each call would pass for the inputs' effects.
        for found in self.model.iter_predictive(
            inputs, seed=self.model.seed or 0, batch_size=self.batch_size
        ):
            yield found[names.index(self.output)] if isinstance(found, list) else pick(found, self.output)

    def predictive(self, parts: Sequence[Any]) -> Any:
        return next(self._predictives(parts))

    def __call__(self, parts: Sequence[Any]) -> tf.Tensor:
        found = []
        for predictive in self._predictives(parts):
            values = getattr(predictive, _MEASURES[self.uncertainty][predictive.likelihood.is_classification])
            mask = (
                1.0 if predictive.mask is None else spread(tf.cast(predictive.mask, "float32"), values.ndim)
            )
            mask, axes = mask * tf.ones_like(values), list(range(1, values.ndim))
            total = tf.reduce_sum(tf.math.multiply_no_nan(values, mask), axes)
            found.append(tf.math.divide_no_nan(total, tf.reduce_sum(mask, axes)))
        return tf.concat(found, 0)


def _read(front: Front, x: Any) -> tuple[Any, Parts]:
    """The structure of the model's inputs, and each as an array of a type that any baseline fits in."""
    if is_stream(x):
        raise ValueError("Expected a frame or arrays to explain; got a data set. Pass one of its batches.")
    signature = reader_of(front.model).signature
    arrays = signature.arrays(front.inputs(x))
    parts = [np.asarray(part) for part in tf.nest.flatten(arrays)]
    if not len(parts[0]):
        raise ValueError("Expected some rows. Received empty arrays.")
    first = signature.tensors(tf.nest.pack_sequence_as(arrays, [part[:1] for part in parts]))
    for place, (part, taken) in enumerate(zip(parts, tf.nest.flatten(first), strict=True)):
        if taken.dtype.is_floating:
            parts[place] = part.astype(np.float64 if place in signature.origins else taken.dtype.name)
        elif taken.dtype == tf.string:
            parts[place] = part.astype(object)
    return tf.nest.map_structure(lambda _: 0, arrays), parts


def _is_dense(front: Front, part: np.ndarray) -> bool:
    """Whether it has too many entries to try one by one, as an image has."""
    if front.columns or part.dtype.kind not in "fiu":
        return False
    return part.ndim > 3 or (part.ndim == 3 and part.dtype.kind == "f") or part[0].size > MOST_COLUMNS


def _attributed(
    measure: _Measure, rows: Parts, baselines: Parts, dense: list[int], random: np.random.Generator
) -> Parts:
    """A baseline's images turn into the row's first, and then its columns do."""
    found = [np.zeros(part.shape) for part in rows]
    by_gradient = dense if all(rows[place].dtype.kind == "f" for place in dense) else []
    for row, start in np.ndindex(len(rows[0]), len(baselines[0]) if by_gradient else 0):
        ends = [part[row] for part in rows], [part[start] for part in baselines]
        if (shares := integrated_gradients(measure, *ends, by_gradient)) is None:
            found, by_gradient = [np.zeros(part.shape) for part in rows], []
            break
        for place, share in zip(by_gradient, shares, strict=True):
            found[place][row] += share / len(baselines[0])
    players, count = [], 0
    for place, part in enumerate(rows):
        own = _patches(part.shape[1:]) if place in dense else np.arange(part[:1].size).reshape(part.shape[1:])
        players.append(np.full_like(own, -1) if place in by_gradient else count + own)
        count = max(count, players[-1].max() + 1)
    if count:
        rounds = -(-(len(LEVELS) if count <= MOST_COLUMNS // 4 and not dense else 4) // len(baselines[0]))
        orders = np.stack([random.permutation(count) for _ in range(rounds * len(baselines[0]))])
        values = shapley_values(measure, rows, baselines, players, orders)
        for place, own in enumerate(players):
            if place not in by_gradient:
                found[place] = values[:, own] / np.bincount(own.ravel())[own]
    return found


def _patches(shape: tuple[int, ...]) -> np.ndarray:
    """Numbers the cells of a grid over the first two axes; or runs along a single one."""
    cells = np.zeros(shape, int)
    for axis, size in enumerate(shape[:2]):
        count = min(size, _PATCHES if len(shape) > 1 else _PATCHES**2)
        cells = cells * count + spread(np.arange(size) * count // size, len(shape) - axis)
    return cells


def _in_form_of(x: Any, front: Front, parts: Any) -> Any:
    """`parts` has the structure of the model's inputs."""
    is_frame = hasattr(x, "columns") or (front.is_estimator and isinstance(x, dict))
    schema, signature = front.model.schema, reader_of(front.model).signature
    if not is_frame and not (front.is_estimator and schema):
        return list(parts) if isinstance(x, list) and isinstance(parts, tuple) else parts
    labels = list(getattr(x, "columns", x)) if is_frame else list(range(np.shape(x)[1]))
    names = list(map(str, labels))
    if schema and front.columns:
        by_name = front.by_column(parts)
        spelled = {own: name for name, own in match_spelling(list(by_name), names).items()}
        by_position = len(spelled) < len(set(by_name) - {schema.groups})
        names = list(schema.header) if by_position else [spelled.get(name, "") for name in names]
    elif tf.nest.is_nested(parts):
        keys = sorted(parts) if isinstance(parts, dict) else [spec.name for spec in signature.spec]
        by_name = dict(zip(keys, tf.nest.flatten(parts), strict=True))
    elif signature.columns:
        by_name = dict(zip(signature.columns, parts.T, strict=True))
    else:
        names = list(map(str, range(len(labels))))
        by_name = dict(zip(names, parts.T, strict=True))
    rows = len(tf.nest.flatten(parts)[0])
    values = np.stack(
        [by_name[name].reshape(rows) if name in by_name else np.zeros(rows) for name in names], 1
    )
    if not is_frame:
        return values
    return pd.DataFrame(values, x.index if isinstance(x, pd.DataFrame) else None, labels)
