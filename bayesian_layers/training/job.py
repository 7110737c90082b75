"""What a method is given: the data, the plan, its networks and `fit`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import likelihoods, models
from bayesian_layers.data import Dataset
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.best_epoch import Validator
from bayesian_layers.training.loop import fit as loop
from bayesian_layers.training.loop.batches import ordered_batches
from bayesian_layers.training.loop.optimizers import weights_by_role
from bayesian_layers.training.loop.progress import Progress
from bayesian_layers.training.networks import build_network
from bayesian_layers.training.noise import fit_noise
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.plan import Plan
from bayesian_layers.training.trial import Held
from bayesian_layers.training.unfamiliar import forget_costs
from bayesian_layers.training.workspace import Workspace


@dataclasses.dataclass
class Findings:
    """What a method has to tell, beside its model.

    Attributes:
        cross_validated_nll: for a method that has trained on the validation rows too, stands in for their
            NLL. Each row is scored by the members that did not train on it.
    """

    notes: list[str] = dataclasses.field(default_factory=list)
    cross_validated_nll: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One method on one dataset.

    Attributes:
        members: for a job made by `member`, which member it is, outermost first.
        trials: what the method itself has found on new groups, under `"new"`.
    """

    method: str
    dataset: Dataset
    options: TrainingOptions
    plan: Plan
    seed: int
    workspace: Workspace
    progress: Progress
    findings: Findings = dataclasses.field(default_factory=Findings)
    members: tuple[int, ...] = ()
    trials: dict[str, Held] = dataclasses.field(default_factory=dict)
    _validated: list[BayesianModel] = dataclasses.field(default_factory=list, init=False)
    _networks: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)
    _fits: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)

    def member(self, index: int) -> "Job":
        """A job with its own seed, data order and checkpoints."""
        return dataclasses.replace(self, seed=self._derived_seed(0, index), members=(*self.members, index))

    def reseed(self) -> None:
        """Seeds the layers that are made next, differently on each call."""
        keras.utils.set_random_seed(self._derived_seed(1, next(self._networks)))

    def batches(self, split: str) -> tf.data.Dataset:
        """One ordered, unaugmented pass over `"train"` or `"validation"`."""
        return ordered_batches(self.dataset, split, self.plan)

    def shuffled_batches(self) -> tf.data.Dataset:
        """One unaugmented pass over the training rows, in a random order."""
        return self.dataset.train.batches(self.plan.batch_size, seed=self.seed)

    @property
    def fine_tunes(self) -> bool:
        """Whether the network is a pretrained one."""
        return self.dataset.pretrained is not None and self.dataset.form != "features"

    def likelihood(self) -> likelihoods.Likelihood:
        """A new copy of the plan's likelihood, in the targets' units."""
        chosen = likelihoods.get(self.plan.likelihood)
        return chosen.scaled_to(None if chosen.is_classification else self.dataset.train.targets())

    def _head_likelihood(self) -> likelihoods.Likelihood:
        """Scaling reads all the targets, and only an exposure's offset depends on it."""
        return self.likelihood() if self.dataset.schema.exposure else likelihoods.get(self.plan.likelihood)

    @property
    def width(self) -> int:
        """Of the network's last layer."""
        return likelihoods.get(self.plan.likelihood).units(self.dataset.num_outputs)

    def network(self, factory: str | models.LayerFactory = "deterministic", **options: Any) -> keras.Model:
        """The `--model` architecture with a factory's layers: a functional model from the rows to the head.

        Each call starts from other weights. `options` go to the factory.
        """
        self.reseed()
        planned = self.plan.factory_options if factory == self.method else {}
        layers = models.layer_factory(factory, **{**planned, **options})
        if hasattr(layers, "ensemble_size") and isinstance(factory, str):
            layers = models.layer_factory(layers, ensemble_size=self.options.ensemble_size)
        if self.fine_tunes:
            pretrained: Any = self.dataset.pretrained
            return pretrained.network(self.width, layers)
        network = build_network(
            self.dataset, self.options.model, self._head_likelihood(), layers, **self.plan.model_options
        )
        if self.plan.random_signs:
            for factors in weights_by_role(network)["factor"]:
                factors.assign(np.random.choice([-1.0, 1.0], factors.shape))
        return network

    def wrap(self, network: Any, likelihood: Any = None) -> BayesianModel:
        """A `BayesianModel` of a network or a list of them, with `--samples` draws."""
        likelihood = self.likelihood() if likelihood is None else likelihood
        return BayesianModel(network, likelihood, samples=self.options.samples, mc_dropout=False)

    def plain(self, method: str = "deterministic") -> BayesianModel:
        """A finished model of `method` to start from: loaded if this run has saved one, else trained now."""
        if (saved := self.workspace.saved(method)) is not None:
            next(self._networks), next(self._fits)  # What follows is seeded as if it had been trained here.
            forget_costs(saved)
            return saved
        self.fit_noise(model := self.fit(self.wrap(self.network(method))))
        return model

    def fit_noise(self, model: BayesianModel) -> float:
        """Sets a regression's noise from the validation rows. Returns what it allowed for their fewness."""
        was_validated = any(model is one for one in self._validated)
        return fit_noise(model, self.dataset, self.plan, was_validated=was_validated)

    def tell(self, sentence: str) -> None:
        """Tells the user what the method has found."""
        self.findings.notes.append(sentence)

    def fit(
        self,
        model: BayesianModel,
        optimizer: keras.Optimizer | None = None,
        *,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        penalties: Sequence[Any] = (),
        validator: Validator | None = None,
        member_rows: np.ndarray | None = None,
        plan: Plan | None = None,
        dataset: Dataset | None = None,
    ) -> BayesianModel:
        """Compiles and trains `model`, and returns it.

        Args:
            optimizer: in place of the plan's optimiser and schedule.
            callbacks: one with `get_state() -> dict of arrays` and `set_state(dict)` is checkpointed too.
            penalties: as in `BayesianModel.compile`.
            validator: scores each epoch, in place of Keras's pass over the validation rows.
            member_rows: `[members, rows of each]`. Each member then trains on batches of its own rows.
            plan: in place of the job's, for a second phase of training.
            dataset: the job's rows in another form.
        """
        number = next(self._fits)
        loop.fit(
            model,
            dataset or self.dataset,
            plan or self.plan,
            seed=self._derived_seed(2, number),
            name="-".join([*(f"member{index}" for index in self.members), f"fit{number}"]),
            workspace=self.workspace,
            progress=self.progress,
            optimizer=optimizer,
            callbacks=callbacks,
            penalties=penalties,
            validator=validator,
            member_rows=member_rows,
        )
        if validator is None:
            self._validated.append(model)
        return model

    def _derived_seed(self, *path: int) -> int:
        return int(np.random.SeedSequence(self.seed, spawn_key=path).generate_state(1)[0] >> 1)
