"""`train`: checks a method, plans it, runs it, and fits its noise."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from bayesian_layers._inputs.typical import typical_values
from bayesian_layers.data import Dataset
from bayesian_layers.likelihoods.numeric import Numeric
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import model_like, reader_of
from bayesian_layers.training.defaults import choose_plan
from bayesian_layers.training.families import limits_of
from bayesian_layers.training.job import Findings, Job
from bayesian_layers.training.loop.progress import Progress, say
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.plan import Choice, Plan
from bayesian_layers.training.pretrained import with_pretrained
from bayesian_layers.training.pretrained.backbone import for_fine_tuning
from bayesian_layers.training.suitability import check_method
from bayesian_layers.training.trial import Held, trial_split
from bayesian_layers.training.unfamiliar import measure_costs, predicted_mean
from bayesian_layers.training.workspace import Workspace

_DESCRIBED_ROWS = 100_000


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model, and how it came about.

    Attributes:
        model: it takes the rows of `dataset`, and has no optimiser.
        dataset: as the method had it.
        choices: those that were made for the user.
    """

    model: BayesianModel
    dataset: Dataset
    plan: Plan
    choices: list[Choice]
    findings: Findings

    @property
    def notes(self) -> list[str]:
        return [*map(str, self.choices), *self.findings.notes]

    def as_json(self) -> dict[str, Any]:
        schedule = ("epochs", "steps_per_epoch", "batch_size", "learning_rate")
        return {name: getattr(self.plan, name) for name in schedule} | {
            "choices": [choice.as_json() for choice in self.choices],
            **dataclasses.asdict(self.findings),
        }


def train(
    method: str,
    dataset: Dataset,
    options: TrainingOptions | None = None,
    *,
    workspace: Workspace | None = None,
) -> Trained:
    """Trains a model on a dataset by a named method. The same arguments give the same model.

    Raises:
        ValueError: if the method does not suit the data or the options, before anything is trained.
    """
    job, choices = plan_job(method, dataset, options or TrainingOptions(), workspace or Workspace())
    model = _run(job)
    if job.dataset.kind == "table":
        _for_unfamiliar_rows(job, dataset, model)
    if job.dataset.form == "raw" and job.dataset.schema.is_table:
        signature = reader_of(model).signature
        signature.typical = typical_values(signature.parts(job.dataset.train.arrays(_DESCRIBED_ROWS)[0]))
    if job.progress.is_shown:
        for note in job.findings.notes:
            say(f"{method}  {note}")
    return Trained(_without_optimizer(model), job.dataset, job.plan, choices, job.findings)


def _run(job: Job) -> BayesianModel:
    entry = METHODS.get(job.method)
    with job.progress, _seeded(job.seed):
        model = entry.train(job)
        if not entry.fits_own_noise and (wider := job.fit_noise(model) - 1) >= 0.01:
            rows = job.dataset.validation.rows
            job.tell(f"Only {rows} validation rows set the noise, so it was widened by {wider:.0%}.")
    likelihood = model.likelihood
    if job.dataset.kind == "table" and not job.options.names_likelihood and isinstance(likelihood, Numeric):
        parts = (job.dataset.train, job.dataset.validation)
        if not likelihood.has_origin and not likelihood.support.discrete:
            likelihood.set_limits(*limits_of(np.concatenate([part.targets() for part in parts])))
    return model


def _for_unfamiliar_rows(job: Job, dataset: Dataset, model: BayesianModel) -> None:
    """Tells the model how much to widen for blanks; and, by a trial model, for later dates and new groups."""
    trials, of_groups = dict(job.trials), not METHODS.get(job.method).tries_new_groups
    if split := trial_split(dataset, job.seed, of_groups=of_groups):
        scratch = Workspace(strategy=job.workspace.strategy)
        trial, _ = plan_job(job.method, split[0], job.options, scratch)
        without = _run(dataclasses.replace(trial, progress=job.progress.followed_by(f"{job.method} (trial)")))
        trials |= {case: Held(rows, predicted_mean(without, rows.x)) for case, rows in split[1].items()}
    job.findings.notes += measure_costs(model, job.dataset, trials)


def plan_job(
    method: str, dataset: Dataset, options: TrainingOptions, workspace: Workspace
) -> tuple[Job, list[Choice]]:
    """All that `train` does before it makes a network."""
    entry, replicas = METHODS.get(method), workspace.strategy.num_replicas_in_sync
    dataset = with_pretrained(dataset, options)
    check_method(method, dataset, options, replicas)
    dataset = dataset_for(method, dataset)
    planner = choose_plan(
        method, dataset, options, replicas, own_rules=entry.defaults, cross_validates=entry.cross_validates
    )
    job = Job(
        method=method,
        dataset=dataset,
        options=options,
        plan=planner.plan,
        seed=options.seed,
        workspace=workspace,
        progress=Progress(method, workspace.quiet_seconds),
    )
    return job, planner.choices


def dataset_for(method: str, dataset: Dataset) -> Dataset:
    """The rows as one method has them."""
    entry = METHODS.get(method)
    if entry.cross_validates:
        return dataset.for_cross_validation()
    return for_fine_tuning(dataset) if entry.fine_tunes_backbone else dataset


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras is seeded through Python's and NumPy's global generators, which belong to the caller."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _without_optimizer(trained: BayesianModel) -> BayesianModel:
    """The same network, likelihood and stages, ready to save: a plan's optimiser cannot be."""
    model = model_like(trained, trained.network, trained.likelihood)
    for stage in trained.stages:
        model.attach(stage)
    return model
