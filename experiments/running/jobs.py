"""Makes a `Job` for each method, and refuses flags that do not suit the data or the method."""

import dataclasses

import tensorflow as tf

from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.experiments.running.conformal import set_aside
from bayesian_layers.experiments.scoring import check_scoring
from bayesian_layers.experiments.training.adapted_backbone import AdaptedBackbone
from bayesian_layers.experiments.training.cifar import cifar_plan
from bayesian_layers.experiments.training.frozen_backbone import FeatureProblem, head_plan
from bayesian_layers.experiments.training.resumable import ResumableJob
from bayesian_layers.experiments.training.text_model import TextModel
from bayesian_layers.recipes.suitability import check_job
from bayesian_layers.recipes.training.plan import default_plan
from bayesian_layers.recipes.training.small_tables import for_small_table

_FINE_TUNES = "lora-ensemble"


def make_jobs(settings: Settings, problem: Problem, strategy: tf.distribute.Strategy) -> list[ResumableJob]:
    """One job for each name in `--method`, in that order."""
    text, problem = None, set_aside(problem, settings)
    if settings.architecture == "bert":
        text = TextModel(settings.pretrained, max_length=settings.max_length, pooling=settings.pooling)
        problem = text.encode(problem, static=settings.strategy == "tpu")
    elif settings.names_backbone and problem.kind in ("image", "text"):
        if (settings.crop_and_flip or settings.augmix) and set(settings.method) != {_FINE_TUNES}:
            raise RunError(
                "A frozen backbone sees each image once. Leave out --crop-and-flip and --augmix, or use "
                f"--method {_FINE_TUNES}."
            )
        problem = FeatureProblem.of(problem, settings)
    elif settings.pretrained != Settings.pretrained:
        note = "--pretrained is not used. It is for images or a --text-column, alone or with --model bert."
        problem = dataclasses.replace(problem, notes=(*problem.notes, note))
    if settings.strategy == "tpu" and problem.has_strings:
        raise RunError("A TPU cannot read the table's categories. Use another --strategy, or --ignore them.")
    if settings.augmix and problem.task != "classification":
        raise RunError("--augmix compares class probabilities; got a regression task. Leave it out.")
    check_scoring(problem, shift=settings.shift, label_counts=settings.label_counts)

    jobs, size = [], (problem.train.rows, strategy.num_replicas_in_sync)
    if isinstance(problem, FeatureProblem):
        default = head_plan(settings, *size)
    else:
        default = for_small_table(default_plan(settings, *size, problem.task), settings, problem)
    for method in settings.method:
        plan = cifar_plan(settings, method, *size) if settings.recipe else default
        job = ResumableJob(
            method=method,
            problem=problem,
            settings=settings,
            plan=plan,
            seed=settings.seed,
            strategy=strategy,
            pretrained=text,
        )
        if method == _FINE_TUNES and isinstance(problem, FeatureProblem):
            job = dataclasses.replace(job, **AdaptedBackbone(problem).job_fields(settings, size[1]))
        check_job(job)
        jobs.append(job)
    return jobs
