"""Makes a `Job` for each method, and refuses flags that do not suit the data or the method."""

import tensorflow as tf

from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.experiments.job import Job
from bayesian_layers.experiments.methods import RECIPES
from bayesian_layers.experiments.scoring import check_scoring
from bayesian_layers.experiments.training.cifar import cifar_plan
from bayesian_layers.experiments.training.plan import default_plan
from bayesian_layers.experiments.training.text_model import TextModel


def make_jobs(settings: Settings, problem: Problem, strategy: tf.distribute.Strategy) -> list[Job]:
    """One job for each name in `--method`, in that order."""
    text = None
    if settings.architecture == "bert":
        text = TextModel(settings.pretrained, max_length=settings.max_length, pooling=settings.pooling)
        problem = text.encode(problem, static=settings.strategy == "tpu")
    if settings.strategy == "tpu" and problem.has_strings:
        raise RunError("A TPU cannot read the table's categories. Use another --strategy, or --ignore them.")
    if settings.augmix and problem.task != "classification":
        raise RunError("--augmix compares class probabilities; got a regression task. Leave it out.")
    if settings.heteroscedastic and problem.task != "regression":
        raise RunError("--heteroscedastic is for regression; got a classification task. Leave it out.")
    check_scoring(problem, shift=settings.shift, label_counts=settings.label_counts)

    jobs, size = [], (problem.train.rows, strategy.num_replicas_in_sync)
    for method in settings.method:
        plan = (
            cifar_plan(settings, method, *size)
            if settings.recipe
            else default_plan(settings, *size, problem.task)
        )
        job = Job(
            method=method,
            problem=problem,
            settings=settings,
            plan=plan,
            seed=settings.seed,
            strategy=strategy,
            text=text,
        )
        _check(job)
        jobs.append(job)
    return jobs


def _check(job: Job) -> None:
    recipe, settings = RECIPES.get(job.method), job.settings
    if job.problem.task not in recipe.tasks:
        raise RunError(f"{job.method} is for {' and '.join(recipe.tasks)}; the task is {job.problem.task}.")
    if recipe.models and settings.architecture not in recipe.models:
        raise RunError(f"{job.method} needs --model {' or '.join(recipe.models)}; got {settings.model}.")
    if not recipe.distributed and settings.strategy != "default":
        raise RunError(f"{job.method} runs on one device. Leave out --strategy {settings.strategy}.")
    if not recipe.distributed and settings.augmix:
        raise RunError(f"{job.method} does not train in batches, so it cannot use --augmix. Leave it out.")
    if settings.heteroscedastic and not recipe.heteroscedastic:
        able = ", ".join(name for name in RECIPES.names() if RECIPES.get(name).heteroscedastic)
        raise RunError(f"--heteroscedastic is for {able}; got --method {job.method}.")
    if recipe.check:
        recipe.check(job)
