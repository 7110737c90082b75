"""The CPU time of a training step under IVON, over Adam's: `python benchmarks/ivon_step.py`."""

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._files import atomic_path

RESULT = Path(__file__).parents[1] / "docs/results/ivon_step.txt"
ROUNDS = 5
# Each network's builder, the shape of its batch, whether XLA compiles it, and the steps in a round.
CASES = {
    "MLP 128-128": (lambda: bl.models.mlp((64,), 10), (64, 64), False, 100),
    "MLP 128-128, XLA": (lambda: bl.models.mlp((64,), 10), (64, 64), True, 200),
    "MLP 512-512": (lambda: bl.models.mlp((784,), 10, hidden_units=(512, 512)), (128, 784), False, 10),
    "MLP 512-512, XLA": (lambda: bl.models.mlp((784,), 10, hidden_units=(512, 512)), (128, 784), True, 10),
    "LeNet": (lambda: bl.models.lenet((28, 28, 1), 10), (128, 28, 28, 1), False, 4),
}


def timer(network, optimizer, shape, xla, steps):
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

    def run():
        marks.clear()
        network.fit(batches, callbacks=[clock], shuffle=False, verbose=0)
        return 1000 * np.median(np.diff(marks))

    return run


def main():
    lines = ["| Network | Adam, ms | IVON, ms | Ratio |", "|---|---|---|---|"]
    for name, (build, *options) in CASES.items():
        optimizers = keras.optimizers.Adam(), bl.inference.IVON(num_examples=50_000)
        timers = [timer(build(), optimizer, *options) for optimizer in optimizers]
        adam, ivon = np.median([[run() for run in timers] for _ in range(ROUNDS)], 0)
        lines.append(f"| {name} | {adam:.2f} | {ivon:.2f} | {ivon / adam:.2f} |")
        print(lines[-1], flush=True)
    with atomic_path(RESULT) as path:
        Path(path).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
