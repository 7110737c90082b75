"""Deterministic uncertainty quantification (van Amersfoort et al. 2020)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._compat.private import is_recording
from bayesian_layers._config import Configurable, register
from bayesian_layers._draws.context import CallContext
from bayesian_layers.distance.logits import ClassHead, safe_norm
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.likelihoods import Likelihood, RadialScores
from bayesian_layers.likelihoods.base import sum_over_outputs
from bayesian_layers.model.objective import Step, TrainingPass
from bayesian_layers.posteriors.base import read


@dataclasses.dataclass
class _Recording(CallContext):
    """What the layers show `DUQTraining` during its pass."""

    tape: tf.GradientTape
    points: list[tf.Tensor] = dataclasses.field(default_factory=list)
    heads: list[tuple["DUQ", tf.Tensor]] = dataclasses.field(default_factory=list)


@register
class DUQ(ClassHead):
    """An output layer that classifies by closeness to a centroid for each class, in one forward pass.

    This is deterministic uncertainty quantification (van Amersfoort et al., 2020). Use it with the `"duq"`
    likelihood. `BayesianModel.fit` then moves the centroids, by `DUQTraining`. Other training is refused.

    ```python
    hidden = keras.layers.Dense(64, activation="relu")
    model = bl.BayesianModel(keras.Sequential([keras.Input((8,)), hidden, bl.distance.DUQ(3)]), "duq")
    model.compile("adam")
    model.fit(x, y, epochs=20)
    ```

    The output for class k is the logarithm of an RBF score, -mean((x Wₖ - eₖ)²) / (2 · length_scale²). The
    centroid eₖ is a moving average of x Wₖ over the training rows of class k.

    Args:
        units: the number of classes.
        centroid_size: the width of each centroid.
        length_scale: the RBF's length scale. With a smaller one, scores fall faster with distance.
        momentum: the momentum of the moving averages.
        seed: seeds the initial values.
    """

    def __init__(
        self,
        units: int,
        *,
        centroid_size: int = 32,
        length_scale: float = 0.3,
        momentum: float = 0.99,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        require_count(centroid_size=centroid_size)
        require_positive(length_scale=length_scale)
        if not 0 < momentum < 1:
            raise ValueError(f"Expected `momentum` between 0 and 1. Received: {momentum!r}")
        self.set_options(centroid_size=centroid_size, length_scale=length_scale, momentum=momentum, seed=seed)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        shape, width = (self.units, self.centroid_size), input_shape[-1]
        start = keras.initializers.RandomNormal(
            stddev=self.length_scale / (width or 1) ** 0.5, seed=self.seed
        )
        self.kernel = self.add_weight((width, *shape), start, name="kernel", autocast=False)
        state = {"trainable": False, "autocast": False}
        start = keras.initializers.RandomNormal(stddev=self.length_scale, seed=self.seed)
        self.centroids = self.add_weight(shape, start, name="centroids", **state)
        # The moving average of each class's rows in a batch. It starts high, so that centroids start slowly.
        self.counts = self.add_weight(
            (self.units, 1), keras.initializers.Constant(10.0), name="counts", **state
        )

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training and self.trainable and is_recording() and not TrainingPass.current():
            raise ValueError(
                "Expected a `DUQ` layer to be trained by a BayesianModel, since Keras's own `fit` or a loop "
                'of your own would not move its centroids. Use `bl.BayesianModel(network, "duq").fit`.'
            )
        kernel = tf.reshape(read(self.kernel), [inputs.shape[-1], -1])
        flat = keras.ops.matmul(tf.cast(inputs, tf.float32), kernel)
        embeddings = tf.reshape(flat, [*keras.ops.shape(inputs)[:-1], self.units, self.centroid_size])
        if recording := _Recording.current():
            recording.heads.append((self, embeddings))
        squares = tf.reduce_mean(tf.square(embeddings - read(self.centroids)), -1)
        return tf.cast(-squares / (2 * self.length_scale**2), self.compute_dtype)

    def move_centroids(self, embeddings: tf.Tensor, membership: tf.Tensor) -> None:
        """One step of the moving averages, from `[rows, classes, size]` and each row's `[rows, classes]`."""
        counts = tf.reduce_sum(membership, 0)[:, None]
        pull = tf.reduce_sum(membership[..., None] * (embeddings - read(self.centroids)), 0)
        totals = tf.stop_gradient(tf.concat([counts, pull], 1))
        totals = (1 - self.momentum) * tf.distribute.get_replica_context().all_reduce("SUM", totals)
        # This is sums / counts, in a form that leaves a class alone however long it is absent.
        counts = self.momentum * read(self.counts) + totals[:, :1]
        self.counts.assign(counts)
        self.centroids.assign(read(self.centroids) + tf.math.divide_no_nan(totals[:, 1:], counts))

    def default_penalty(self, likelihood: Likelihood) -> "DUQTraining | None":
        return DUQTraining() if self.trainable and isinstance(likelihood, RadialScores) else None

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"kernel": [self.kernel]}


@register
class PenaltyPoint(Layer):
    """Marks where `DUQTraining` takes its gradient, if not at the network's inputs. It changes nothing.

    Put it after preprocessing or an embedding, where features are floats of about unit scale.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        inputs = tf.identity(inputs)
        if recording := _Recording.current():
            recording.tape.watch(inputs)
            recording.points.append(inputs)
        return inputs

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
@dataclasses.dataclass(eq=False)
class DUQTraining(Configurable):
    """The penalty that trains a `DUQ` layer. Pass one to `compile(penalties=...)` to change its weight.

    It moves the centroids, and adds a two-sided gradient penalty that keeps the scores smooth yet sensitive
    to the input. It costs one more forward pass.

        gradient_penalty · mean over rows of (‖∇ₓ Σₖ exp(zₖ)‖ - 1)²

    Args:
        gradient_penalty: the weight of that term. The loss beside it is summed over classes.
    """

    gradient_penalty: float = 0.3

    def __post_init__(self) -> None:
        if not 0 <= self.gradient_penalty < float("inf"):
            raise ValueError(
                f"Expected `gradient_penalty` to be zero or more. Received: {self.gradient_penalty!r}"
            )

    def __call__(self, step: Step) -> tf.Tensor:
        floats = [part for part in tf.nest.flatten(step.x) if part.dtype.is_floating]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(floats)
            with _Recording(tape).active() as recording:
                outputs = step.forward(step.x)
            members = outputs.shape[1]
            total = tf.reduce_sum(tf.exp(outputs))
        if len(recording.heads) != 1:
            raise ValueError(f"Expected one `DUQ` head for `DUQTraining`. Received {len(recording.heads)}.")
        head, embeddings = recording.heads[0]
        if head.trainable:
            labels = step.likelihood.targets(step.y, outputs[:, 0].shape)
            membership = labels * tf.reshape(step.weight, [-1] + [1] * (len(labels.shape) - 1))
            head.move_centroids(
                tf.reshape(embeddings, [-1, head.units, head.centroid_size]),
                tf.concat([tf.reshape(membership / members, [-1, head.units])] * members, 0),
            )
        if not self.gradient_penalty:
            return tf.zeros([])
        sources = recording.points or floats
        gradients = [g for g in (tape.gradient(total, sources) if sources else ()) if g is not None]
        if not gradients:
            raise ValueError(
                "Expected a floating-point input for the gradient penalty. Put a `PenaltyPoint` after the "
                "embedding, or pass `gradient_penalty=0`."
            )
        if recording.points:  # Each member has its own copy of the rows there.
            gradients = [tf.reshape(g, [members, -1, *keras.ops.shape(g)[1:]]) for g in gradients]
            gradients = [tf.reduce_sum(gradient, 0) for gradient in gradients]
        squares = [tf.square(tf.cast(gradient, tf.float32) / members) for gradient in gradients]
        norms = safe_norm(tf.add_n([sum_over_outputs(square, keep=1) for square in squares]))
        return self.gradient_penalty * tf.reduce_mean(step.weight * tf.square(norms - 1))
