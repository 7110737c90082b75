"""`--pretrained`: every method trains and is scored on a backbone's features, and is saved above it."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import keras
import numpy as np

from bayesian_layers.evaluation import NearestNeighbors
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.model import BayesianModel
from bayesian_layers.models.backbones.backbone import Backbone, ImageBackbone
from bayesian_layers.models.backbones.heads import Precomputed, mount
from bayesian_layers.recipes.splits import ArraySplit, Split
from bayesian_layers.recipes.training.plan import Plan, fit_to_rows

_FALSE_ALARM_RATE = 0.05
_HEAD = Plan(
    epochs=10,
    batch_size=64,
    learning_rate=0.02,
    validation_samples=8,
    xla=False,
    model_options={"hidden_units": ()},
)
_FEWEST_STEPS, _DECAY = 600, 30.0
_LENGTH = 5.0  # Of a typical row of features. Under a prior of N(0, 1), logits are then of about this size.


@functools.lru_cache(1)
def _load(name: str, image_size: int | None, max_length: int | None) -> Backbone:
    return Backbone.load(name, image_size=image_size, **{"max_length": max_length} if max_length else {})


def backbone_for(settings: Settings, kind: str) -> Any:
    """The backbone that `--pretrained` names, if it takes this kind of data."""
    backbone = _load(settings.pretrained, settings.image_size, settings.max_length)
    if (takes := "image" if isinstance(backbone, ImageBackbone) else "text") != kind:
        example = "facebook/dinov2-small" if kind == "image" else "distilbert/distilbert-base-uncased"
        raise RunError(
            f"{settings.pretrained} takes {takes} data; got {kind} data. Try --pretrained {example}."
        )
    return backbone


def head_plan(settings: Settings, rows: int, replicas: int) -> Plan:
    """A pretrained model's features need only a linear head. Like a prior, its decay falls with the rows."""
    plan = fit_to_rows(_HEAD, settings, rows, replicas)
    passes = 1 if settings.epochs else math.ceil(_FEWEST_STEPS / plan.steps)
    return dataclasses.replace(
        plan, steps_per_epoch=passes * plan.steps_per_epoch, weight_decay=_DECAY / rows
    )


class FeatureSplit(ArraySplit):
    """The features of a split of images or texts. They are computed when first needed."""

    def __init__(self, raw: Split, backbone: Backbone) -> None:
        self.raw, self._backbone = raw, backbone
        self.rows, self.parts, self.weight = raw.rows, raw.parts, None

    @functools.cached_property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._backbone.features(
            self.raw.x if isinstance(self.raw, ArraySplit) else self.raw.inputs(64)
        )

    @functools.cached_property
    def y(self) -> np.ndarray:  # type: ignore[override]
        return self.raw.targets()

    def take(self, rows: np.ndarray) -> ArraySplit:
        return self.in_memory().take(rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureProblem(Problem):
    """A problem whose rows are a backbone's features. Its schema is still that of the raw rows."""

    backbone: Backbone
    source: Problem

    @classmethod
    def of(cls, problem: Problem, settings: Settings) -> "FeatureProblem":
        backbone, schema = backbone_for(settings, problem.kind), problem.schema
        if problem.kind == "image":
            if schema.pixel_max is None or schema.shape[-1] not in (1, 3):
                raise RunError("--pretrained needs grey or RGB pixels, from 0 to 1 or from 0 to 255.")
            backbone = backbone.with_options(pixel_max=schema.pixel_max, channels=schema.shape[-1])
        fields = dict(vars(problem))
        fields |= {name: FeatureSplit(one, backbone) for name, one in problem.splits.items()}
        fields["fingerprint"] = hashlib.sha256((problem.fingerprint + backbone.digest()).encode()).hexdigest()
        note = f"Each head reads the {backbone.width} features of {settings.pretrained}."
        fields |= {"statistics": {}, "notes": (*problem.notes, note)}
        return cls(**fields, backbone=backbone, source=problem)

    @property
    def is_table(self) -> bool:
        return True

    @property
    def has_strings(self) -> bool:
        return False

    @property
    def raw(self) -> Problem:
        return self.source

    def prepare(self) -> None:
        for split in self.splits.values():
            split.arrays(1)

    def encode(self, x: Any) -> Any:
        return self.backbone.features(x, verbose=False)

    def keras_inputs(self) -> Any:
        return Precomputed(self.backbone.width).new_input()

    def preprocess(self, inputs: Any) -> Any:
        """Centres the features and scales them all alike, which keeps the distances between rows."""
        features = np.asarray(self.train.arrays()[0], np.float64)
        scale = _LENGTH / (math.sqrt(features.var(0).sum()) or 1.0)
        return keras.layers.Rescaling(scale, (-scale * features.mean(0)).tolist(), dtype="float32")(inputs)

    def for_scoring(self, model: BayesianModel) -> BayesianModel:
        return mount(Precomputed(self.backbone.width), model)

    def for_saving(self, model: BayesianModel) -> BayesianModel:
        return mount(self.backbone, flag_foreign_rows(self.for_scoring(model), self))


def flag_foreign_rows(model: BayesianModel, problem: Problem) -> BayesianModel:
    """Attaches the distance to the training rows, with a threshold from the validation rows."""
    rate = max(_FALSE_ALARM_RATE, 1 / (problem.validation.rows + 1))
    score = NearestNeighbors(model, problem.train.inputs(64))
    score.attach(problem.validation.inputs(64), false_alarm_rate=rate)
    return model
