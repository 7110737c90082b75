"""Trains one method and scores it in memory, for an experiment of many small runs.

`run` also saves and reloads each model, times it and draws its curves, which on a small table takes about
as long as training does.
"""

import dataclasses
import shutil
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import stats
from sklearn.linear_model import BayesianRidge

from bayesian_layers.evaluation import evaluate
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import Problem, load_problem
from bayesian_layers.experiments.reproduce.protocol import RIDGE
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.jobs import make_jobs
from bayesian_layers.experiments.training.resumable import CHECKPOINTS
from bayesian_layers.recipes.methods import RECIPES
from bayesian_layers.recipes.training.finishing import without_optimizer

_SCORED = ("test", "validation")
_PLAIN = "deterministic"


def run_for_figures(
    settings: Settings, train_share: float = 1.0, labels_per_class: int | None = None
) -> None:
    """Writes the method's `scores.json`, unless it is there. Keeps the plain network, to start from."""
    (method,) = settings.method
    problem = load_problem(settings.data, **settings.reading)
    kept = np.arange(round(train_share * problem.train.rows))  # The rows are in a random order.
    problem = dataclasses.replace(problem, train=problem.train.in_memory().take(kept))
    if labels_per_class:
        problem = _with_few_labels(problem, labels_per_class)
    with folder.claimed(settings, problem.fingerprint):
        if (path := settings.folder / method / "scores.json").exists():
            print(f"{method}  is already trained", flush=True)
            return
        folder.write_json(path, _ridge(problem) if method == RIDGE else _network(settings, problem))
        shutil.rmtree(path.parent / CHECKPOINTS, ignore_errors=True)


def _with_few_labels(problem: Problem, count: int) -> Problem:
    """So many training rows of each class are all the labels that there are, for validation too."""
    pool = problem.train.in_memory()
    rows = np.stack([np.flatnonzero(pool.y == label)[:count] for label in range(problem.num_outputs)], 1)
    validation, train = (pool.take(part.ravel()) for part in np.split(rows, [count // 5]))
    return dataclasses.replace(problem, train=train, validation=validation)


def _network(settings: Settings, problem: Problem) -> dict[str, Any]:
    keras.backend.clear_session()
    (job,) = make_jobs(settings, problem, tf.distribute.get_strategy())
    keras.utils.set_random_seed(job.seed)
    model = RECIPES.get(job.method).train(job)
    if job.method == _PLAIN:
        without_optimizer(model).save(job.folder / "model.keras")
    splits, score = job.problem.splits, RECIPES.get(job.method).ood_score
    test = evaluate(
        model,
        *splits["test"].arrays(),
        ood=splits["ood"].arrays()[0] if "ood" in splits else None,
        resamples=1,
    )
    found = {
        "test": test.test,
        "validation": evaluate(model, *splits["validation"].arrays(), resamples=1).test,
    }
    found |= {"ood": test.ood[score]} if test.ood else {}
    return {name: {key: figure.value for key, figure in figures.items()} for name, figures in found.items()}


def _ridge(problem: Problem) -> dict[str, Any]:
    """scikit-learn's Bayesian ridge, on the features and the rows that the networks train on."""
    x, y = problem.train.arrays()
    ridge = BayesianRidge().fit(np.asarray(problem.preprocess(x)), y.ravel())

    def figures(x: Any, y: np.ndarray) -> dict[str, float]:
        predictive = stats.norm(*ridge.predict(np.asarray(problem.preprocess(x)), return_std=True))
        return {
            "nll": float(-predictive.logpdf(y.ravel()).mean()),
            "rmse": float(np.sqrt(np.mean((predictive.mean() - y.ravel()) ** 2))),
            "coverage_90": float(np.mean(np.abs(predictive.cdf(y.ravel()) - 0.5) <= 0.45)),
        }

    return {name: figures(*getattr(problem, name).arrays()) for name in _SCORED}
