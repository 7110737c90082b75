"""The object that a method's recipe is given: the data, the architecture and `fit`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import models
from bayesian_layers.model import BayesianModel
from bayesian_layers.models.networks.wide_resnet import build_wide_resnet
from bayesian_layers.recipes.data import Pretrained, TableData
from bayesian_layers.recipes.training import loop
from bayesian_layers.recipes.training.finishing import fit_held_out_noise
from bayesian_layers.recipes.training.folds import MemberRows
from bayesian_layers.recipes.training.optimizers import weights_by_role
from bayesian_layers.recipes.training.setup import TrainingSetup, ordered_batches


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(TrainingSetup):
    """One method on one problem.

    Attributes:
        pretrained: the model that is fine-tuned, if any: BERT, or a backbone under `lora-ensemble`.
        notes: what the recipe has told the user.
        members: for a job made by `member`, which member it is, outermost first.
    """

    pretrained: Pretrained | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    members: tuple[int, ...] = ()
    _networks: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)
    _fits: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)

    def member(self, index: int, **plan_changes: Any) -> "Job":
        """A job with its own seed, data order and checkpoints, and with these fields of the plan changed."""
        member = dataclasses.replace(self, seed=self._derived_seed(0, index), members=(*self.members, index))
        return member.with_plan(**plan_changes)

    def with_plan(self, **changes: Any) -> "Job":
        """The same job with these fields of the plan changed. Call it before making any network."""
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))

    def with_settings(self, **changes: Any) -> "Job":
        """The same job with these options changed. Call it before making any network."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def by_member(self, places: np.ndarray) -> "Job":
        """A job in which each member of a network trains on batches of its own, of the plan's size.

        Args:
            places: `[members, rows of each]`, among the training rows of a table.
        """
        plan, problem = self.plan, self.problem
        data = TableData(
            train=MemberRows(problem.train.in_memory(), places, plan.steps_per_epoch * plan.batch_size),
            validation=problem.validation,
            task=problem.task,
            num_outputs=problem.num_outputs,
            statistics=problem.statistics,
        )
        job = dataclasses.replace(self, problem=data).with_settings(split_batch=True)
        return job.with_plan(batch_size=len(places) * plan.batch_size)

    def reseed(self) -> None:
        """Seeds the layers that are made next, differently on each call."""
        keras.utils.set_random_seed(self._derived_seed(1, next(self._networks)))

    def dataset(self, split: str) -> tf.data.Dataset:
        """One ordered, unaugmented pass over `"train"` or `"validation"`, in batches of `(x, y)`."""
        return ordered_batches(self, getattr(self.problem, split))

    def arrays(self, split: str) -> tuple[Any, np.ndarray]:
        """`(x, y)` of `"train"` or `"validation"`, in memory."""
        return getattr(self.problem, split).arrays()

    def features(self) -> tuple[Any, keras.KerasTensor]:
        """Fresh Keras inputs and their preprocessed, flat features, for a method with its own network."""
        inputs = self.problem.keras_inputs()
        features = self.problem.preprocess(inputs)
        return inputs, features if len(features.shape) == 2 else keras.layers.Flatten()(features)

    def network(
        self, method: str | models.LayerFactory = "deterministic", outputs: int | None = None, **options: Any
    ) -> keras.Model:
        """The `--model` architecture with a method's layers: a functional model from raw inputs to head.

        Each call starts from other weights. `options` go to the method's layer factory.
        """
        self.reseed()
        planned = self.plan.method_options if method == self.method else {}
        layers = models.layer_factory(method, **{**planned, **options})
        if hasattr(layers, "ensemble_size") and isinstance(method, str) and "ensemble_size" not in options:
            layers = models.layer_factory(layers, ensemble_size=self.settings.ensemble_size)
        outputs = outputs or self.width
        if self.pretrained:
            return self.pretrained.network(outputs, layers)
        architecture, *sizes = self.settings.model.split("-")
        builder: Any = {"mlp": models.mlp, "lenet": models.lenet, "wrn": build_wide_resnet}[architecture]
        shape = dict(zip(("width", "depth"), map(int, reversed(sizes)), strict=False))
        inputs = self.problem.keras_inputs()
        body = builder(
            self.problem.preprocess(inputs), outputs, method=layers, **shape, **self.plan.model_options
        )
        network = keras.Model(inputs, body.output, name=body.name)
        if self.plan.random_signs:
            for factors in weights_by_role(network)["factor"]:
                factors.assign(np.random.choice([-1.0, 1.0], factors.shape))
        return network

    def wrap(self, network: Any, likelihood: Any = None) -> BayesianModel:
        """A `BayesianModel` of a network or a list of them, with `--samples` draws."""
        likelihood = self.likelihood() if likelihood is None else likelihood
        return BayesianModel(network, likelihood, samples=self.settings.samples)

    def plain(self, method: str = "deterministic") -> BayesianModel:
        """A trained model of `method` to start from: loaded if this run has saved one, else trained now."""
        if (saved := self.saved(method)) is not None:
            next(self._networks), next(self._fits)  # What follows is seeded as if it had been trained here.
            return saved
        return self.fit(self.wrap(self.network(method)))

    def saved(self, method: str) -> BayesianModel | None:
        """The model of `method` on this data, if an earlier job has kept one."""
        return None

    def tell(self, sentence: str) -> None:
        """Tells the user what the recipe chose or found."""
        self.notes.append(sentence)

    def combine(self, members: Sequence[BayesianModel]) -> BayesianModel:
        """The deep ensemble of trained models. In regression its noise is set from the validation rows."""
        model = self.wrap([member.network for member in members])
        model.likelihood.set_weights(members[0].likelihood.get_weights())
        return self.with_held_out_noise(model)

    def with_held_out_noise(self, model: BayesianModel) -> BayesianModel:
        """Sets a regression's one noise from the validation rows, since training residuals understate it."""
        fit_held_out_noise(self, model)
        return model

    def fit(
        self,
        model: BayesianModel,
        optimizer: keras.Optimizer | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        penalties: Sequence[Any] = (),
        epochs: int | None = None,
        keep_best: bool = True,
        validator: keras.callbacks.Callback | None = None,
    ) -> BayesianModel:
        """Compiles and trains `model` by the plan, and returns it.

        Args:
            optimizer: in place of the plan's optimiser and schedule.
            callbacks: one with `get_state() -> dict of arrays` and `set_state(dict)` is checkpointed too.
            penalties: as in `BayesianModel.compile`.
            epochs: in place of the plan's.
            keep_best: whether the plan may end with the best epoch on the validation rows, and set a
                regression's noise from them. Samplers pass False.
            validator: takes the place of the validation rows. It logs `val_loss` and chooses the epoch.
        """
        plan = dataclasses.replace(
            self.plan, epochs=epochs or self.plan.epochs, keep_best=keep_best and self.plan.keep_best
        )
        number = next(self._fits)
        stage = "-".join([*(f"member{index}" for index in self.members), f"fit{number}"])
        job = dataclasses.replace(self, plan=plan, seed=self._derived_seed(2, number))
        loop.fit(job, model, stage, optimizer, callbacks, penalties, validator)
        return model

    def _derived_seed(self, *path: int) -> int:
        return int(np.random.SeedSequence(self.seed, spawn_key=path).generate_state(1)[0] >> 1)
