"""Makes every choice that the user did not, and records the reason for each.

The rules run in the order of `choose_plan`, and each may overrule an earlier one, but never the user.
A rule that only one method needs stands in that method's file, and runs last.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from bayesian_layers.data import Dataset
from bayesian_layers.training import probes
from bayesian_layers.training.cifar import published_settings
from bayesian_layers.training.families import family_for
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.plan import Choice, Plan

FEWEST_STEPS_FOR_XLA = 1000  # On a CPU, compiling takes as long as this many steps of a small network.
_MOST_EPOCHS, _MOST_STEPS = 20, 50_000
_SMALL_TABLE_EPOCHS = 10
_WEAKEST_DECAY, _STRONGEST_DECAY = 80.0, 3800.0  # Times the rows.
_MOST_DECAY = 13.0  # Adam holds weights below 1 / decay, and smaller ones cannot even fit a plane.
_FEW_COLUMNS = 8  # With fewer, each weight of the first layer must be larger, so the decay is weaker.
_USUAL_BATCH = 64  # Adam divides the gradient by its noise, so in smaller batches a decay pulls harder.
_DECAY_AT_FULL_RATE = 0.3
_HEAD_DECAY = 30.0  # Times the rows.


@dataclasses.dataclass(frozen=True)
class _Network:
    """What suits one kind of network: so many passes over the rows, but at least so many steps."""

    name: str
    passes: int
    fewest_steps: int
    settings: dict[str, Any]
    validation_samples: int = 4


_MLP = _Network("an MLP", 10, 2000, {"batch_size": 64, "learning_rate": 5e-3, "weight_decay": 0.01}, 8)
_FINE_TUNING = {"warmup": 0.1, "clip_norm": 1.0}
_NETWORKS = {
    "mlp": _MLP,
    # Its error keeps falling long after a classifier has converged.
    "regression": _Network("an MLP's regression", 10, 6000, _MLP.settings | {"weight_decay": 0.05}, 8),
    "lenet": _Network(
        "LeNet",
        5,
        2000,
        {"batch_size": 128, "learning_rate": 3e-3, "weight_decay": 0.1, "model_options": {"dropout": 0.15}},
    ),
    "wrn": _Network(
        "a Wide-ResNet", 20, 2000, {"batch_size": 64, "learning_rate": 1e-2, "weight_decay": 0.05}
    ),
    "bert": _Network(
        "BERT", 3, 200, {"batch_size": 64, "learning_rate": 2e-4, "head_rate": 10.0, **_FINE_TUNING}, 1
    ),
    "head": _Network(
        "a linear head on a frozen backbone",
        10,
        600,
        {"batch_size": 64, "learning_rate": 0.02, "model_options": {"hidden_units": ()}},
        8,
    ),
    "backbone": _Network("a fine-tuned backbone", 3, 1, {"batch_size": 16, **_FINE_TUNING}, 1),
}


class Planner:
    """A plan in the making, with the choices that have led to it."""

    def __init__(self, method: str, dataset: Dataset, options: TrainingOptions, replicas: int = 1) -> None:
        self.method, self.dataset, self.options, self.replicas = method, dataset, options, replicas
        names = (
            "epochs",
            "batch_size",
            "learning_rate",
            "likelihood",
            "crop_and_flip",
            "split_batch",
            "augmix",
        )
        self._given = {name: value for name in names if (value := getattr(options, name))}
        self.plan = Plan(**self._given, kl_weight=options.kl_weight, static_shapes=options.strategy == "tpu")
        self.choices: list[Choice] = []

    def choose(self, reason: str, **values: Any) -> None:
        """Sets those of these fields of the plan that the user has not given."""
        values = {name: value for name, value in values.items() if name not in self._given}
        self.derive(**values)
        self._record(reason, values)

    def choose_own(self, reason: str, **values: Any) -> None:
        """Adds to the plan's `own`."""
        self.derive(own={**self.plan.own, **values})
        self._record(reason, values)

    def derive(self, **values: Any) -> None:
        """Sets fields that follow from the others, or that only bear on speed. They are not recorded."""
        self.plan = dataclasses.replace(self.plan, **values)

    def _record(self, reason: str, values: dict[str, Any]) -> None:
        kept = [Choice({k: v for k, v in old.items() if k not in values}, why) for old, why in self.choices]
        self.choices = [choice for choice in (*kept, Choice(values, reason)) if choice.values]

    def without_loop(self) -> None:
        """For a method that has no use for the schedule and the regularisers: forgets those choices."""
        self.choices = [choice for choice in self.choices if "likelihood" in choice.values]

    def fit_batch_to_rows(self) -> None:
        """Keeps the batch within the training rows, and makes an epoch one pass over them."""
        rows, replicas, size = self.dataset.train.rows, self.replicas, self.plan.batch_size
        if size > rows:
            self._given.pop("batch_size", None)
            self.choose("A batch cannot hold more than the training rows.", batch_size=rows - rows % replicas)
            size = self.plan.batch_size
        if size < replicas or (self.plan.static_shapes and size % replicas):
            raise ValueError(
                f"Expected a batch that gives each of the {replicas} replicas some rows, and on a TPU "
                f"equally many; got {size} of {rows} training rows. "
                f"Set --batch-size to a multiple of {replicas}."
            )
        self.derive(steps_per_epoch=rows // size)

    def train_for(self, reason: str, steps: int, most_epochs: int) -> None:
        """Takes at least `steps` steps, in epochs of whole passes, unless the user has given the epochs."""
        if self.options.epochs:
            return
        steps_per_pass = self.dataset.train.rows // self.plan.batch_size
        steps_per_epoch = steps_per_pass * math.ceil(steps / most_epochs / steps_per_pass)
        self.choose(reason, epochs=math.ceil(steps / steps_per_epoch), steps_per_epoch=steps_per_epoch)

    @property
    def is_mlp(self) -> bool:
        return self.options.architecture == "mlp"

    @functools.cached_property
    def strength(self) -> float | None:
        """How strongly an MLP must be regularised on this table, from 0 to 1. None unless it is small."""
        return probes.regularization_strength(self.dataset) if self.is_mlp else None


def basic_planner(method: str, dataset: Dataset, options: TrainingOptions, replicas: int = 1) -> Planner:
    """The choices that follow from the network and the number of rows. It reads no row."""
    planner = Planner(method, dataset, options, replicas)
    _likelihood(planner)
    if options.recipe:
        _published(planner)
    else:
        _for_network(planner)
    return planner


def choose_plan(
    method: str,
    dataset: Dataset,
    options: TrainingOptions,
    replicas: int = 1,
    *,
    own_rules: Callable[[Planner], None] | None = None,
    cross_validates: bool = False,
) -> Planner:
    """The whole plan of one method."""
    planner = basic_planner(method, dataset, options, replicas)
    if planner.is_mlp and dataset.form == "raw" and probes.is_small_table(dataset):
        _input_noise(planner)
        if not cross_validates:
            _weight_decay(planner)
            _late_epochs(planner)
    if own_rules:
        own_rules(planner)
    return planner


def _likelihood(planner: Planner) -> None:
    usual, by_row = {
        "classification": ("categorical", "heteroscedastic-categorical"),
        "multilabel": ("bernoulli", "bernoulli"),
        "regression": ("gaussian", "heteroscedastic"),
    }[planner.dataset.task]
    if planner.dataset.schema.exposure:
        family = family_for(planner.dataset.train.targets(), has_exposure=True)
        planner.choose(family.reason, likelihood=family.likelihood)
    elif planner.options.heteroscedastic:
        planner.derive(likelihood=planner.options.likelihood or by_row)
    else:
        planner.choose(f"It is the usual one for {planner.dataset.task}.", likelihood=usual)


def _published(planner: Planner) -> None:
    """`--epochs` stretches the schedule, and `--batch-size` scales the rate."""
    settings = published_settings(planner.method, planner.options.ensemble_size)
    planner.choose("These are the published settings.", **settings)
    planner.fit_batch_to_rows()
    rate = settings["learning_rate"] * planner.plan.batch_size / settings["batch_size"]
    planner.choose("The published rate is in proportion to the batch.", learning_rate=rate)


def _for_network(planner: Planner) -> None:
    dataset, kind = planner.dataset, planner.options.architecture
    if planner.is_mlp and dataset.pretrained:
        kind = "head" if dataset.form == "features" else "backbone"
    elif planner.is_mlp and dataset.task == "regression":
        kind = "regression"
    network = _NETWORKS[kind]
    planner.choose(f"These suit {network.name}.", **network.settings)
    planner.fit_batch_to_rows()
    steps = max(network.fewest_steps, min(network.passes * planner.plan.steps_per_epoch, _MOST_STEPS))
    reason = f"That makes {network.passes} passes, within {network.fewest_steps:,} to {_MOST_STEPS:,} steps."
    planner.train_for(reason, steps, _SMALL_TABLE_EPOCHS if kind == "head" else _MOST_EPOCHS)
    if kind == "head":
        planner.choose("Like a prior, it falls with the rows.", weight_decay=_HEAD_DECAY / dataset.train.rows)
    planner.derive(validation_samples=network.validation_samples)
    if kind in ("mlp", "regression", "head"):
        planner.derive(validation_batch_size=512)
    if kind in ("mlp", "regression") and planner.options.strategy == "default":
        planner.derive(xla_from_steps=FEWEST_STEPS_FOR_XLA)


def _input_noise(planner: Planner) -> None:
    if scales := probes.input_noise(planner.dataset):
        planner.choose("The gaps between the classes leave room for this much noise.", input_noise=scales)


def _weight_decay(planner: Planner) -> None:
    """The best decay varies a hundredfold between small tables. Like a prior, it falls with the rows."""
    dataset, plan, strength = planner.dataset, planner.plan, planner.strength or 0.0
    decay = min((_WEAKEST_DECAY + strength * _STRONGEST_DECAY) / dataset.train.rows, _MOST_DECAY)
    decay *= min(probes.count_features(dataset) / _FEW_COLUMNS, 1)
    decay *= math.sqrt(min((planner.options.batch_size or _USUAL_BATCH) / _USUAL_BATCH, 1))
    decay = max(float(f"{decay:.2g}"), plan.weight_decay)  # Rounded, so that all workers agree.
    planner.choose(
        f"Ridge regressions rate the table {strength:.2f}, from 0 (clear and curved) to 1 (noisy or linear).",
        weight_decay=decay,
    )
    # The factors of BatchEnsemble and rank-1 are not decayed, and would grow to make up for the kernels.
    planner.derive(fast_rate=min(_DECAY_AT_FULL_RATE / decay, 1.0))


def _late_epochs(planner: Planner) -> None:
    """Under that decay the last epoch is seldom worse than another, and few validation rows cannot tell."""
    dataset, steps = planner.dataset, planner.plan.steps
    evidence = float(dataset.validation.rows)
    if dataset.task == "classification":  # The NLL comes mostly from the mistakes, which may be a handful.
        share_of_mistakes = (planner.strength or 0.0) ** 2 * (len(dataset.schema.class_names) - 1)
        evidence = max(evidence * min(share_of_mistakes, 1), 1)
    planner.choose(
        "The validation rows are few, so a later epoch is kept unless it is worse by this share.",
        tolerance=round(evidence**-0.5, 3),
    )
    if dataset.task == "regression" and (planner.strength or 0.0) > 0.5:
        planner.train_for("A nearly linear regression needs half the steps.", steps // 2, _SMALL_TABLE_EPOCHS)
    elif planner.plan.epochs > _SMALL_TABLE_EPOCHS:
        planner.train_for("A small table takes many passes between validations.", steps, _SMALL_TABLE_EPOCHS)
