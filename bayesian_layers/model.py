"""The model that every method ends in."""

import contextlib
import dataclasses
import functools
import itertools
import os
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._config import register, require_count
from bayesian_layers._data import Data, is_stream, rows_in, split_off, unpack
from bayesian_layers._files import atomic_path
from bayesian_layers._posterior_pass import Posteriors
from bayesian_layers._predictor import BATCH_SIZE, Predictor, join
from bayesian_layers._private import TrainerBase, layers_of
from bayesian_layers._replicas import spans_workers
from bayesian_layers._sampling import ensemble_size_of, networks_of, sample_parameters, trial_outputs
from bayesian_layers._signature import Signature
from bayesian_layers._training import Penalty, objective_of, regularization
from bayesian_layers.export import spoil_rows, write_saved_model
from bayesian_layers.layers.base import Layer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import DeepEnsemble
from bayesian_layers.layers.ledger import Ledger
from bayesian_layers.likelihoods import base as likelihoods
from bayesian_layers.predictive import Parameters, Predictive, Stage, mean_for_metrics

OWN_SEED: Any = object()  # Stands for the model's own seed, since None means a fresh one.


@dataclasses.dataclass
class _State:
    """What Keras and TensorFlow must not track."""

    signature: Signature
    predictor: Predictor
    stages: tuple[Stage, ...] = ()
    penalties: tuple[Penalty, ...] = ()
    train_samples: int = 1
    posteriors: list[Posteriors] = dataclasses.field(default_factory=list)
    output_shape: tf.TensorShape | None = None  # Known once the network has run.
    steps_ready: bool = False
    fitting: bool = False


@register
class BayesianModel(TrainerBase):
    """A network and a likelihood: trains on mean NLL + KL / N, and predicts by averaging posterior draws.

    In inference, draw s uses the same weights, factors and masks for every row, so a row's answer depends on
    the row and the seed alone, and no variable is written.

    Args:
        network: a Keras model, trained or not, that returns logits or parameters as one tensor; or a list of
            them, for a deep ensemble.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"`, `"heteroscedastic"`, or an object from
            `bl.likelihoods`.
        samples: draws in all, rounded up to a multiple of the ensemble size. A network with no noise runs
            once a member.
        seed: fixes the draws. With None, each call draws afresh; the export then uses 0.
    """

    def __init__(
        self,
        network: keras.Layer | Sequence[keras.Layer],
        likelihood: Any,
        *,
        samples: int = 32,
        seed: int | None = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        require_count(samples=samples)
        if isinstance(network, list | tuple):
            network = DeepEnsemble(network)
        if not isinstance(network, keras.Layer) or isinstance(network, BayesianModel):
            raise ValueError(
                f"Expected `network` to be a bare Keras model, or a list of them. Received: {network!r}"
            )
        self.network = network
        self.likelihood = likelihoods.get(likelihood)
        self.samples, self.seed = samples, seed
        ensemble_size_of(network)
        signature = Signature(networks_of(network)[0])
        self._state = _State(signature, Predictor(signature, self.distribute_strategy))
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")
        self.built = True
        if outputs := getattr(networks_of(network)[0], "outputs", None):
            self._build_likelihood(tf.TensorShape(outputs[0].shape))

    # Building

    def _scope(self) -> Any:
        return contextlib.nullcontext() if tf.distribute.has_strategy() else self.distribute_strategy.scope()

    def _build_likelihood(self, shape: tf.TensorShape) -> None:
        if not self.likelihood.built:
            self.likelihood.build((None, *shape[1:]) if len(shape) > 1 else (None, 1))

    def build(self, input_shape: Any) -> None:
        self._probe(keras.tree.map_shape_structure(lambda shape: _zeros(tf.TensorSpec(shape)), input_shape))

    def _probe(self, x: Any) -> None:
        """Runs one draw of one row, once: it builds what is not built, and finds what cannot work."""
        state = self._state
        if state.output_shape is not None:
            return
        row = tf.nest.map_structure(lambda value: value[:1], x)
        if not tf.nest.flatten(row)[0].shape[0]:
            row = tf.nest.map_structure(_zeros, row)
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

    def _prepare(self, batch: Any) -> None:
        """Creates the optimizer's and the metrics' variables, in the strategy's scope."""
        x, y, weight, _ = unpack(batch)
        x = self._state.signature.tensors(x)
        self._probe(x)
        if self._state.steps_ready or y is None:
            return
        x, y = tf.nest.map_structure(lambda value: tf.convert_to_tensor(value)[:1], (x, y))
        with self._scope():
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
            outputs = trial_outputs(networks_of(self.network)[0], self.likelihood, x)
            predictive = Predictive(self.likelihood, Parameters(self.likelihood.parameters(outputs[:, None])))
            self.likelihood.targets(y, predictive.mean.shape)
            self.compute_metrics(x, y, mean_for_metrics(predictive), None if weight is None else tf.ones([1]))
            self.reset_metrics()
        self._state.steps_ready = True

    def _check_targets(self, y: tf.Tensor) -> None:
        self.likelihood.check_targets(y, self.likelihood.target_shape(self._state.output_shape))

    def _data(self, x: Any, y: Any, weight: Any, *, labelled: bool = True, **options: Any) -> Data:
        signature = self._state.signature
        data = Data(
            x,
            y,
            weight,
            signature=signature,
            prepare=self._probe,
            check_targets=self._check_targets,
            **options,
        )
        if labelled and not data.has_targets:
            raise ValueError("Expected targets: pass `y`, or a data set that yields (x, y).")
        return data

    # Training

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        *,
        penalties: Sequence[Penalty] = (),
        train_samples: int = 1,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`, but the likelihood gives the loss.

        Args:
            penalties: further terms of the training loss, each a function from a training step to a scalar.
            train_samples: Monte Carlo passes averaged in each step.
        """
        if loss is not None:
            raise ValueError(
                f"Expected no `loss`: the likelihood gives it. Received: {loss!r}. Leave it out."
            )
        require_count(train_samples=train_samples)
        super().compile(optimizer, **kwargs)
        state = self._state
        state.penalties, state.train_samples, state.steps_ready = tuple(penalties), train_samples, False
        state.predictor.jit_compile = self.jit_compile
        state.predictor.forget()

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for metric in super().metrics if not isinstance(metric, Ledger)]

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`. It takes N from the data, and ends with `fit_posterior`.

        The logs show `nll` and `kl` (KL / N) beside the loss. A sample weight multiplies its row's NLL.
        """
        if not self.compiled:
            raise ValueError("Call `model.compile(optimizer)` before `fit`.")
        require_count(batch_size=batch_size, validation_batch_size=validation_batch_size)
        state, networks = self._state, networks_of(self.network)
        if hasattr(x, "columns") and state.signature.columns is None:
            state.signature.columns = [str(name) for name in x.columns]
        if validation_split and validation_data is None:
            if is_stream(x):
                raise ValueError("`validation_split` needs arrays. For a data set, pass `validation_data`.")
            arrays = state.signature.arrays(x)
            (x, y, sample_weight), validation_data = split_off(validation_split, arrays, y, sample_weight)
        with as_value_errors():
            data = self._data(x, y, sample_weight, class_weight=class_weight)
            if validation_data is not None:
                parts = tuple(validation_data) if isinstance(validation_data, list) else validation_data
                validation = self._data(*unpack(parts)[:3])
                validation_data = validation.batches(
                    validation_batch_size or max(batch_size or 0, BATCH_SIZE)
                )
            limit = self._take_num_examples(data, steps_per_epoch)
            self._prepare(data.first)
            self._begin_training()
            if len(networks) > 1 and shuffle:
                batches = data.batches_by_member(batch_size or 32, len(networks))
            else:
                batches = data.batches(batch_size or 32, shuffle=shuffle)
            state.fitting = True
            try:
                history = super().fit(
                    batches,
                    epochs=epochs,
                    verbose=verbose,
                    callbacks=callbacks,
                    validation_data=validation_data,
                    shuffle=False,
                    initial_epoch=initial_epoch,
                    steps_per_epoch=steps_per_epoch,
                    validation_steps=validation_steps,
                    validation_freq=validation_freq,
                )
            finally:
                state.fitting = False
            self._fit_posterior(data, max(batch_size or 0, BATCH_SIZE), limit)
        return history

    def _take_num_examples(self, data: Data, steps: int | None) -> int | None:
        """Gives the layers N. For data that may be endless, returns the number of rows in one pass."""
        layers = layers_of(self.network, VariationalLayer)
        open_ledgers = [layer.ledger for layer in layers if layer.has_kl and layer.num_examples is None]
        if not data.may_be_endless(steps):
            count = data.count() if open_ledgers else 0
            for ledger in open_ledgers:
                ledger.learn(count)
            return None
        if open_ledgers:
            raise ValueError(
                "The KL is divided by the number of training examples, which cannot be counted in a data set "
                "that may be endless. Call `bl.set_num_examples(model, n)` first, or pass `num_examples=` to "
                "the layers."
            )
        given = max((layer.num_examples or 0 for layer in layers), default=0)
        if not given and not steps and any(posteriors.layers for posteriors in self._state.posteriors):
            raise ValueError(
                "Expected a data set that ends, for the pass over it. Use `dataset.take(batches)`."
            )
        return given or (steps and steps * int(rows_in(data.first)))

    def _begin_training(self) -> None:
        if self.stages:
            names = [type(stage).__name__ for stage in self.stages]
            warnings.warn(f"Training removes {names}, which were fitted to the old weights.", stacklevel=3)
            self.detach()
        for posteriors in self._state.posteriors:
            posteriors.clear()
        starts = [
            b"".join(v.numpy().tobytes()[:256] for v in net.trainable_weights)
            for net in networks_of(self.network)
        ]
        if len(set(starts)) < len(starts):
            warnings.warn(
                "Members of the ensemble start from the same weights. Do not give their initializers one seed.",
                stacklevel=3,
            )

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        state, networks = self._state, networks_of(self.network)
        batches = data["members"] if isinstance(data, dict) else [data] * len(networks)
        replicas = tf.distribute.get_replica_context().num_replicas_in_sync
        with tf.GradientTape() as tape:
            parts = [
                objective_of(network, self.likelihood, batch, state.penalties, state.train_samples)
                for network, batch in zip(networks, batches, strict=True)
            ]
            extra, kl = regularization(lambda: [*self.network.losses, *self.likelihood.losses], len(networks))
            loss = self.optimizer.scale_loss(
                tf.add_n([part.loss for part in parts]) / len(parts) + extra / replicas
            )
        if variables := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        for part in parts:
            step, real = part.step, slice(part.rows if replicas > 1 else None)
            predictive = Predictive(self.likelihood, Parameters(part.parameters[real]))
            losses = {"loss": part.nll + part.penalty + extra, "nll": part.nll, "kl": kl}
            logs = self._log(step.x, step.y[real], step.weight[real], predictive, losses)
        return logs

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, weight, _ = unpack(data)
        weight = tf.ones([rows_in(x)]) if weight is None else tf.reshape(tf.cast(weight, tf.float32), [-1])
        predictive = self._predictive_from(self._parameters(x, self._graph_seed(), samples=self.samples))
        nll = -tf.reduce_sum(weight * predictive.log_prob(y)) / tf.maximum(tf.cast(rows_in(x), tf.float32), 1)
        members = len(networks_of(self.network))
        weights = self.network.trainable_weights
        extra, kl = regularization(
            lambda: [v.regularizer(v) / members for v in weights if v.regularizer], members
        )
        return self._log(x, y, weight, predictive, {"loss": nll + extra, "nll": nll, "kl": kl})

    def _log(
        self, x: Any, y: tf.Tensor, weight: tf.Tensor, predictive: Predictive, losses: dict[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        for metric in self.metrics:
            if metric.name in losses:
                metric.update_state(losses[metric.name], sample_weight=tf.shape(y)[0])
        logs = self.compute_metrics(x, y, mean_for_metrics(predictive), weight)
        if spans_workers(self.distribute_strategy):  # Keras averages workers' logs along a first axis.
            return {name: tf.cast(value, tf.float32)[None] for name, value in logs.items()}
        return logs

    def fit_posterior(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, batch_size: int | None = None
    ) -> None:
        """Makes the pass over the training data that a GP head needs. `fit` does this by itself.

        It also sets a Gaussian likelihood's noise from the residuals, if that has never been learned.
        """
        with as_value_errors():
            data = self._data(x, y, sample_weight, labelled=False)
            self._fit_posterior(data, batch_size or BATCH_SIZE, self._take_num_examples(data, None))

    def _fit_posterior(self, data: Data, batch_size: int, limit: int | None) -> None:
        for layer in layers_of(self.network, Layer):
            layer.settle()
        batches = data.batches(batch_size)
        if self.likelihood.is_unfitted() and data.has_targets and not data.may_be_endless(None):
            squares = []
            for x, y, *_ in batches:
                mean = Predictive(self.likelihood, self._run(self._parameters, x, 0, self.samples)).mean
                errors = self.likelihood.targets(y, mean.shape) - mean
                squares.append(tf.reshape(tf.square(errors), [-1, mean.shape[-1]]))
            self.likelihood.fit_noise(tf.reduce_mean(tf.concat(squares, 0), 0))
        for posteriors in self._state.posteriors:
            posteriors.fit(batches, self.likelihood, limit)

    # Inference

    def _parameters(self, x: Any, seed: tf.Tensor, samples: int) -> Parameters:
        if tf.executing_eagerly():  # Under `run_eagerly`: the draws are always made by a graph.
            function = functools.partial(self._parameters, samples=samples)
            x = self._state.signature.tensors(x)
            return self._state.predictor.compiled(("_parameters", samples), function, x)(x, seed)
        return sample_parameters(self.network, self.likelihood, x, seed=seed, samples=samples)

    def _predictive_from(self, parameters: Parameters) -> Predictive:
        predictive = Predictive(self.likelihood, parameters)
        for stage in self.stages:
            predictive = stage.adjust(predictive)
        return predictive

    def _summary(self, x: Any, seed: tf.Tensor, samples: int) -> dict[str, tf.Tensor]:
        predictive = self._predictive_from(self._parameters(x, seed, samples))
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

    def _run(self, method: Callable[..., Any], x: Any, seed: int, samples: int) -> Any:
        function = functools.partial(method, samples=samples)
        return self._state.predictor.run((method.__name__, samples), function, x, seed)

    def _stream(
        self, method: Callable[..., Any], x: Any, samples: int | None, seed: Any, batch_size: int | None
    ) -> Iterator[Any]:
        require_count(samples=samples, batch_size=batch_size)
        seed = self.seed if seed is OWN_SEED else seed
        seed = secrets.randbits(63) if seed is None else seed
        for number, batch in enumerate(self._state.predictor.batches(x, batch_size)):
            if number == 0:
                self._probe(batch)
                self._require_fitted()
            yield self._run(method, batch, seed, samples or self.samples)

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
            return self._predictive_from(
                join(list(self._stream(self._parameters, x, samples, seed, batch_size)))
            )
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
        return map(self._predictive_from, self._stream(self._parameters, x, samples, seed, batch_size))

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
        """`mean`, `variance`, `epistemic_variance`; for classes `confidence`, `entropy`, `mutual_information`."""
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose in (1, 2), verbose=verbose, epochs=1, steps=steps, model=self
        )
        callbacks.on_predict_begin()
        batches = []
        for outputs in itertools.islice(self._stream(self._summary, x, samples, seed, batch_size), steps):
            callbacks.on_predict_batch_begin(len(batches))
            callbacks.on_predict_batch_end(len(batches), {"outputs": outputs})
            batches.append(outputs)
        callbacks.on_predict_end()
        return {name: value.numpy() for name, value in join(batches).items()}

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        return self.predict(x, verbose=0)

    def call(self, inputs: Any, training: bool | None = None) -> dict[str, tf.Tensor]:
        """What `predict` returns, as tensors. Inside a graph, a row with a NaN input comes back as NaN."""
        if tf.executing_eagerly():
            return join(list(self._stream(self._summary, inputs, None, OWN_SEED, None)))
        x = self._state.signature.tensors(inputs)
        self._probe(x)
        return self._summary(x, self._graph_seed(), self.samples)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.evaluate`. The metrics and the NLL are those of the model average."""
        if self._state.fitting and isinstance(x, tf.data.Dataset):  # Validation, already checked by `fit`.
            return super().evaluate(x, None, None, verbose, None, *args, **kwargs)
        if not self.compiled:
            raise ValueError("Call `model.compile(metrics=...)` before `evaluate`.")
        with as_value_errors():
            data = self._data(x, y, sample_weight)
            self._prepare(data.first)
            if not self._state.fitting:
                self._require_fitted()
            return super().evaluate(
                data.batches(batch_size or BATCH_SIZE), None, None, verbose, None, *args, **kwargs
            )

    def _one_batch(self, x: Any, y: Any, weight: Any, **options: Any) -> tuple[Any, ...]:
        return unpack(self._data(x, y, weight, **options).whole)[:3]

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        batch = self._one_batch(x, y, sample_weight, class_weight=class_weight)
        return super().train_on_batch(*batch, return_dict=return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        batch = self._one_batch(x, y, sample_weight)
        self._require_fitted()
        return super().test_on_batch(*batch, return_dict=return_dict)

    # Stages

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

    # Saving

    def export(
        self,
        filepath: str | os.PathLike[str],
        *,
        input_signature: Any = None,
        preprocessors: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        verbose: Any = None,
    ) -> None:
        """Writes a stateless SavedModel for TF Serving that returns what `predict` does.

        Args:
            filepath: by TF Serving's rule, `BASE/VERSION` with a whole number as the version.
            input_signature: the inputs' `tf.TensorSpec`s, for a subclassed network that has seen no data.
            preprocessors: further signatures by name, each a `tf.function` with an `input_signature` of
                named specs that returns the network's inputs.
            overwrite: whether an earlier export at `filepath` may be replaced.
            verbose: whether to print the path, as in Keras.
        """
        path = Path(filepath)
        occupied = path.exists() and (path.is_file() or any(path.iterdir()))
        if occupied and not (overwrite and (path / "saved_model.pb").exists()):
            raise FileExistsError(
                f"'{path}' exists. Export to a new version's folder; `overwrite=True` replaces an earlier export."
            )
        signature = self._state.signature
        spec = signature.spec if input_signature is None else input_signature
        if not tf.nest.flatten(spec) or spec is None:
            raise ValueError(
                "The network's inputs are not known yet. Call `predict` once, or pass `input_signature`."
            )
        spec = signature.named_specs(spec[0] if isinstance(spec, list | tuple) and len(spec) == 1 else spec)
        self._probe(tf.nest.map_structure(_zeros, spec))
        self._require_fitted()

        def serve(inputs: Any) -> dict[str, tf.Tensor]:
            return self._summary(
                signature.tensors(inputs), tf.constant(self.seed or 0, tf.int64), self.samples
            )

        write_saved_model(self, path, serve, spec, preprocessors or {})
        if verbose:
            print(f"Exported to '{path}'.")

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As `keras.Model.save`; a local file is replaced only once the new one is whole."""
        if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath) or not overwrite:
            super().save(filepath, overwrite, **kwargs)
            return
        with atomic_path(filepath) as staged:
            super().save(staged, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {"network": self.network, "likelihood": self.likelihood, "stages": list(self.stages)}
        return {
            "name": self.name,
            "samples": self.samples,
            "seed": self.seed,
            "inputs": self._state.signature.get_state(),
            "dtype": self.dtype_policy.name,
            **keras.saving.serialize_keras_object(parts),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        inputs, stages = config.pop("inputs"), config.pop("stages")
        model = cls(keras.saving.deserialize_keras_object(config.pop("network")), **config)
        model._state.signature.set_state(inputs)
        model._state.stages = tuple(keras.saving.deserialize_keras_object(stages))
        return model

    def get_build_config(self) -> None:
        """The network and the likelihood carry their own."""

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        saved = [penalty for penalty in self._state.penalties if hasattr(penalty, "get_config")]
        if len(saved) < len(self._state.penalties):
            warnings.warn(
                "A penalty without `get_config` is not saved. Compile again after loading.", stacklevel=2
            )
        own = {
            "penalties": keras.saving.serialize_keras_object(saved),
            "train_samples": self._state.train_samples,
        }
        return {**super().get_compile_config(), **own}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.optimizer is not None and self.trainable_variables:
                self.optimizer.build(self.trainable_variables)


def _zeros(like: Any) -> tf.Tensor:
    """One row for a tensor or a spec; a free size is taken as 32."""
    return tf.zeros([1, *(size or 32 for size in like.shape[1:])], like.dtype)
