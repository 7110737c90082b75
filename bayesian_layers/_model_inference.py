"""The half of `BayesianModel` that predicts."""

import contextlib
import dataclasses
import itertools
import secrets
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import TrainerBase
from bayesian_layers._config import require_count
from bayesian_layers._inputs.signature import Signature
from bayesian_layers._posterior_pass import Posteriors
from bayesian_layers._predictor import Finish, Predictor, join, join_arrays
from bayesian_layers._sampling import Sampler, networks_of, trial_outputs
from bayesian_layers._training import Options
from bayesian_layers.export import spoil_rows
from bayesian_layers.likelihoods import base as likelihoods
from bayesian_layers.predictive import Parameters, Predictive, Stage

OWN_SEED: Any = object()  # Stands for the model's own seed, since None means a fresh one.


@dataclasses.dataclass
class State:
    """What Keras and TensorFlow must not track."""

    signature: Signature
    predictor: Predictor
    stages: tuple[Stage, ...] = ()
    options: Options = dataclasses.field(default_factory=Options)
    posteriors: list[Posteriors] = dataclasses.field(default_factory=list)
    output_shape: tf.TensorShape | None = None  # Known once the network has run.
    steps_ready: bool = False
    fitting: bool = False


class PredictingModel(TrainerBase):
    """Makes the draws, and passes them through the attached stages."""

    network: keras.Layer
    likelihood: likelihoods.Likelihood
    samples: int
    seed: int | None
    _state: State

    def _scope(self) -> Any:
        return contextlib.nullcontext() if tf.distribute.has_strategy() else self.distribute_strategy.scope()

    def _build_likelihood(self, shape: tf.TensorShape) -> None:
        if not self.likelihood.built:
            self.likelihood.build((None, *shape[1:]) if len(shape) > 1 else (None, 1))

    def build(self, input_shape: Any) -> None:
        self._probe(keras.tree.map_shape_structure(lambda shape: zero_row(tf.TensorSpec(shape)), input_shape))

    def _probe(self, x: Any) -> None:
        """Runs one draw of one row, once: it builds what is not built, and finds what cannot work."""
        state = self._state
        if state.output_shape is not None:
            return
        row = tf.nest.map_structure(lambda value: value[:1], x)
        if not tf.nest.flatten(row)[0].shape[0]:
            row = tf.nest.map_structure(zero_row, row)
        with self._scope():
            networks = networks_of(self.network)
            shapes = [trial_outputs(network, self.likelihood, row).shape for network in networks]
            if any(shape != shapes[0] for shape in shapes):
                raise ValueError(
                    f"Expected members with one output shape. Received: {[s[1:] for s in shapes]}"
                )
            self._build_likelihood(shapes[0])
        self.network.built = True
        state.posteriors = [Posteriors(net, i, self.distribute_strategy) for i, net in enumerate(networks)]
        state.output_shape = tf.TensorShape([None] * (len(shapes[0]) - 1) + [shapes[0][-1]])

    def _parameters(self, x: Any, seed: tf.Tensor, samples: int) -> Parameters:
        """Of one batch, inside a step or the user's own graph."""
        x = self._state.signature.tensors(x)
        if tf.executing_eagerly():  # Under `run_eagerly`: the draws are always made by a graph.
            return self._state.predictor.run_here(_as_they_are, x, int(seed), samples)
        return Sampler(self.network, self.likelihood, x, samples).parameters(x, seed)

    def _predictive_from(self, parameters: Parameters) -> Predictive:
        predictive = Predictive(self.likelihood, parameters)
        for stage in self.stages:
            predictive = stage.adjust(predictive)
        return predictive

    def _summary(self, x: Any, parameters: Parameters) -> dict[str, tf.Tensor]:
        predictive = self._predictive_from(parameters)
        outputs = predictive.summary()
        for stage in self.stages:
            outputs |= stage.outputs(predictive)
        usable = [
            self._state.signature.is_usable(value) for value in tf.nest.flatten(x) if value.dtype.is_floating
        ]
        return spoil_rows(outputs, usable)

    def _graph_seed(self, seed: Any = OWN_SEED) -> tf.Tensor:
        seed = self.seed if seed is OWN_SEED else seed
        if seed is None:
            return tf.cast(tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int32), tf.int64)
        return tf.cast(tf.convert_to_tensor(seed, dtype_hint=tf.int64), tf.int64)

    def _require_fitted(self) -> None:
        for posteriors in self._state.posteriors:
            posteriors.require_current()
        if self.likelihood.is_unfitted():
            warnings.warn(
                "The likelihood's noise has not been learned, so the variance is arbitrary. Call "
                "`model.fit_posterior(x, y)`, or give it: `bl.likelihoods.Gaussian(scale)`.",
                stacklevel=4,
            )

    def _stream(
        self, finish: Finish, x: Any, samples: int | None, seed: Any, batch_size: int | None
    ) -> Iterator[Any]:
        require_count(samples=samples, batch_size=batch_size)
        seed = self.seed if seed is OWN_SEED else seed
        seed = secrets.randbits(63) if seed is None else seed
        for number, batch in enumerate(self._state.predictor.batches(x, batch_size)):
            if number == 0:
                self._probe(batch)
                self._require_fitted()
            yield self._state.predictor.run(finish, batch, int(seed), samples or self.samples)

    @tf.autograph.experimental.do_not_convert
    def predictive(
        self,
        x: Any,
        *,
        samples: int | None = None,
        seed: int | None = OWN_SEED,
        batch_size: int | None = None,
    ) -> Predictive:
        """The posterior predictive for the rows of `x`. `samples` and `seed` default to the model's.

        It holds every draw for every row; for many rows use `predict` or `iter_predictive`. Inside a
        `tf.function` it takes one batch of tensors, makes no checks, and is differentiable.
        """
        if tf.executing_eagerly():
            return self._predictive_from(join(list(self._stream(_as_they_are, x, samples, seed, batch_size))))
        x = self._state.signature.tensors(x)
        self._probe(x)
        return self._predictive_from(self._parameters(x, self._graph_seed(seed), samples or self.samples))

    def iter_predictive(
        self,
        x: Any,
        *,
        samples: int | None = None,
        seed: int | None = OWN_SEED,
        batch_size: int | None = None,
    ) -> Iterator[Predictive]:
        """`predictive`, one batch at a time. All batches share the same draws."""
        return map(self._predictive_from, self._stream(_as_they_are, x, samples, seed, batch_size))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        *,
        samples: int | None = None,
        seed: int | None = OWN_SEED,
    ) -> dict[str, np.ndarray]:
        """The predictive's summary as arrays, and the outputs of any attached stage.

        `mean`, `variance` and `epistemic_variance`; for classes also `confidence`, `entropy` and
        `mutual_information`.
        """
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose in (1, 2), verbose=verbose, epochs=1, steps=steps, model=self
        )
        callbacks.on_predict_begin()
        batches: list[Any] = []
        for outputs in itertools.islice(self._stream(self._summary, x, samples, seed, batch_size), steps):
            callbacks.on_predict_batch_begin(len(batches))
            callbacks.on_predict_batch_end(len(batches), {"outputs": outputs})
            batches.append({name: np.asarray(value) for name, value in outputs.items()})
        callbacks.on_predict_end()
        return join_arrays(batches)

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> dict[str, tf.Tensor]:
        """What `predict` returns, as tensors. Inside a graph, a row with a NaN input comes back as NaN."""
        if tf.executing_eagerly():
            return join(list(self._stream(self._summary, inputs, None, OWN_SEED, None)))
        x = self._state.signature.tensors(inputs)
        self._probe(x)
        return self._summary(x, self._parameters(x, self._graph_seed(), self.samples))

    @property
    def stages(self) -> tuple[Stage, ...]:
        """What has been attached, in the order in which it applies."""
        return self._state.stages

    def attach(self, stage: Stage) -> None:
        """Adds a recalibration or a decision rule, in place of any of its class. Training removes it."""
        if not isinstance(stage, Stage):
            raise ValueError(f"Expected a Stage. Received: {stage!r}")
        self.detach(type(stage))
        self._state.stages = (*self.stages, stage)

    def detach(self, kind: type[Stage] = Stage) -> None:
        """Removes the stages of one class; by default, all."""
        self._state.stages = tuple(stage for stage in self.stages if not isinstance(stage, kind))
        self._state.predictor.forget("_summary")
        self.test_function = None


def _as_they_are(x: Any, parameters: Parameters) -> Parameters:
    return parameters


def zero_row(like: Any) -> tf.Tensor:
    """One row for a tensor or a spec; a free size is taken as 32."""
    return tf.zeros([1, *(size or 32 for size in like.shape[1:])], like.dtype)
