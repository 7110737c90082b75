"""What a model that knows its columns and classes returns beside `predict`: an interval, and a label."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from bayesian_layers._arguments import require_level
from bayesian_layers.predictive import Predictive, Stage

LEVEL = 0.9
PREDICTION = "prediction"
_OF_EACH_TARGET = ("mean", "variance", "epistemic_variance", "lower", "upper")


@dataclasses.dataclass(eq=False)
class _CentralInterval(Stage):
    level: float
    depends_on = ()

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        try:
            return dict(zip(("lower", "upper"), predictive.interval(self.level), strict=True))
        except NotImplementedError:  # A user's own distribution may have no CDF.
            return {}


def guarantee_of(model: Any) -> Any:
    """The attached conformal stage, or None."""
    return next((stage for stage in model.stages if hasattr(stage, "covers_whole_rows")), None)


def own_level(model: Any, level: float | None) -> float | None:
    """The level at which the predictive's own interval is needed; None for classes, or under a guarantee."""
    if level is not None:
        require_level(level=level)
    if (guarantee := guarantee_of(model)) is None:
        return None if model.likelihood.is_classification else level or LEVEL
    if level not in (None, guarantee.level):
        raise ValueError(
            f"Expected the level of the attached guarantee, {guarantee.level:g}. Received: {level:g}. Call "
            f"`calibrate(X, y, level={level:g})` first."
        )
    return None


@contextlib.contextmanager
def with_interval(model: Any, level: float | None) -> Iterator[None]:
    """Meanwhile `predict` also returns `lower` and `upper` at this level, if there is one."""
    if level is None:
        yield
        return
    model.attach(_CentralInterval(level))
    try:
        yield
    finally:
        model.detach(_CentralInterval)


def chosen_classes(model: Any, outputs: Mapping[str, Any]) -> tf.Tensor:
    """Each row's class number: that of `LeastCost` if its first actions are the classes, else the likeliest.

    It is -1 for any further action, and for a row without an answer. With several labels a row, each gets 0
    or 1.
    """
    mean = tf.convert_to_tensor(outputs["mean"])
    if model.schema.task == "multilabel":
        return tf.where(tf.math.is_nan(mean), -1, tf.cast(outputs.get("selected", mean > 0.5), tf.int32))
    classes = mean.shape[-1]
    if any(len(stage.costs[0]) >= classes for stage in model.stages if hasattr(stage, "costs")):
        return tf.where(outputs["action"] < classes, outputs["action"], -1)
    return tf.where(tf.math.is_nan(mean[:, 0]), -1, tf.argmax(mean, 1, tf.int32))


def with_prediction(model: Any, outputs: Mapping[str, Any], *, as_text: bool = True) -> dict[str, Any]:
    """Adds `prediction`, if the model knows its classes' names. As text, -1 becomes ""."""
    if not (model.schema and model.schema.class_names):
        return dict(outputs)
    chosen = chosen_classes(model, outputs)
    if as_text and model.schema.task == "classification":
        chosen = tf.gather(["", *model.schema.class_names], chosen + 1)
    return {**outputs, PREDICTION: chosen}


def flattened(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """With `[rows]` in place of `[rows, 1]` for a single target."""
    return {
        key: values[:, 0] if key in _OF_EACH_TARGET and values.shape[1] == 1 else values
        for key, values in outputs.items()
    }


def unflattened(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: values[:, None] if key in _OF_EACH_TARGET and len(values.shape) == 1 else values
        for key, values in outputs.items()
    }
