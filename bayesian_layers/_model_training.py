"""The half of `BayesianModel` that trains and evaluates."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import ShareStatistics, spans_workers
from bayesian_layers._config import require_count
from bayesian_layers._data import Data, is_stream, rows_in, split_off, unpack
from bayesian_layers._model_inference import PredictingModel
from bayesian_layers._predictor import BATCH_SIZE
from bayesian_layers._sampling import ensemble_size_of, networks_of, trial_outputs
from bayesian_layers._training import Options, Penalty, objective_of, regularization
from bayesian_layers.layers.base import Layer, VariationalLayer
from bayesian_layers.layers.ledger import Ledger
from bayesian_layers.predictive import Parameters, Predictive, mean_for_metrics


class TrainingModel(PredictingModel):
    """Checks the data, finds N, and runs Keras's own loops over steps whose loss the likelihood gives."""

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

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        *,
        penalties: Sequence[Penalty] = (),
        train_samples: int = 1,
        split_batch: bool = False,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`, but the likelihood gives the loss.

        Args:
            penalties: further terms of the training loss, each a function from a training step to a scalar.
            train_samples: Monte Carlo passes averaged in each step.
            split_batch: members that share kernels each train on their own block of a shuffled batch, as in
                Wen et al. (2020), and not on all of it. A step then costs about what a plain network's does.
        """
        if loss is not None:
            raise ValueError(
                f"Expected no `loss`: the likelihood gives it. Received: {loss!r}. Leave it out."
            )
        require_count(train_samples=train_samples)
        super().compile(optimizer, **kwargs)
        state = self._state
        state.options, state.steps_ready = Options(tuple(penalties), train_samples, split_batch), False
        state.predictor.jit_compile = self.jit_compile
        state.predictor.forget()

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for metric in super().metrics if not isinstance(metric, Ledger)]

    @property
    def losses(self) -> list[tf.Tensor]:
        """The network's own, so that a deep ensemble's are averaged over its members."""
        return [*self.network.losses, *self.likelihood.losses]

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
        *,
        posterior_data: Any = None,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`. It takes N from the data, and ends with `fit_posterior`.

        The logs show `nll` and `kl` (KL / N) beside the loss. A sample weight multiplies its row's NLL.

        Args:
            posterior_data: `(x, y)` or a data set for `fit_posterior`, if the training data is augmented.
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
            self._require_rows_for_members(int(rows_in(data.first)) if is_stream(x) else batch_size or 32)
            limit = self._take_num_examples(data, steps_per_epoch)
            self._prepare(data.first)
            self._begin_training()
            if len(networks) > 1 and shuffle:
                batches = data.batches_by_member(batch_size or 32, len(networks))
            else:
                batches = data.batches(batch_size or 32, shuffle=shuffle)
            if self.distribute_strategy.num_replicas_in_sync > 1:
                callbacks = [ShareStatistics(self), *tf.nest.flatten(callbacks or [])]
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
            if posterior_data is not None:
                data, limit = self._data(*unpack(posterior_data)[:3], labelled=False), None
            self._fit_posterior(data, max(batch_size or 0, BATCH_SIZE), limit)
        return history

    def _require_rows_for_members(self, rows: int) -> None:
        if not self._state.options.split_batch:
            return
        members = max(map(ensemble_size_of, networks_of(self.network)))
        if rows < (needed := members * self.distribute_strategy.num_replicas_in_sync):
            raise ValueError(
                f"Expected batches of at least {needed} rows under `split_batch`, or some members would "
                f"never train. Received: {rows}. Raise the batch size."
            )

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

    def _drop_stages(self) -> None:
        if self.stages:
            names = [type(stage).__name__ for stage in self.stages]
            warnings.warn(f"Training removes {names}, which were fitted to the old weights.", stacklevel=3)
            self.detach()

    def _begin_training(self) -> None:
        self._drop_stages()
        for posteriors in self._state.posteriors:
            posteriors.clear()
        members = networks if len(networks := networks_of(self.network)) > 1 else []
        starts = [b"".join(v.numpy().tobytes()[:256] for v in net.trainable_weights) for net in members]
        if len(set(starts)) < len(starts):
            warnings.warn(
                "Ensemble members start from the same weights. Do not give their initializers one seed.",
                stacklevel=3,
            )

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        state, networks = self._state, networks_of(self.network)
        batches = data["members"] if isinstance(data, dict) else [data] * len(networks)
        replicas = tf.distribute.get_replica_context().num_replicas_in_sync
        with tf.GradientTape() as tape:
            parts = [
                objective_of(network, self.likelihood, batch, state.options)
                for network, batch in zip(networks, batches, strict=True)
            ]
            extra, kl = regularization(lambda: self.losses, len(networks))
            loss = self.optimizer.scale_loss(
                tf.add_n([part.loss for part in parts]) / len(parts) + extra / replicas
            )
        if variables := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        alike = parts[0].parameters.shape[1:].is_fully_defined()  # Unlike batches that are padded apart.
        for group in [parts] if alike else [[part] for part in parts]:
            y, weight, parameters = (tf.concat(v, 0) for v in zip(*(p.seen() for p in group), strict=True))
            nll, penalty = (tf.reduce_mean([getattr(p, name) for p in group]) for name in ("nll", "penalty"))
            losses = {"loss": nll + penalty + extra, "nll": nll, "kl": kl}
            predictive = Predictive(self.likelihood, Parameters(parameters))
            logs = self._log(group[0].step.x, y, weight, predictive, losses)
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
        if self.likelihood.is_unfitted() and data.has_targets and not data.may_be_endless(None):
            squares = []
            for x, y, *_ in data.batches(batch_size):
                mean = Predictive(self.likelihood, self._parameters(x, tf.constant(0), self.samples)).mean
                errors = self.likelihood.targets(y, mean.shape) - mean
                squares.append(tf.reshape(tf.square(errors), [-1, mean.shape[-1]]))
            self.likelihood.fit_noise(tf.reduce_mean(tf.concat(squares, 0), 0))
        for posteriors in self._state.posteriors:
            if posteriors.layers:
                posteriors.fit(data.batches(batch_size), self.likelihood, limit)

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
        self._drop_stages()
        return super().train_on_batch(*batch, return_dict=return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        batch = self._one_batch(x, y, sample_weight)
        self._require_fitted()
        return super().test_on_batch(*batch, return_dict=return_dict)
