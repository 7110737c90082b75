"""Makes a `Job` for each method, and refuses flags that do not suit the data or the method."""

import tensorflow as tf

from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.experiments.running.conformal import set_aside
from bayesian_layers.experiments.scoring import check_scoring
from bayesian_layers.experiments.training.cifar import cifar_plan
from bayesian_layers.experiments.training.resumable import ResumableJob
from bayesian_layers.experiments.training.text_model import TextModel
from bayesian_layers.recipes.suitability import check_job
from bayesian_layers.recipes.training.plan import default_plan


def make_jobs(settings: Settings, problem: Problem, strategy: tf.distribute.Strategy) -> list[ResumableJob]:
    """One job for each name in `--method`, in that order."""
    text = None
    if settings.architecture == "bert":
        text = TextModel(settings.pretrained, max_length=settings.max_length, pooling=settings.pooling)
    is_static = settings.strategy == "tpu"
    problem = set_aside(problem, settings, lambda raw: text.encode(raw, static=is_static) if text else raw)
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
        job = ResumableJob(
            method=method,
            problem=problem,
            settings=settings,
            plan=plan,
            seed=settings.seed,
            strategy=strategy,
            text=text,
        )
        check_job(job)
        jobs.append(job)
    return jobs
