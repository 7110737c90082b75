"""Few labels on a frozen backbone: all train the head, and cross-validation stands in for held-out rows."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._progress import progress
from bayesian_layers.calibration.scaling import Temperature
from bayesian_layers.data import ArrayRows, Dataset
from bayesian_layers.data.splitters import RandomSplitter
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import HeldOut, gathered, labelled, predicted
from bayesian_layers.predictive import Predictive
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.out_of_fold import fit_stage
from bayesian_layers.training.trainer import Trained, train
from bayesian_layers.training.workspace import Workspace

FOLDS = 5
_MOST_ROWS = 2500  # A tenth of more is enough to validate on.
_UNCALIBRATED = "deterministic"
_NEED_VALIDATION = ("hyper-ensemble",)  # On the training rows it would choose the weakest regularisation.


def has_few_labels(method: str, dataset: Dataset, options: TrainingOptions) -> bool:
    return (
        dataset.form == "features"
        and dataset.task == "classification"
        and not dataset.validation_is_given
        and not METHODS.get(method).fine_tunes_backbone
        and options.strategy == "default"
        and sum(dataset.splits[name].rows for name in learned_splits(dataset)) <= _MOST_ROWS
    )


def learned_splits(dataset: Dataset) -> list[str]:
    """The test rows stay out if the user named them, or if they are to measure a conformal bound."""
    keeps_test = dataset.test_is_given or dataset.calibration is not None
    return ["train", "validation"] if keeps_test else ["train", "validation", "test"]


def note_on_few_labels(dataset: Dataset) -> str:
    names = learned_splits(dataset)
    rows, gives = sum(dataset.splits[name].rows for name in names), "its scores, " * ("test" in names)
    return (
        f"Labels are few, so each head trains on all {rows:,} rows ({', '.join(names)}). "
        f"Cross-validation gives {gives}its temperature and the threshold of its flag."
    )


def learned_rows(dataset: Dataset) -> ArrayRows:
    """The rows of the `learned_splits`, one after another. Copies keep their groups."""
    parts = [dataset.splits[name].in_memory() for name in learned_splits(dataset)]
    rows, groups = (
        ArrayRows.joined(parts),
        [getattr(dataset.splits[n], "groups", None) for n in learned_splits(dataset)],
    )
    rows.groups = None if groups[0] is None else np.concatenate([np.asarray(one) for one in groups])
    return rows


def cut_folds(rows: ArrayRows, count: int, seed: int, *, stratify: bool = True) -> list[np.ndarray]:
    """The places of each fold's rows. A row and its copies are in one fold."""
    places = ArrayRows(np.arange(rows.rows), rows.y, groups=rows.groups)
    sizes = [len(part) for part in np.array_split(places.y, count)][1:]
    return [part.x for part in RandomSplitter(seed, stratify).split(places, sizes) if part.rows]


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """Each of the `learned_rows`, answered by a head that did not train on it, and then calibrated.

    Attributes:
        temperature: by which all the heads' logits are divided; None for the plain one.
        without_test: the first fold's head. If the test rows are pooled, they are that fold.
    """

    predictive: Predictive
    y: np.ndarray
    temperature: float | None
    without_test: BayesianModel

    @property
    def nll(self) -> float:
        return -float(np.mean(self.predictive.log_prob(self.y)))


def train_on_all(
    method: str, dataset: Dataset, options: TrainingOptions, workspace: Workspace | None = None
) -> tuple[Trained, CrossValidation]:
    """The head of all the `learned_rows`, and what cross-validation says of it."""
    rows = learned_rows(dataset)
    trained = train(method, _learning_from(rows, method, dataset, options), options, workspace=workspace)
    with progress(f"Cross-validating {method}"):
        validated = cross_validate(method, dataset, options)
    _calibrate(trained.model, validated.temperature)
    trained.findings.cross_validated_nll = validated.nll
    return dataclasses.replace(trained, dataset=dataset), validated


def cross_validate(method: str, dataset: Dataset, options: TrainingOptions) -> CrossValidation:
    """The same arguments give the same answers, so a run need not store them."""
    rows = learned_rows(dataset)
    if "test" in learned_splits(dataset):
        others, test = np.split(np.arange(rows.rows), [rows.rows - dataset.test.rows])
        folds = [test, *cut_folds(rows.take(others), FOLDS - 1, options.seed)]
    else:
        folds = cut_folds(rows, FOLDS, options.seed)
    answers: list[Any]
    heads, answers, is_learnable = [], [], np.zeros(rows.rows, np.float32)
    for fold in folds:
        rest, held = rows.take(np.delete(np.arange(rows.rows), fold)), rows.take(fold)
        heads.append(train(method, _learning_from(rest, method, dataset, options), options).model)
        answers += predicted(heads[-1], labelled(heads[-1], held.x, held.y))
        is_learnable[fold] = np.isin(held.y, rest.y)
    found, order = gathered(_with_equal_draws(answers)), np.argsort(np.concatenate(folds))
    predictive, temperature = found.predictive[order], None
    if method != _UNCALIBRATED:  # A class that a fold's head never saw says nothing of its confidence.
        stage: Any = fit_stage(
            HeldOut(predictive, tf.gather(found.targets, order), tf.constant(is_learnable)), 1
        )
        predictive, temperature = stage.adjust(predictive), stage.temperature
    _calibrate(heads[0], temperature)
    return CrossValidation(predictive, rows.y, temperature, heads[0])


def _learning_from(rows: ArrayRows, method: str, dataset: Dataset, options: TrainingOptions) -> Dataset:
    validation = rows
    if method in _NEED_VALIDATION:
        rows, validation = RandomSplitter(options.seed, stratify=True).split(rows, [rows.rows // FOLDS])
    return dataclasses.replace(dataset, train=rows, validation=validation)


def _with_equal_draws(answers: list[tuple[Any, Predictive]]) -> list[tuple[Any, Predictive]]:
    """A method that chooses its members may choose more in one fold than in another."""
    most = int(np.lcm.reduce([predictive.parameters.draws.shape[1] for _, predictive in answers]))

    def repeated(predictive: Predictive) -> Predictive:
        times = most // predictive.parameters.draws.shape[1]
        return predictive.with_parameters(predictive.parameters.map(lambda part: tf.repeat(part, times, 1)))

    return [(batch, repeated(predictive)) for batch, predictive in answers]


def _calibrate(head: BayesianModel, temperature: float | None) -> None:
    if temperature is not None:
        own = [stage.temperature for stage in head.stages if isinstance(stage, Temperature)]
        head.attach(Temperature(temperature * float(np.prod(own))))
