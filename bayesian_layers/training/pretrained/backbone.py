"""`--pretrained`: a method trains a head on a frozen backbone's features, or else fine-tunes the backbone."""

import dataclasses
import functools
import hashlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

from bayesian_layers import models
from bayesian_layers.data import ArrayRows, Dataset, Rows
from bayesian_layers.model import BayesianModel
from bayesian_layers.models.backbones.backbone import Backbone, ImageBackbone
from bayesian_layers.models.backbones.heads import Precomputed, mount
from bayesian_layers.training.networks import preprocess
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.pretrained.readable import without_unreadable
from bayesian_layers.training.pretrained.text_length import choose_length

_MOST_TOKENS = 512  # For an encoder with no limit of its own.


@functools.lru_cache(1)
def _load(name: str, image_size: int | None, max_length: int | None) -> Backbone:
    return Backbone.load(name, image_size=image_size, max_length=max_length)


def backbone_for(options: TrainingOptions, kind: str) -> Any:
    """The backbone that `--pretrained` names, if it takes this kind of data."""
    backbone = _load(options.pretrained, options.image_size, options.max_length)
    if (takes := "image" if isinstance(backbone, ImageBackbone) else "text") != kind:
        example = "facebook/dinov2-small" if kind == "image" else "distilbert/distilbert-base-uncased"
        raise ValueError(
            f"{options.pretrained} takes {takes} data; got {kind} data. Try --pretrained {example}."
        )
    return backbone


class FeatureRows(ArrayRows):
    """The features of images or texts. They are computed when first needed."""

    def __init__(self, raw: Rows, backbone: Backbone) -> None:
        self.raw, self._backbone = raw, backbone
        self.rows, self.parts, self.weight, self.groups = (
            raw.rows,
            raw.parts,
            None,
            getattr(raw, "groups", None),
        )

    @functools.cached_property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._backbone.features(self.raw.x if isinstance(self.raw, ArrayRows) else self.raw.inputs(64))

    @functools.cached_property
    def y(self) -> np.ndarray:  # type: ignore[override]
        return self.raw.targets()

    def take(self, rows: np.ndarray) -> ArrayRows:
        return self.in_memory().take(rows)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A model is trained and scored on the backbone's features, and saved above the backbone."""

    backbone: Backbone

    def encode(self, x: Any) -> Any:
        return self.backbone.features(x, verbose=False)

    def for_scoring(self, model: BayesianModel) -> BayesianModel:
        return mount(Precomputed(self.backbone.width), model)

    def for_saving(self, model: BayesianModel) -> BayesianModel:
        return mount(self.backbone, model)


def as_features(dataset: Dataset, options: TrainingOptions) -> Dataset:
    """The same dataset with a frozen backbone's features for `x`. Its schema stays that of the raw rows."""
    backbone, schema = backbone_for(options, dataset.kind), dataset.schema
    if dataset.kind == "image":
        if schema.pixel_max is None or schema.shape[-1] not in (1, 3):
            raise ValueError("--pretrained needs grey or RGB pixels, from 0 to 1 or from 0 to 255.")
        notes: list[str]
        backbone, notes = backbone.with_options(pixel_max=schema.pixel_max, channels=schema.shape[-1]), []
        dataset = dataclasses.replace(
            dataset, schema=dataclasses.replace(schema, backbone_size=[*backbone.size])
        )
    else:
        dataset = without_unreadable(dataset, backbone.unreadable)
        length, notes = _text_length(backbone, dataset, options)
        if length != backbone.preprocessor.sequence_length:
            backbone = backbone_for(dataclasses.replace(options, max_length=length), "text")
    notes.append(f"Each head reads the {backbone.width} features of {options.pretrained}.")
    splits: dict[str, Any] = {name: FeatureRows(rows, backbone) for name, rows in dataset.splits.items()}
    return dataclasses.replace(
        dataset.with_notes(*notes),
        **splits,
        form="features",
        pretrained=Frozen(backbone),
        source=dataset,
        fingerprint=hashlib.sha256((dataset.fingerprint + backbone.digest()).encode()).hexdigest(),
    )


def _text_length(backbone: Any, dataset: Dataset, options: TrainingOptions) -> tuple[int, list[str]]:
    def count_tokens(texts: tf.Tensor) -> list[int]:
        return [len(ids) + 2 for ids in backbone.preprocessor.tokenizer(texts)]  # With a start and an end.

    positions = getattr(backbone.encoder, "max_sequence_length", None) or _MOST_TOKENS
    return choose_length(dataset, count_tokens, positions=positions, given=options.max_length)


@dataclasses.dataclass(frozen=True)
class FineTuned:
    """The backbone is part of the network, which trains on the images or texts themselves."""

    backbone: Backbone
    features: Dataset

    def network(self, outputs: int, layers: models.LayerFactory) -> keras.Model:
        """The head starts as a linear probe: a random one spoils the features (Kumar et al., 2022)."""
        inputs, head = self.backbone.new_input(), keras.layers.Dense(outputs, name="head", dtype="float32")
        network = keras.Model(
            inputs, head(preprocess(self.features, self.backbone(inputs))), name="pretrained"
        )
        x, y = self.features.train.arrays()
        if self.features.task == "classification" and outputs == len(np.unique(y)):
            probe = LogisticRegression(max_iter=500).fit(np.asarray(preprocess(self.features, x)), y)
            weights = [probe.coef_.T, probe.intercept_]
            head.set_weights([np.concatenate([-w, w], -1) / 2 for w in weights] if outputs == 2 else weights)
        return models.convert(network, layers).network

    def encode(self, x: Any) -> Any:
        return x

    def for_scoring(self, model: BayesianModel) -> BayesianModel:
        return model

    def for_saving(self, model: BayesianModel) -> BayesianModel:
        return model


def for_fine_tuning(dataset: Dataset) -> Dataset:
    """In place of a frozen backbone's features, the raw rows. Any other dataset is returned as it is."""
    if not isinstance(dataset.pretrained, Frozen):
        return dataset
    pretrained = FineTuned(dataset.pretrained.backbone, dataset)
    return dataclasses.replace(
        dataset.raw, pretrained=pretrained, fingerprint=dataset.fingerprint, notes=dataset.notes
    )
