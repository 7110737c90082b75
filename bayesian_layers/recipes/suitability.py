"""Refuses a method that does not suit the data or the options, before anything is trained."""

from collections.abc import Callable

import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import RECIPES, Recipe


def check_job(job: Job) -> None:
    """Raises a `ValueError` that names the cause."""
    recipe, settings = RECIPES.get(job.method), job.settings
    if job.problem.task not in recipe.tasks:
        raise ValueError(f"{job.method} is for {' and '.join(recipe.tasks)}; the task is {job.problem.task}.")
    if recipe.models and settings.architecture not in recipe.models:
        raise ValueError(f"{job.method} needs --model {' or '.join(recipe.models)}; got {settings.model}.")
    if not recipe.distributed and settings.strategy != "default":
        raise ValueError(f"{job.method} runs on one device. Leave out --strategy {settings.strategy}.")
    if not recipe.distributed and settings.augmix:
        raise ValueError(f"{job.method} does not train in batches, so it cannot use --augmix. Leave it out.")
    if settings.heteroscedastic and not recipe.any_likelihood:
        able = _methods(lambda other: other.any_likelihood)
        raise ValueError(f"--heteroscedastic is for {able}; got --method {job.method}.")
    if settings.likelihood is not None:
        _check_likelihood(job, recipe)
    if recipe.check:
        recipe.check(job)


def _methods(chosen: Callable[[Recipe], bool]) -> str:
    return ", ".join(name for name in RECIPES.names() if chosen(RECIPES.get(name)))


def _check_likelihood(job: Job, recipe: Recipe) -> None:
    likelihood = likelihoods.get(job.settings.likelihood)
    name = job.settings.likelihood if isinstance(job.settings.likelihood, str) else type(likelihood).__name__
    if likelihood.is_classification != (job.problem.task == "classification"):
        fix = "Leave it out." if likelihood.is_classification else "Leave it out, or pass --task regression."
        kind = "classes" if likelihood.is_classification else "numbers"
        raise ValueError(f"The {name} likelihood is for {kind}; the task is {job.problem.task}. {fix}")
    if not recipe.any_likelihood and type(likelihood) not in (likelihoods.Gaussian, likelihoods.Categorical):
        able = _methods(lambda other: other.any_likelihood)
        raise ValueError(f"{job.method} cannot take the {name} likelihood. These methods can: {able}.")
    if not likelihood.support.is_real_line:
        for split in job.problem.labelled_splits:
            y = tf.constant(split.targets())
            if len(outside := y[~likelihood.support.contains(y)].numpy()):
                raise ValueError(
                    f"The {name} likelihood needs targets that are {likelihood.support}; got {outside[0]:g}. "
                    "Choose another likelihood, or correct those rows."
                )
