"""Runs a small network's steps in rounds, each of which is one loop that XLA compiles.

Such a step takes less time than Keras needs to fetch a batch and call it. An element of the training stream
is therefore the batches of a whole round, end to end.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers.recipes.splits import ArraySplit
from bayesian_layers.recipes.training.batches import without_tuning
from bayesian_layers.recipes.training.folds import MemberRows
from bayesian_layers.recipes.training.plan import Plan

MOST_ROWS = 16_000  # In a round.


def rounds_in_memory(
    split: ArraySplit | MemberRows, plan: Plan, steps: int, *, seed: int, first_epoch: int = 0
) -> tf.data.Dataset:
    """Endless rounds of `steps` batches. Each pass is shuffled anew, by the seed and the epoch alone."""
    source, places = (
        (split.source, split.places) if isinstance(split, MemberRows) else (split, tf.range(split.rows)[None])
    )
    members, own = places.shape
    drawn = plan.steps_per_epoch * plan.batch_size // members
    # A member's pass may repeat its rows. The repeats are mixed, which adds noise that regularises it.
    length = math.ceil(split.rows // members / own) * own

    @tf.autograph.experimental.do_not_convert
    def rows_of(epoch: tf.Tensor) -> tf.Tensor:
        keys = tf.stack([tf.constant(seed, tf.int64), epoch])
        passes = tf.argsort(tf.random.stateless_uniform([math.ceil(drawn / length), length], keys)) % own
        order = tf.reshape(tf.reshape(passes, [-1])[:drawn], [plan.steps_per_epoch, -1])
        by_step = tf.transpose(tf.gather(places, order, axis=1), [1, 0, 2])
        return tf.reshape(by_step, [plan.steps_per_epoch // steps, steps * plan.batch_size])

    gather = tf.autograph.experimental.do_not_convert(lambda rows: source.gather(rows))
    return without_tuning(tf.data.Dataset.counter(first_epoch).map(rows_of).unbatch().map(gather))


class TrainInRounds(keras.callbacks.Callback):
    """Gives `fit` a training function that takes one round, of the model's `steps_per_execution` batches.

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
