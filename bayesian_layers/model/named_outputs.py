"""What a model that knows its columns and classes returns beside `predict`: an interval, and a label."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from bayesian_layers._arguments import require_level

LEVEL = 0.9
PREDICTION = "prediction"
_OF_EACH_TARGET = ("mean", "variance", "epistemic_variance", "lower", "upper")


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


def chosen_classes(model: Any, outputs: Mapping[str, Any]) -> tf.Tensor:
    """Each row's class number: that of `LeastCost` if its first actions are the classes, else the likeliest.

    It is -1 for any further action, and for a row without an answer. With several labels a row, each gets 0
    or 1. For those, and for two classes, a threshold of `fit_miss_rate` takes the place of one half.
    """
    mean = tf.convert_to_tensor(outputs["mean"])
    if model.schema.task == "multilabel":
        return tf.where(tf.math.is_nan(mean), -1, tf.cast(outputs.get("selected", mean > 0.5), tf.int32))
    classes = mean.shape[-1]
    if any(len(stage.costs[0]) >= classes for stage in model.stages if hasattr(stage, "costs")):
        return tf.where(outputs["action"] < classes, outputs["action"], -1)
    chosen = tf.argmax(mean, 1, tf.int32)
    if classes == 2 and "selected" in outputs:
        label = next(stage.label for stage in model.stages if hasattr(stage, "label"))
        chosen = tf.where(outputs["selected"], label, 1 - label)
    return tf.where(tf.math.is_nan(mean[:, 0]), -1, chosen)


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
