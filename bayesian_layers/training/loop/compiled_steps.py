"""Runs many steps of a small network in one loop that XLA compiles.

Such a step takes less time than Keras needs to fetch a batch and call it. An element of the training stream
is therefore many batches, end to end.
"""

from typing import Any

import keras
import tensorflow as tf

MOST_ROWS = 16_000  # In an element.


class CompiledSteps(keras.callbacks.Callback):
    """Gives `fit` a training function that takes the model's `steps_per_execution` batches as one element.

    Validation is left without XLA, as it runs too seldom to repay compiling.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        model, steps = self.model, self.model.steps_per_execution

        @tf.function(jit_compile=True, autograph=False)
        def train(rows: Any) -> dict[str, tf.Tensor]:
            batches = tf.nest.map_structure(lambda part: tf.reshape(part, [steps, -1, *part.shape[1:]]), rows)

            def step(number: tf.Tensor) -> list[tf.Tensor]:
                model.train_step(tf.nest.map_structure(lambda part: tf.gather(part, number), batches))
                return [number + 1]

            tf.while_loop(lambda number: number < steps, step, [0])
            return model.get_metrics_result()

        model.train_function = lambda iterator: train(next(iterator))
