"""Trains one method and scores it in memory, for an experiment of many small runs.

`run` also saves and reloads each model, times it and draws its curves, which on a small table takes about
as long as training does.
"""

import dataclasses
import shutil
from typing import Any

import keras
import numpy as np
from scipy import stats
from sklearn.linear_model import BayesianRidge

from bayesian_layers.calibration import fit_distance_scaling
from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import evaluate
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.reproduce.protocol import RIDGE
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.loading import for_methods, read_dataset
from bayesian_layers.experiments.running.workspace import CHECKPOINTS, MethodFolder
from bayesian_layers.experiments.scoring.shifted import rotated
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.networks import preprocess
from bayesian_layers.training.trainer import train

_SCORED = ("test", "validation")
_PLAIN = "deterministic"


def run_for_figures(
    settings: Settings, labels_per_class: int | None = None, *, validates: bool = True
) -> None:
    """Writes the method's `scores.json`, unless it is there. Keeps the plain network, to start from.

    Args:
        validates: whether the validation rows are scored too.
    """
    (method,) = settings.method
    dataset = read_dataset(dataclasses.replace(settings, shift=None))  # So that the digits stay a table.
    dataset = dataclasses.replace(dataset, train=dataset.train.in_memory())
    if labels_per_class:
        dataset = _with_few_labels(dataset, labels_per_class)
    with folder.claimed(settings, dataset.fingerprint):
        if folder.whole_json(path := settings.folder / method / folder.SCORES):
            print(f"{method}  is already trained", flush=True)
            return
        folder.write_json(
            path, _ridge(dataset) if method == RIDGE else _network(settings, dataset, validates)
        )
        shutil.rmtree(path.parent / CHECKPOINTS, ignore_errors=True)


def _with_few_labels(dataset: Dataset, count: int) -> Dataset:
    """So many training rows of each class are all the labels that there are, for validation too."""
    pool = dataset.train.in_memory()
    rows = np.stack([np.flatnonzero(pool.y == label)[:count] for label in range(dataset.num_outputs)], 1)
    validation, rest = (pool.take(part.ravel()) for part in np.split(rows, [count // 5]))
    return dataclasses.replace(dataset, train=rest, validation=validation)


def _network(settings: Settings, dataset: Dataset, validates: bool) -> dict[str, Any]:
    keras.backend.clear_session()
    place = MethodFolder(settings, *settings.method)
    trained = train(place.method, for_methods(settings, dataset), settings, workspace=place)
    model = trained.model
    if place.method == _PLAIN:
        model.save(place.path / folder.MODEL)
    splits, score = trained.dataset.splits, METHODS.get(place.method).ood_score
    test = evaluate(
        model,
        *splits["test"].arrays(),
        ood=splits["ood"].arrays()[0] if "ood" in splits else None,
        resamples=1,
    )
    found = {"test": test.test} | ({"ood": test.ood[score]} if test.ood else {})
    nll = trained.findings.cross_validated_nll
    if validates and nll is None:
        found["validation"] = evaluate(model, splits["validation"].batches(2048), resamples=1).test
    if settings.shift == "rotation":
        found |= _under_rotation(model, dataset)
    scores = {name: {key: figure.value for key, figure in figures.items()} for name, figures in found.items()}
    return scores if nll is None else scores | {"validation": {"nll": nll}}


def _under_rotation(model: BayesianModel, dataset: Dataset) -> dict[str, Any]:
    """The figures on the test images at all angles together, before and after distance scaling."""
    batches = (batch for one in rotated(dataset, *dataset.test.arrays()) for batch in one.batches)
    rows = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    found = {"rotated": evaluate(model, *rows, resamples=1).test}
    fit_distance_scaling(model, *dataset.validation.arrays(), training_data=dataset.train.arrays())
    found["scaled_test"] = evaluate(model, *dataset.test.arrays(), resamples=1).test
    return found | {"scaled_rotated": evaluate(model, *rows, resamples=1).test}


def _ridge(dataset: Dataset) -> dict[str, Any]:
    """scikit-learn's Bayesian ridge, on the features and the rows that the networks train on."""
    x, y = dataset.train.arrays()
    ridge = BayesianRidge().fit(np.asarray(preprocess(dataset, x)), y.ravel())

    def figures(x: Any, y: np.ndarray) -> dict[str, float]:
        predictive = stats.norm(*ridge.predict(np.asarray(preprocess(dataset, x)), return_std=True))
        return {
            "nll": float(-predictive.logpdf(y.ravel()).mean()),
            "rmse": float(np.sqrt(np.mean((predictive.mean() - y.ravel()) ** 2))),
            "coverage_90": float(np.mean(np.abs(predictive.cdf(y.ravel()) - 0.5) <= 0.45)),
        }

    return {name: figures(*getattr(dataset, name).arrays()) for name in _SCORED}
