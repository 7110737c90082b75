"""Refuses a method that does not suit the data or the options, before anything is trained."""

import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.data import Dataset
from bayesian_layers.data.columns.description import FEWEST_ROWS
from bayesian_layers.likelihoods.positive import LogLinked
from bayesian_layers.training.defaults import basic_planner
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.pretrained.backbone import for_fine_tuning


def check_method(method: str, dataset: Dataset, options: TrainingOptions, replicas: int = 1) -> None:
    """Raises a `ValueError` that names the cause. It reads no inputs, which may be slow to make."""
    entry = METHODS.get(method)
    if dataset.task == "multilabel":
        _check_several_labels(method, options)
    elif dataset.task not in entry.tasks:
        raise ValueError(f"{method} is for {' and '.join(entry.tasks)}; the task is {dataset.task}.")
    if entry.models and options.architecture not in entry.models:
        raise ValueError(f"{method} needs --model {' or '.join(entry.models)}; got {options.model}.")
    if entry.tables_only and not dataset.is_table:
        raise ValueError(f"{method} is for tables, whose rows are flat. For images or text, try ensemble.")
    if not entry.distributed and options.strategy != "default":
        raise ValueError(f"{method} runs on one device. Leave out --strategy {options.strategy}.")
    if not entry.distributed and options.augmix:
        raise ValueError(f"{method} does not train in batches, so it cannot use --augmix. Leave it out.")
    if options.heteroscedastic and not entry.any_likelihood:
        raise ValueError(f"--heteroscedastic is for {_with_any_likelihood()}; got --method {method}.")
    if dataset.schema.exposure:
        _check_exposure(method, dataset, options)
    if options.likelihood is not None:
        _check_likelihood(method, dataset, options)
    dataset = for_fine_tuning(dataset) if entry.fine_tunes_backbone else dataset
    _check_rows(dataset, options)
    if entry.check:
        entry.check(method, dataset)
    basic_planner(method, dataset, options, replicas)  # The batch must suit the replicas.


def _with_any_likelihood() -> str:
    return ", ".join(name for name in METHODS.names() if METHODS.get(name).any_likelihood)


def _check_several_labels(method: str, options: TrainingOptions) -> None:
    if not METHODS.get(method).any_likelihood:
        raise ValueError(f"{method} cannot take several labels a row. These can: {_with_any_likelihood()}.")
    if not isinstance(likelihoods.get(options.likelihood or "bernoulli"), likelihoods.Bernoulli):
        raise ValueError("Several labels a row need the bernoulli likelihood. Leave out `likelihood`.")


def _check_rows(dataset: Dataset, options: TrainingOptions) -> None:
    if dataset.form == "features" and (options.crop_and_flip or options.augmix):
        raise ValueError(
            "A frozen backbone sees each image once. Leave out --crop-and-flip and --augmix, or use "
            "--method lora-ensemble."
        )
    if (
        dataset.kind == "table"
        and not dataset.schema.shape[0]
        and not any(dataset.schema.categories.values())
    ):
        raise ValueError(
            f"Expected a column of numbers, or a category on {FEWEST_ROWS} rows or more; got only "
            "rarer categories. Merge them, or add rows."
        )
    if options.strategy == "tpu" and dataset.has_strings:
        raise ValueError(
            "A TPU cannot read the table's categories. Use another --strategy, or --ignore them."
        )
    if options.augmix and dataset.task != "classification":
        raise ValueError("--augmix compares class probabilities; got a regression task. Leave it out.")


def _check_exposure(method: str, dataset: Dataset, options: TrainingOptions) -> None:
    if dataset.task != "regression":
        raise ValueError(
            "An exposure scales a count or an amount, and the task is classification. Leave it out; or for "
            "counts use BayesianRegressor, or --task regression."
        )
    if not METHODS.get(method).any_likelihood:
        raise ValueError(f"{method} cannot take an exposure. These methods can: {_with_any_likelihood()}.")
    if options.heteroscedastic or not isinstance(likelihoods.get(options.likelihood or "gamma"), LogLinked):
        raise ValueError(
            "An exposure needs a likelihood for counts or amounts, such as poisson, gamma or hurdle. Leave "
            "the likelihood out, and one is chosen."
        )
    if (least := min(rows.targets().min() for rows in (dataset.train, dataset.validation))) < 0:
        raise ValueError(f"Expected targets of at least 0 beside an exposure; got {least:g}. Leave it out.")


def _check_likelihood(method: str, dataset: Dataset, options: TrainingOptions) -> None:
    likelihood = likelihoods.get(options.likelihood)
    name = options.likelihood if isinstance(options.likelihood, str) else type(likelihood).__name__
    if likelihood.is_classification != (dataset.task != "regression"):
        fix = "Leave it out." if likelihood.is_classification else "Leave it out, or pass --task regression."
        kind = "classes" if likelihood.is_classification else "numbers"
        raise ValueError(f"The {name} likelihood is for {kind}; the task is {dataset.task}. {fix}")
    is_usual = type(likelihood) in (likelihoods.Gaussian, likelihoods.Categorical)
    if not is_usual and not METHODS.get(method).any_likelihood:
        raise ValueError(
            f"{method} cannot take the {name} likelihood. These methods can: {_with_any_likelihood()}."
        )
    if not likelihood.support.is_real_line:
        for rows in (rows for split, rows in dataset.splits.items() if split != "ood"):
            y = tf.constant(rows.targets(), tf.float32)
            if len(outside := y[~likelihood.support.contains(y)].numpy()):
                raise ValueError(
                    f"The {name} likelihood needs targets that are {likelihood.support}; got {outside[0]:g}. "
                    "Choose another likelihood, or correct those rows."
                )
