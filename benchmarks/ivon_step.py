"""The CPU time of a training step under IVON, over Adam's: `python benchmarks/ivon_step.py`."""

import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from _results import DOCS, markdown, run, write_result

import bayesian_layers as bl

ROUNDS = 5
# Each network's builder, the shape of its batch, whether XLA compiles it, and the steps in a round.
CASES = {
    "MLP 128-128": (lambda: bl.models.mlp((64,), 10), (64, 64), False, 100),
    "MLP 128-128, XLA": (lambda: bl.models.mlp((64,), 10), (64, 64), True, 200),
    "MLP 512-512": (lambda: bl.models.mlp((784,), 10, hidden_units=(512, 512)), (128, 784), False, 10),
    "MLP 512-512, XLA": (lambda: bl.models.mlp((784,), 10, hidden_units=(512, 512)), (128, 784), True, 10),
    "LeNet": (lambda: bl.models.lenet((28, 28, 1), 10), (128, 28, 28, 1), False, 4),
}


def timer(
    network: keras.Model, optimizer: keras.Optimizer, shape: tuple[int, ...], xla: bool, steps: int
) -> Callable[[], float]:
    """A function that trains for `steps` steps, and returns the CPU milliseconds of one."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(optimizer, loss, jit_compile=xla)
    random = np.random.default_rng(0)
    x, y = random.random((steps, *shape), np.float32), random.integers(10, size=(steps, shape[0]))
    batches = tf.data.Dataset.from_tensor_slices((x, y))
    marks = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: marks.append(time.process_time())
    )

    def train() -> float:
        marks.clear()
        network.fit(batches, callbacks=[clock], shuffle=False, verbose=0)
        return 1000 * np.median(np.diff(marks))

    return train


def main(out: Path = DOCS) -> None:
    rows = []
    for name, (build, *options) in CASES.items():
        optimizers = keras.optimizers.Adam(), bl.inference.IVON(num_examples=50_000)
        timers = [timer(build(), optimizer, *options) for optimizer in optimizers]
        adam, ivon = np.median([[train() for train in timers] for _ in range(ROUNDS)], 0)
        rows.append([name, *(f"{value:.2f}" for value in (adam, ivon, ivon / adam))])
    write_result("ivon_step", markdown(["Network", "Adam, ms", "IVON, ms", "Ratio"], rows), out=out)


if __name__ == "__main__":
    run(main)
