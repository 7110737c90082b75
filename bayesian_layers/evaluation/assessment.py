"""`evaluate`: accuracy, calibration and out-of-distribution detection in one call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._inputs.batch import JoinedArrays, rows_in
from bayesian_layers._inputs.sources import Data, is_stream
from bayesian_layers._inputs.weights import row_weight
from bayesian_layers._progress import progress
from bayesian_layers.evaluation.bootstrap import Bootstrap, Estimate, detection_estimates, estimates
from bayesian_layers.evaluation.figures import all_metrics, row_values
from bayesian_layers.evaluation.logs import read_responses
from bayesian_layers.evaluation.ood import ood_scores
from bayesian_layers.evaluation.paired import Groups, independent_units
from bayesian_layers.evaluation.response_figures import (
    response_bootstraps,
    response_rows,
    response_scores,
    target_weights,
    undetermined,
)
from bayesian_layers.evaluation.served import served_regions
from bayesian_layers.evaluation.versions import Rows, Version, batches_of, joined, served
from bayesian_layers.metrics import LabelCountCrossEntropy
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import output_name
from bayesian_layers.model.held_out import batch_predictive, input_batches, labelled, predicted
from bayesian_layers.predictive import Predictive

Columns = dict[str, np.ndarray]
Scores = Mapping[str, Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Print it for a table.

    Attributes:
        test: an `Estimate` for each metric, by name. With a guarantee attached, `conformal_coverage` and
            `conformal_size` score the sets or intervals that are served.
        ood: for each score, its `auroc`, `aupr` and `fpr_at_95_tpr`. Empty without out-of-distribution rows.
        rows: values for each row, for `bl.plots`. For classes: `confidence` (the top probability), `correct`
            and `label`. For regression: `error` (target minus mean), `variance`, and `cdf` at the target. For
            counts `cdf` is the randomised PIT, so that it is uniform if the model is right.
        test_scores: each out-of-distribution score of each test row, by the score's name.
        ood_scores: the same for the out-of-distribution rows.
        notes: sentences on what was left out, and why.
        resampled: each metric's value, followed by its value in each resample.
        units: how many independent rows these count as, given their weights and groups.
    """

    test: dict[str, Estimate]
    ood: dict[str, dict[str, Estimate]]
    rows: Columns = dataclasses.field(repr=False)
    test_scores: Columns = dataclasses.field(repr=False)
    ood_scores: Columns = dataclasses.field(repr=False)
    notes: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    resampled: Columns = dataclasses.field(default_factory=dict, repr=False, kw_only=True)
    units: float = dataclasses.field(default=0.0, repr=False, kw_only=True)

    def __str__(self) -> str:
        lines = {"figure": "value (95% interval)", **self.test}
        lines |= {
            f"{name} by {score}": value for score, each in self.ood.items() for name, value in each.items()
        }
        table = [f"{name:<{max(map(len, lines))}}  {value}" for name, value in lines.items()]
        return "\n".join([*table, *self.notes])


class _Figures(dict[str, Estimate]):
    """Says why a figure is not there."""

    reason = ""

    def __missing__(self, name: str) -> Estimate:
        raise KeyError(f"Expected one of {list(self)}; got {name!r}. {self.reason}".strip())


@progress("Evaluating")
def evaluate(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    ood: Any = None,
    scores: Scores | None = None,
    label_counts: Any = None,
    batch_size: int | None = None,
    resamples: int = 200,
    seed: int = 0,
    sample_weight: Any = None,
    output: str | None = None,
    groups: Any = None,
    classes: Any = None,
) -> Evaluation:
    """Measures a model's accuracy, calibration and out-of-distribution detection, with 95% intervals.

    ```python
    result = bl.evaluation.evaluate(model, x_test, y_test, ood=x_foreign)
    print(result)
    ece, auroc = result.test["ece"].value, result.ood["entropy"]["auroc"].value
    ```

    The rows are read once, and only a few numbers are kept for each.

    With no model at hand, `evaluate(responses, y)` scores what was served. It gives the figures that the
    responses determine, and its `notes` name the others.

    Args:
        model: a `BayesianModel` or estimator. Its own `samples` and `seed` set the draws. Or the path of a
            `.keras` file or of an export. Or logged responses: a dict of arrays, as an export returns; TF
            Serving's JSON, as a dict, text or file; or a list of those.
        x: test inputs, as arrays or a frame; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        ood: inputs from another distribution, as arrays or a data set; beside responses, their responses.
        scores: more out-of-distribution scores by name, beside those of `ood_scores`. Each is a function from
            a batch of inputs to `[rows]`, such as a `NearestNeighbors` object.
        label_counts: how many annotators chose each class, `[rows, classes]`, in the order of the rows. It
            adds `human_cross_entropy`.
        batch_size: how many rows to predict at a time.
        resamples: the number of bootstrap resamples behind each interval.
        seed: seeds the bootstrap, and the randomised `cdf` of counts.
        sample_weight: as in `fit`, for the metrics in `test`. Masked and ignored targets are left out.
        output: for a model with several outputs, the name of the one to evaluate.
        groups: each row's group, such as a patient or a week, or the name of that column of `x`. A group's
            rows are resampled together. By default: the column that an estimator was trained by, or else the
            copies of a row. False takes all rows to be independent.
        classes: for an export or responses, each class's label in the order of `mean`. It is needed if `y`
            holds labels that their `prediction` does not show.
    """
    require_count(batch_size=batch_size, resamples=resamples)
    version = Version.of(x if model is None else model)
    if version.log is not None and (model is None or (y is None and not is_stream(x))):
        x, y = None, y if model is None else x
    front = version.front
    inputs = front.inputs(x) if front else x
    together = Groups.of(groups, x, y, [version.schema], inputs)
    options = {"resamples": resamples, "seed": seed, "groups": together.numbers}
    if front is None:
        if scores:
            raise ValueError("Expected a model for `scores`; got an export or its responses.")
        rows = joined(list(batches_of(x, y, sample_weight)))
        found = _of_responses(version, rows, ood, label_counts, output, classes, batch_size, options)
    elif classes is not None:
        raise ValueError("Expected `classes` only for an export or responses. Give a model class numbers.")
    else:
        name = output_name(front.model, output)
        weight = front.column(x, sample_weight) if isinstance(sample_weight, str) else sample_weight
        data = labelled(front.model, inputs, front.targets(y), weight)
        found = _of_model(
            front.model, data, front.inputs(ood), scores, label_counts, name, batch_size, options
        )
    if ood is not None and not found.outside:
        raise ValueError("Expected some rows in `ood`, with a score of their uncertainty; got none.")
    figures = {name: values for one in found.bootstraps for name, values in one.figures().items()}
    if np.isnan(figures.get("normalized_disagreement", [0])[0]):  # There is no error to divide by.
        del figures["normalized_disagreement"]
    units = independent_units(found.weight, together.numbers)
    test = _Figures(estimates(figures, units))
    test.reason = " ".join(found.notes[-1:])
    return Evaluation(
        test=test,
        ood={
            name: detection_estimates(found.inside[name], values, resamples=resamples, seed=seed)
            for name, values in found.outside.items()
            if name in found.inside
        },
        rows=found.rows,
        test_scores=found.inside,
        ood_scores=found.outside,
        notes=(*together.notes, *found.notes),
        resampled=figures,
        units=units,
    )


class _Found(NamedTuple):
    bootstraps: list[Bootstrap]
    rows: Columns
    weight: np.ndarray
    inside: Columns
    outside: Columns
    notes: list[str]


def _of_model(
    model: BayesianModel,
    data: Data,
    ood: Any,
    scores: Scores | None,
    label_counts: Any,
    output: str,
    batch_size: int | None,
    options: dict[str, Any],
) -> _Found:
    rows, weights, inside, outside = JoinedArrays(), JoinedArrays(), JoinedArrays(), JoinedArrays()
    bootstraps: list[Bootstrap] = []
    seen, random = 0, np.random.default_rng([options["seed"], 1])
    regions = served_regions(model, output, **options)
    for batch, predictive in predicted(model, data, batch_size, output):
        if not bootstraps:
            bootstraps = [Bootstrap(all_metrics(predictive), **options)]
            bootstraps += [] if label_counts is None else [_of_votes(options)]
        bootstraps[0].update(batch.y, predictive, batch.weight)
        for region in regions:
            region.update(batch, predictive)
        seen += len(predictive)
        if label_counts is not None and seen <= len(label_counts):
            bootstraps[1].update(label_counts[seen - len(predictive) : seen], predictive, batch.weight)
        rows.add(row_values(batch, predictive, random))
        weights.add({"weight": row_weight(batch.masked_weight(predictive.mask))})
        inside.add(_all_scores(batch.x, predictive, scores))
    _require_votes(label_counts, seen)
    for inputs in () if ood is None else input_batches(model, ood, batch_size):
        if rows_in(inputs):
            outside.add(_all_scores(inputs, batch_predictive(model, inputs, output), scores))
    bootstraps += [region.bootstrap for region in regions]
    return _Found(
        bootstraps, rows.arrays(), weights.arrays()["weight"], inside.arrays(), outside.arrays(), []
    )


def _of_responses(
    version: Version,
    rows: Rows,
    ood: Any,
    label_counts: Any,
    output: str | None,
    classes: Any,
    batch_size: int | None,
    options: dict[str, Any],
) -> _Found:
    (name, (responses,), y, sample_weight), *others = served([version], rows, output, [classes], batch_size)
    if others:
        raise ValueError(
            f"Expected `output` to be one of {[name, *(one[0] for one in others)]}. Received: None"
        )
    notes: list[str] = []
    weight = target_weights([responses], y, sample_weight, notes)
    bootstraps = response_bootstraps(responses, y, weight, **options)
    _require_votes(label_counts, len(responses))
    if label_counts is not None:
        bootstraps.append(_of_votes(options))
        bootstraps[-1].update(label_counts, np.nan_to_num(responses.class_probabilities), weight)
    outside = {}
    if ood is not None:
        if version.export:
            ood = version.export.predict(
                joined([(x, None, None) for x, _, _ in batches_of(ood, None, None)])[0]
            )
        outside = response_scores(read_responses(ood, output=name))
    notes.append(undetermined(responses))
    values = response_rows(responses, y, weight)
    return _Found(
        bootstraps, values, np.asarray(row_weight(weight)), response_scores(responses), outside, notes
    )


def _of_votes(options: dict[str, Any]) -> Bootstrap:
    return Bootstrap({"human_cross_entropy": LabelCountCrossEntropy()}, **options)


def _require_votes(label_counts: Any, rows: int) -> None:
    if label_counts is not None and len(label_counts) != rows:
        raise ValueError(f"Expected `label_counts` for each of the {rows} rows; got {len(label_counts)}.")


def _all_scores(inputs: Any, predictive: Predictive, scores: Scores | None) -> Columns:
    further = {name: np.asarray(score(inputs)) for name, score in (scores or {}).items()}
    for name, values in further.items():
        if values.shape != (len(predictive),):
            raise ValueError(f"Expected {name!r} to give one number for each row; got shape {values.shape}.")
    return ood_scores(predictive) | further
