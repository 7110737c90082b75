"""`evaluate`: accuracy, calibration and out-of-distribution detection in one call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._inputs.batch import JoinedArrays, rows_in
from bayesian_layers.calibration.conformal.regions import Conformal
from bayesian_layers.evaluation.bootstrap import Bootstrap, Estimate, detection_estimates
from bayesian_layers.evaluation.figures import all_metrics, row_values
from bayesian_layers.evaluation.ood import ood_scores
from bayesian_layers.evaluation.served import ServedRegions
from bayesian_layers.metrics import LabelCountCrossEntropy
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import output_name, require_fitted
from bayesian_layers.model.fronts import takes_estimator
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
    """

    test: dict[str, Estimate]
    ood: dict[str, dict[str, Estimate]]
    rows: Columns = dataclasses.field(repr=False)
    test_scores: Columns = dataclasses.field(repr=False)
    ood_scores: Columns = dataclasses.field(repr=False)

    def __str__(self) -> str:
        lines = {"figure": "value (95% interval)", **self.test}
        lines |= {
            f"{name} by {score}": value for score, each in self.ood.items() for name, value in each.items()
        }
        return "\n".join(f"{name:<{max(map(len, lines))}}  {value}" for name, value in lines.items())


@takes_estimator
def evaluate(
    model: BayesianModel,
    x: Any,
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
) -> Evaluation:
    """Measures a model's accuracy, calibration and out-of-distribution detection, with 95% intervals.

    ```python
    result = bl.evaluation.evaluate(model, x_test, y_test, ood=x_foreign)
    print(result)
    ece, auroc = result.test["ece"].value, result.ood["entropy"]["auroc"].value
    ```

    The rows are read once, and only a few numbers are kept for each.

    Args:
        model: a `BayesianModel` or estimator. Its own `samples` and `seed` set the draws.
        x: test inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        ood: inputs from another distribution, as arrays or a data set.
        scores: more out-of-distribution scores by name, beside those of `ood_scores`. Each is a function from
            a batch of inputs to `[rows]`, such as a `NearestNeighbors` object.
        label_counts: how many annotators chose each class, `[rows, classes]`, in the order of the rows. It
            adds `human_cross_entropy`.
        batch_size: how many rows to predict at a time.
        resamples: the number of bootstrap resamples behind each interval.
        seed: seeds the bootstrap, and the randomised `cdf` of counts.
        sample_weight: as in `fit`, for the metrics in `test`. Masked and ignored targets are left out.
        output: for a model with several outputs, the name of the one to evaluate.
    """
    scored = output_name(model, output)
    require_count(batch_size=batch_size, resamples=resamples)
    rows, inside, outside = JoinedArrays(), JoinedArrays(), JoinedArrays()
    bootstraps: list[Bootstrap] = []
    seen, random = 0, np.random.default_rng([seed, 1])
    guarantees = [s for s in model.stages if isinstance(s, Conformal) and (s.output or "") == scored]
    served = [ServedRegions(stage, resamples=resamples, seed=seed) for stage in guarantees]
    if guarantees:
        require_fitted(model, guarantees)

    for batch, predictive in predicted(model, labelled(model, x, y, sample_weight), batch_size, scored):
        if not bootstraps:
            groups = [all_metrics(predictive), {"human_cross_entropy": LabelCountCrossEntropy()}]
            bootstraps = [Bootstrap(group, resamples=resamples, seed=seed) for group in groups]
        bootstraps[0].update(batch.y, predictive, batch.weight)
        for regions in served:
            regions.update(batch, predictive)
        seen += len(predictive)
        if label_counts is not None and seen <= len(label_counts):
            bootstraps[1].update(label_counts[seen - len(predictive) : seen], predictive, batch.weight)
        rows.add(row_values(batch, predictive, random))
        inside.add(_all_scores(batch.x, predictive, scores))
    if label_counts is not None and len(label_counts) != seen:
        raise ValueError(f"Expected `label_counts` for each of the {seen} rows; got {len(label_counts)}.")
    figures = bootstraps[0].figures() | ({} if label_counts is None else bootstraps[1].figures())
    for regions in served:
        figures |= regions.bootstrap.figures()
    if np.isnan(figures.get("normalized_disagreement", [0])[0]):  # There is no error to divide by.
        del figures["normalized_disagreement"]
    for inputs in () if ood is None else input_batches(model, ood, batch_size):
        if rows_in(inputs):
            outside.add(_all_scores(inputs, batch_predictive(model, inputs, scored), scores))
    test_scores, foreign = inside.arrays(), outside.arrays()
    if ood is not None and not foreign:
        raise ValueError("Expected some rows in `ood`; got none.")
    return Evaluation(
        test={name: Estimate.of(values) for name, values in figures.items()},
        ood={
            name: detection_estimates(test_scores[name], foreign[name], resamples=resamples, seed=seed)
            for name in foreign
        },
        rows=rows.arrays(),
        test_scores=test_scores,
        ood_scores=foreign,
    )


def _all_scores(inputs: Any, predictive: Predictive, scores: Scores | None) -> Columns:
    further = {name: np.asarray(score(inputs)) for name, score in (scores or {}).items()}
    for name, values in further.items():
        if values.shape != (len(predictive),):
            raise ValueError(f"Expected {name!r} to give one number for each row; got shape {values.shape}.")
    return ood_scores(predictive) | further
