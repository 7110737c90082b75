"""What every library's worker shares: the networks, their weights, the data, and the loop that takes orders.

Nothing here imports a library under test, so it runs in the peers' environment and under either Keras.
"""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

DRAWS, MEMBERS, BATCH = 32, 4, 128
SCALE, RAW_SCALE = 0.02, float(np.log(np.expm1(0.02)))  # Of every posterior, and before the softplus.
RATE = 0.1  # Of dropout.
EXAMPLES = 1_000_000  # N, so that the KL and the NLL are of one size in the loss.
LENGTH_SCALE = 8.0
LEARNING_RATE = 1e-9  # A step costs the same at any rate, and at this one the libraries' weights stay equal.
SHAPES = {"mlp": (784,), "small": (8,), "lenet": (28, 28, 1), "wrn": (32, 32, 3)}


@dataclasses.dataclass
class Variant:
    """One way to do a case. `run` is timed; `check` turns its result into numbers that all must agree on."""

    run: Callable[[], Any]
    check: Callable[[Any], Any]


def kernel(shape: Any, dtype: Any = None, **_: Any) -> np.ndarray:
    """An initializer that gives every library the same weights."""
    shape = [int(size) for size in shape]
    return np.random.default_rng(shape).normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype("float32")


def data(network: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((rows, *SHAPES[network]), "float32"), random.integers(10, size=rows)


def build(
    keras: Any,
    name: str,
    dense: Any = None,
    conv: Any = None,
    drop: Any = None,
    head: Any = None,
    norm: Any = None,
) -> Any:
    """The network `name` from a library's own layers; those not given are stock."""
    layers = keras.layers
    dense = dense or (lambda *args, **options: layers.Dense(*args, kernel_initializer=kernel, **options))
    conv = conv or (lambda *args, **options: layers.Conv2D(*args, kernel_initializer=kernel, **options))

    def activate(x: Any) -> Any:
        return layers.ReLU()((norm or layers.BatchNormalization)()(x))

    x = inputs = keras.Input(SHAPES[name])
    if name == "lenet":
        for filters, padding in (6, "same"), (16, "valid"):
            x = layers.MaxPooling2D()(conv(filters, 5, padding=padding, activation="relu")(x))
        x = layers.Flatten()(x)
    if name == "wrn":  # WRN-10-2
        same = {"padding": "same", "use_bias": False}
        x = conv(16, 3, **same)(x)
        for filters, strides in (32, 1), (64, 2), (128, 2):
            y = conv(filters, 3, **same)(activate(conv(filters, 3, strides=strides, **same)(activate(x))))
            x = layers.Add()([conv(filters, 1, strides=strides, **same)(x), y])
        x = layers.GlobalAveragePooling2D()(activate(x))
    for units in {"mlp": (512, 512), "small": (50,), "lenet": (120, 84), "wrn": ()}[name]:
        x = dense(units, activation="relu")(x)
        x = drop(x) if drop else x
    return keras.Model(inputs, head(x) if head else dense(10)(x))


def moments(result: Any) -> list[float]:
    """From the mean and the variance over draws, `[rows, classes]`: the top mean, and the total deviation."""
    mean, variance = map(np.asarray, result)
    return [float(mean.max(1).mean()), float(np.sqrt(variance.sum(1).mean()))]


def last_loss(history: Any) -> list[float]:
    return [float(history.history["loss"][-1])]


def serve(variants_of: Callable[..., dict[str, Callable[[], Variant]]]) -> None:
    """Reads orders, one JSON line each: a case to set up and warm, or a variant of it to time once."""
    answers, sys.stdout = sys.stdout, sys.stderr
    variants: dict[str, Variant] = {}
    for line in sys.stdin:
        answer: Any
        if isinstance(order := json.loads(line), dict):
            variants = {name: make() for name, make in variants_of(**order).items()}
            answer = {name: variant.check(variant.run()) for name, variant in variants.items()}
        else:
            start = time.perf_counter()
            variants[order].run()
            answer = 1000 * (time.perf_counter() - start)
        print(json.dumps(answer), file=answers, flush=True)
