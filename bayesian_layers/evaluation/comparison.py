"""`compare`: whether a new version of a model is better than the old one, on the same rows."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesian_layers._arguments import require_count
from bayesian_layers._inputs.batch import pick
from bayesian_layers._inputs.sources import BATCH_SIZE, is_stream
from bayesian_layers._inputs.weights import as_weight, product, row_weight
from bayesian_layers._progress import progress
from bayesian_layers.data.errors import listed
from bayesian_layers.evaluation.bootstrap import SHARES, Bootstrap
from bayesian_layers.evaluation.figures import all_metrics
from bayesian_layers.evaluation.paired import FEWEST_UNITS, Groups, independent_units, paired_interval
from bayesian_layers.evaluation.response_figures import response_bootstraps, target_weights, undetermined
from bayesian_layers.evaluation.responses import Responses, as_text
from bayesian_layers.evaluation.served import served_regions
from bayesian_layers.evaluation.versions import Rows, Version, batches_of, joined, outputs_to_score, served
from bayesian_layers.model.access import likelihoods_of, rows_at_once
from bayesian_layers.model.fronts import Front
from bayesian_layers.model.held_out import batch_predictive, input_batches, labelled
from bayesian_layers.model.outputs import output_key

_COLUMNS = ["old", "new", "difference", "lower", "upper"]


@dataclasses.dataclass
class _Scored:
    """One output: the old and the new version's figures, and each row's weight."""

    output: str
    bootstraps: Sequence[Sequence[Bootstrap]]
    weight: np.ndarray


@progress("Comparing")
def compare(
    old: Any,
    new: Any,
    x: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    classes: Any = None,
    output: str | None = None,
    batch_size: int | None = None,
    resamples: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Tells whether a new version of a model is better than the old one, or only luckier on these rows.

    ```python
    table = bl.evaluation.compare(old, new, x_test, y_test)
    is_better = table.loc["nll", "upper"] < 0
    ```

    Both are scored on the same rows, and the bootstrap resamples them together. So the interval of a
    difference is often far narrower than either version's own.

    Args:
        old: a `BayesianModel` or an estimator; the path of a `.keras` file or of an export in any format; or
            its logged responses to these rows, as `evaluate` takes them.
        new: the same, in any of those forms.
        x: rows that neither was trained on, as arrays or a frame; or a data set of `(x, y)` batches. Logged
            responses need none.
        y: the targets, unless `x` is a data set.
        sample_weight: as in `evaluate`. A target that either version masks or refuses is left out of both.
        groups: as in `evaluate`.
        classes: as in `evaluate`; or a pair of such lists, for the old and the new version. Classes are
            matched by their labels, and a version gives a probability of 0 to a class that it lacks.
        output: with several outputs, the name of the one to compare. By default all are, and each metric's
            name starts with its output's.
        batch_size: how many rows to predict at a time.
        resamples: the number of bootstrap resamples.
        seed: seeds the bootstrap.

    Returns:
        A DataFrame with a row for each metric of `evaluate` that both versions determine. Its columns are
        `old`, `new`, their `difference` (new less old), and its 95% interval, `lower` to `upper`. Its
        `attrs["notes"]` says what was left out, and why.
    """
    require_count(batch_size=batch_size, resamples=resamples)
    versions = [Version.of(old), Version.of(new)]
    if y is None and all(version.log is not None for version in versions) and not is_stream(x):
        x, y = None, x
    fronts = [version.front for version in versions if version.front]
    together = Groups.of(groups, x, y, [v.schema for v in versions], fronts[0].inputs(x) if fronts else x)
    options = {"resamples": resamples, "seed": seed, "groups": together.numbers}
    batches = batches_of(x, y, sample_weight)
    first, notes, cautions = next(batches), list(together.notes), list[str]()
    batches = itertools.chain([first], batches)
    if len(fronts) == 2 and classes is None and _have_same_outputs(versions, first[0], output):
        scored = _of_models(fronts, batches, output, batch_size, options, cautions)
    else:
        is_pair = classes is not None and len(classes) == 2 and all(c is None or np.ndim(c) for c in classes)
        answered = served(
            versions, joined(list(batches)), output, classes if is_pair else [classes] * 2, batch_size
        )
        scored = _of_responses(answered, options, notes, cautions)
    rows: dict[Any, Any] = {}
    for one in scored:
        units = independent_units(one.weight, together.numbers)
        if not units:
            raise ValueError("Expected some targets that are not masked, and have a weight above zero.")
        if units < FEWEST_UNITS:
            notes.append(
                f"These rows count as only {units:.0f} independent ones, so the intervals are rough."
            )
        rows |= {output_key(one.output if output is None else "", n): r for n, r in _rows(one, units)}
    for caution in dict.fromkeys(cautions):
        warnings.warn(caution, stacklevel=3)
    table = pd.DataFrame.from_dict(rows, orient="index", columns=_COLUMNS).rename_axis("metric")
    table.attrs["notes"] = list(dict.fromkeys(cautions + notes))
    return table


def _rows(scored: _Scored, units: float) -> Iterator[tuple[str, list[float]]]:
    old, new = (
        {name: (figures, one) for one in own for name, figures in one.figures(centred=False).items()}
        for own in scored.bootstraps
    )
    names = [name for name in old if name in new and not np.isnan([old[name][0][0], new[name][0][0]]).any()]
    are_same = all(np.array_equal(old[name][0], new[name][0], equal_nan=True) for name in names)
    for name in sorted(names, key=lambda name: name not in ("accuracy", "rmse", "nll")):
        (before, first), (after, second) = old[name], new[name]
        if are_same:
            yield name, [before[0], after[0], 0.0, 0.0, 0.0]
            continue
        lower, upper = paired_interval(before, after, units, is_share=name in SHARES)
        bounds = [lower - second.excess(name, first), upper + first.excess(name, second)]
        yield name, [before[0], after[0], float(after[0]) - float(before[0]), *bounds]


# Two models, which have their whole predictives.


def _have_same_outputs(versions: Sequence[Version], x: Any, output: str | None) -> bool:
    """Whether one array of class numbers, or of a regression's targets, suits both models."""
    fronts = [version.front for version in versions if version.front]
    names, found = outputs_to_score([list(likelihoods_of(front.model)) for front in fronts], output), []
    for front in fronts:
        row = next(input_batches(front.model, front.inputs(x), 1))
        predictives = [batch_predictive(front.model, row, name) for name in names]
        found.append([(one.likelihood.is_classification, one.mean.shape) for one in predictives])
    old, new = (version.classes and list(map(as_text, version.classes)) for version in versions)
    return found[0] == found[1] and old == new


def _of_models(
    fronts: Sequence[Front],
    batches: Iterable[Rows],
    output: str | None,
    batch_size: int | None,
    options: dict[str, Any],
    cautions: list[str],
) -> list[_Scored]:
    likelihoods = [likelihoods_of(front.model) for front in fronts]
    names = outputs_to_score(list(map(list, likelihoods)), output)
    regions = {name: [served_regions(front.model, name, **options) for front in fronts] for name in names}
    bootstraps: dict[str, list[Bootstrap]] = {}
    weights: dict[str, list[Any]] = {name: [] for name in names}
    for pair in (pair for rows in batches for pair in _paired_batches(fronts, rows, batch_size)):
        for name in names:
            own = [batch.for_output(name) for batch in pair]
            predictives = [batch_predictive(f.model, b.x, name) for f, b in zip(fronts, own, strict=True)]
            masks = [batch.mask for batch in own] + [predictive.mask for predictive in predictives]
            weight = as_weight(product(own[0].weight, *masks))
            weights[name].append(row_weight(weight))
            if name not in bootstraps:
                bootstraps[name] = [Bootstrap(all_metrics(one), **options) for one in predictives]
            for side, (batch, predictive) in enumerate(zip(own, predictives, strict=True)):
                bootstraps[name][side].update(batch.y, predictive, weight)
                for region in regions[name][side]:
                    region.update(batch._replace(weight=weight), predictive)
    for old, new in ([own[name] for own in likelihoods] for name in names):
        if not old.is_classification and old.support.discrete != new.support.discrete:
            cautions.append("One `nll` is of a count's probability and the other of a density. Go by `crps`.")
    return [
        _Scored(
            name,
            [[bootstraps[name][side], *(one.bootstrap for one in regions[name][side])] for side in (0, 1)],
            np.concatenate(weights[name]),
        )
        for name in names
    ]


def _paired_batches(fronts: Sequence[Front], rows: Rows, batch_size: int | None) -> Iterator[Any]:
    """The same rows, as each model reads them."""
    x, y, weight = rows
    reader = next((front for front in fronts if front.classes is not None), None)  # Its y holds labels.

    def own(values: Any, front: Front) -> Any:
        names = likelihoods_of(front.model)
        is_by_name = isinstance(values, dict) and "" not in names
        return {name: pick(values, name) for name in names if name in values} if is_by_name else values

    data = [labelled(f.model, f.inputs(x), (reader or f).targets(own(y, f)), own(weight, f)) for f in fronts]
    most = (rows_at_once(front.model, one.first[0]) for front, one in zip(fronts, data, strict=True))
    size = min(batch_size or BATCH_SIZE, *most)
    return zip(*(one.batches(size) for one in data), strict=True)


# Any two versions, by what they serve.


def _of_responses(
    answered: Iterable[tuple[str, list[Responses], np.ndarray, Any]],
    options: dict[str, Any],
    notes: list[str],
    cautions: list[str],
) -> list[_Scored]:
    found = []
    for name, versions, y, sample_weight in answered:
        versions = _aligned(versions[0], versions[1], cautions)
        weight = target_weights(versions, y, sample_weight, cautions)
        bootstraps = [response_bootstraps(one, y, weight, **options) for one in versions]
        found.append(_Scored(name, bootstraps, np.asarray(row_weight(weight))))
        notes.append(undetermined(versions[0]))
    return found


def _aligned(old: Responses, new: Responses, cautions: list[str]) -> list[Responses]:
    """With the same classes in the same order."""
    if old.kind != new.kind:
        old, new = _as_two_classes(old), _as_two_classes(new)
    shapes = [one.arrays["mean"].shape for one in (old, new)]
    alike = slice(-1 if old.kind == "categorical" else None)
    if old.kind != new.kind or shapes[0][alike] != shapes[1][alike]:
        raise ValueError(
            f"Expected two versions that predict the same targets of the same rows; got a {old.kind} `mean` "
            f"of shape {shapes[0]} and a {new.kind} one of shape {shapes[1]}."
        )
    if old.kind != "categorical":
        return [old, new]
    labels = [one.classes or range(shape[-1]) for one, shape in zip((old, new), shapes, strict=True)]
    names = [list(map(as_text, own)) for own in labels]
    if (old.classes is None) != (new.classes is None) and any(map(str.__ne__, *names)):
        raise ValueError(
            f"Expected the classes' labels of both versions; got {listed(names[old.classes is None])} for "
            "one, and none for the other. Pass `classes=`, its labels in the order of `mean`."
        )
    every = dict(zip(names[0] + names[1], [*labels[0], *labels[1]], strict=True))
    for which, own in zip(("old", "new"), names, strict=True):
        if lacking := [name for name in every if name not in own]:
            cautions.append(
                f"The {which} version lacks the classes {listed(lacking)}. It gives them a probability of 0, "
                "which costs it an NLL of 87 on each of their rows."
            )
    classes = None if old.classes is None and new.classes is None else tuple(every.values())
    return [
        _with_classes(one, [own.index(name) if name in own else -1 for name in every], classes)
        for one, own in zip((old, new), names, strict=True)
    ]


def _with_classes(responses: Responses, places: list[int], classes: Any) -> Responses:
    """Place -1 stands for a class that it lacks."""
    arrays = {key: responses.arrays[key] for key in ["mask"] if key in responses.arrays}
    for key in {"mean", "prediction_set"} & set(responses.arrays):
        values = responses.arrays[key]
        arrays[key] = np.concatenate([values, np.zeros_like(values[..., :1])], -1)[..., places]
    return Responses(arrays, "categorical", classes)


def _as_two_classes(responses: Responses) -> Responses:
    if responses.kind != "bernoulli" or responses.arrays["mean"].shape[-1] != 1:
        return responses
    mean = responses.class_probabilities[..., 0, :]
    arrays = responses.arrays | {"mean": mean}
    if "prediction_set" in arrays:
        arrays["prediction_set"] = arrays["prediction_set"].reshape(mean.shape)
    return Responses(arrays, "categorical", responses.classes)
