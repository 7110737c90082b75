"""Terms for `BayesianModel.compile(penalties=...)` that train a classifier on shifted or foreign inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._config import Configurable, register
from bayesian_layers._inputs.batch import rows_in, unpack
from bayesian_layers.model.objective import Step
from bayesian_layers.shift.augmentation import VIEWS


@register
@dataclasses.dataclass(eq=False)
class JensenShannonConsistency(Configurable):
    """A penalty that makes a classifier agree on an image and its `augmix` views (Hendrycks et al., 2020).

    Pass it to `BayesianModel.compile(penalties=...)`. The term is weight · mean_v KL(p_v ‖ mean p), over the
    three versions v. Each member of an ensemble is compared with itself, so it does not pull members
    together.

    Args:
        weight: multiplies the term.
    """

    weight: float = 12.0

    def __post_init__(self) -> None:
        require_positive(weight=self.weight)

    def __call__(self, step: Step) -> tf.Tensor:
        outputs = [step.forward(_extra(step, name, "augmix(dataset)")) for name in VIEWS]
        p = _probabilities(step, tf.stack([step.outputs[:, : outputs[0].shape[1]], *outputs]))
        log_p, log_mean = (tf.math.log(tf.maximum(each, 1e-7)) for each in (p, tf.reduce_mean(p, 0)))
        divergence = tf.reduce_mean(
            tf.reduce_sum(p * (log_p - log_mean), list(range(3, len(p.shape)))), [0, 2]
        )
        return self.weight * tf.reduce_mean(step.weight * divergence)


@register
@dataclasses.dataclass(eq=False)
class OutlierExposure(Configurable):
    """A penalty that teaches a classifier to be unsure of unrelated inputs (Hendrycks et al., 2019).

    It is the cross-entropy from uniform labels, on the inputs that `with_outliers` adds.

    ```python
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(64)
    outliers = tf.data.Dataset.from_tensor_slices(x_foreign).batch(64)
    model.compile("adam", penalties=[bl.shift.OutlierExposure()])
    model.fit(bl.shift.with_outliers(dataset, outliers), epochs=20)
    ```

    Args:
        weight: multiplies the term.
    """

    weight: float = 0.5

    def __post_init__(self) -> None:
        require_positive(weight=self.weight)

    def __call__(self, step: Step) -> tf.Tensor:
        outputs = step.forward(_extra(step, "outliers", "with_outliers(dataset, outliers)"))
        uniform = tf.ones_like(outputs[:, 0]) / _probabilities(step, outputs).shape[-1]
        return -self.weight * tf.reduce_mean(
            step.likelihood.log_prob(step.likelihood.parameters(outputs), uniform)
        )


def with_outliers(dataset: tf.data.Dataset, outliers: tf.data.Dataset) -> tf.data.Dataset:
    """Adds a batch of unrelated inputs to each batch of a data set, for `OutlierExposure`.

    Args:
        dataset: the training batches. To use AugMix too, apply `augmix` first.
        outliers: batches of inputs without labels. They are repeated as needed, and each is cut or cycled to
            the size of the training batch.
    """

    def join(batch: Any, foreign: Any) -> tuple[Any, ...]:
        x, y, weight, extras = unpack(batch)
        rows = tf.range(rows_in(x)) % rows_in(foreign)
        foreign = tf.nest.map_structure(
            lambda like, part: tf.ensure_shape(tf.cast(tf.gather(part, rows), like.dtype), like.shape),
            x,
            foreign,
        )
        return (
            x,
            y,
            tf.ones([rows_in(x)]) if weight is None else weight,
            {**(extras or {}), "outliers": foreign},
        )

    return tf.data.Dataset.zip(dataset, outliers.repeat()).map(join)


def _extra(step: Step, name: str, source: str) -> Any:
    if not step.likelihood.is_classification:
        raise ValueError(f"This penalty is for classes; got a {type(step.likelihood).__name__} likelihood.")
    if not isinstance(step.extras, Mapping) or name not in step.extras:
        raise ValueError(f"Expected batches that carry {name!r}. Train on `bl.shift.{source}`.")
    return step.extras[name]


def _probabilities(step: Step, outputs: tf.Tensor) -> tf.Tensor:
    likelihood = step.likelihood
    return likelihood.class_probabilities(likelihood.mean(likelihood.parameters(outputs)))
