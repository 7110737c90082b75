"""Chooses an MLP's weight decay from its table, since the best one varies a hundredfold between tables.

Two ridge regressions stand in for the network: a linear one, and one with Gaussian-kernel features too.
Their leave-one-out errors are in closed form. If the kernel adds nothing, all that a network could add to
a linear fit is noise, and it is given a strong decay. Like a prior, the decay falls with the number of rows.
"""

import dataclasses
import math

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeCV

from bayesian_layers import likelihoods
from bayesian_layers.recipes.data import TrainingData
from bayesian_layers.recipes.options import TrainingOptions
from bayesian_layers.recipes.training.plan import Plan

_FEWEST_ROWS, _MOST_ROWS, _FITTED_ROWS = 20, 20_000, 1000
_LANDMARKS, _KERNEL_GAMMAS, _RIDGES = 200, (0.25, 2.0), np.logspace(-5, 3, 17)
_WEAKEST, _STRONGEST = 80.0, 3800.0  # The decay times the rows.
_MOST_DECAY = 13.0  # Adam holds weights below 1 / decay, and smaller ones cannot even fit a plane.
_FEW_COLUMNS = 8  # With fewer, each weight of the first layer must be larger, so the decay is weaker.
_BATCH = 64  # Adam divides the gradient by its noise, so in smaller batches the same decay pulls harder.
_MOST_EPOCHS = 10
_DECAY_AT_FULL_RATE = 0.3
_OTHER_LIKELIHOODS = 0.25  # Their networks also learn the noise's shape, which the ridges do not see.


def for_small_table(plan: Plan, settings: TrainingOptions, problem: TrainingData) -> Plan:
    """`plan`, with the decay that suits an MLP on a small table. Any other plan is returned as it is.

    Under that decay the last epoch is seldom worse than any other, and few validation rows cannot tell.
    So it is kept unless it is clearly worse, which also leaves those rows unspoilt for setting the noise.
    """
    if settings.architecture != "mlp" or (need := need_for_regularization(problem)) is None:
        return plan
    decay = min((_WEAKEST + need * _STRONGEST) / problem.train.rows, _MOST_DECAY)
    decay *= min(problem.preprocess(problem.train.arrays(1)[0]).shape[-1] / _FEW_COLUMNS, 1)
    decay *= math.sqrt(min((settings.batch_size or _BATCH) / _BATCH, 1))
    if problem.task == "regression" and not _has_one_noise(settings):
        decay *= _OTHER_LIKELIHOODS
    decay = max(float(f"{decay:.2g}"), plan.weight_decay)  # Rounded, so that all workers agree.
    plan = dataclasses.replace(plan, weight_decay=decay, tolerance=problem.validation.rows**-0.5)
    # The factors of BatchEnsemble and rank-1 are not decayed, and would grow to make up for the kernels.
    plan = dataclasses.replace(plan, fast_rate=min(plan.fast_rate, _DECAY_AT_FULL_RATE / decay))
    if settings.epochs or plan.epochs <= _MOST_EPOCHS:
        return plan
    # Validating costs as much as an epoch here. A regression that is nearly linear needs half the steps.
    is_simple = problem.task == "regression" and need > 0.5
    steps_per_epoch = plan.steps_per_epoch * (1 if is_simple else 2)
    return dataclasses.replace(plan, epochs=math.ceil(plan.epochs / 2), steps_per_epoch=steps_per_epoch)


def need_for_regularization(problem: TrainingData) -> float | None:
    """From 0, for a clear and curved signal, to 1, for a noisy or a linear one. None if no small table."""
    if not is_small_table(problem):
        return None
    inputs, targets, *_ = next(iter(problem.train.dataset(_FITTED_ROWS, seed=0)))
    x, y = np.asarray(problem.preprocess(inputs), np.float64), np.asarray(targets)
    return _need_for_classes(x, y) if problem.task == "classification" else _need_for_numbers(x, y)


def is_small_table(problem: TrainingData) -> bool:
    return problem.is_table and _FEWEST_ROWS <= problem.train.rows <= _MOST_ROWS


def _has_one_noise(settings: TrainingOptions) -> bool:
    chosen = likelihoods.get(settings.likelihood or "gaussian")
    return isinstance(chosen, likelihoods.Gaussian) and not settings.heteroscedastic


def _need_for_numbers(x: np.ndarray, y: np.ndarray) -> float:
    """From 0, where the kernel removes all of the linear fit's error, to 1, where it removes none."""
    y = (y - y.mean(0, np.float64)) / np.where(y.std(0) > 0, y.std(0), 1)
    linear, best = (np.mean((fitted - y) ** 2) for fitted in _left_out_fits(x, y))
    return float(best / linear) ** 2 if linear > 0 else 1.0


def _need_for_classes(x: np.ndarray, labels: np.ndarray) -> float:
    """From 0 to 1. Classes that are many, or easy to tell apart, need large logits and so little decay."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    _, best = _left_out_fits(x, np.equal.outer(labels, range(len(counts))).astype(np.float64))
    share_of_errors = np.sum(best.argmax(1) != labels) / (len(labels) - counts.max())
    return math.sqrt(min(share_of_errors, 1) / (len(counts) - 1))


def _left_out_fits(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's prediction from the others: by the linear ridge, and by the best ridge of all."""
    x = (x - x.mean(0)) / (math.sqrt(x.var(0).sum()) or 1)

    def left_out(features: np.ndarray) -> np.ndarray:
        # With a scorer, `cv_results_` holds the predictions and not their squared errors.
        ridge = RidgeCV(_RIDGES, scoring="neg_mean_squared_error", store_cv_results=True).fit(features, y)
        return ridge.cv_results_.reshape(*y.shape, -1)[..., list(_RIDGES).index(ridge.alpha_)]

    kernels = [
        Nystroem(gamma=g, n_components=min(_LANDMARKS, len(x)), random_state=0) for g in _KERNEL_GAMMAS
    ]
    fits = [left_out(x), *(left_out(np.hstack([x, kernel.fit_transform(x)])) for kernel in kernels)]
    return fits[0], min(fits, key=lambda fitted: np.mean((fitted - y) ** 2))
