"""`BayesianModel`: what every method returns, and what all evaluation and export starts from."""

import itertools
import math
import os
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import LossPart, TrainerBase, layers_of
from bayesian_layers._compat.replicas import ShareStatistics, scope_of, spans_workers
from bayesian_layers._config import register
from bayesian_layers._draws.sampling import ensemble_size_of, trial_draw
from bayesian_layers._files import atomic_path
from bayesian_layers._inputs.batch import JoinedArrays, join, pick, pieces, rows_in, slice_rows, unpack
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.signature import Signature, zero_row
from bayesian_layers._inputs.sources import BATCH_SIZE, Data, is_stream
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import DeepEnsemble, networks_of
from bayesian_layers.layers.row_counter import RowCounter
from bayesian_layers.model import preconditions
from bayesian_layers.model.exporting import Export
from bayesian_layers.model.objective import CompileOptions, Objective, Penalty, Scored
from bayesian_layers.model.outputs import SINGLE, Outputs
from bayesian_layers.model.posterior_pass import PosteriorPass
from bayesian_layers.model.predictor import Predictor, Request
from bayesian_layers.model.scoring import update_metrics
from bayesian_layers.predictive import Predictive, Stage

OWN_SEED: Any = object()  # Stands for the model's own seed, since None means a fresh one.


@register
class BayesianModel(TrainerBase):
    """A Keras model that predicts with uncertainty. It pairs a network with a likelihood.

    The network maps inputs to logits or to a distribution's parameters, and the likelihood says how to read
    them. Training minimises the mean negative log-likelihood (NLL) plus KL / N, where N is the number of
    training rows. Prediction averages over draws from the posterior. A draw is one setting of the network's
    random weights, ensemble member and dropout masks.

    ```python
    network = keras.Sequential([keras.Input((8,)), bl.DenseRank1(64, activation="relu"), bl.DenseRank1(3)])
    model = bl.BayesianModel(network, "categorical")
    model.compile("adam", metrics=["accuracy"])
    model.fit(x, y, epochs=20)
    answer = model.predict(x_test)
    probabilities, uncertainty = answer["mean"], answer["mutual_information"]
    ```

    All rows see the same draws, so a row's prediction depends only on the row and the seed. Predicting
    changes no variable.

    Args:
        network: a Keras model, trained or not, with no final softmax or sigmoid. A list of them makes a deep
            ensemble.
        likelihood: a name such as `"categorical"` or `"gaussian"`, or an object from `bl.likelihoods`. For a
            network with several outputs, a dict or a list of them.
        samples: the number of draws to average, rounded up to a multiple of the ensemble size. A network with
            no random layers runs once for each member.
        seed: fixes the draws. With None, each call makes new draws, and an export uses the seed 0.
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
        ensemble_size_of(network)
        first, strategy = networks_of(network)[0], self.distribute_strategy
        outputs, signature = Outputs(likelihood, first), Signature(first)
        self.network, self.likelihood = network, outputs.as_given(outputs.likelihoods)
        self.samples, self.seed = samples, seed

        self._outputs, self._reader = outputs, Reader(signature, outputs, self._build_from)
        self._predictor = Predictor(network, outputs, signature, strategy)
        self._posterior_pass = PosteriorPass(network, self._reader, outputs, self._predictor, strategy)
        self._objective = Objective(network, outputs, CompileOptions(), None)
        self._steps_are_built = self._is_fitting = False
        self._step_keys: tuple[str, str] | None = None

        self._nll_tracker = LossPart(name="nll")
        self._kl_tracker = LossPart(name="kl")
        self._output_trackers = [LossPart(name=f"{n}_nll") for n in outputs.likelihoods if n]
        self.built = True
        if getattr(first, "outputs", None):
            is_sequential = isinstance(first, keras.Sequential)
            outputs.build_likelihoods(outputs.by_name(first.outputs if is_sequential else first.output))

    def build(self, input_shape: Any) -> None:
        self._build_from(keras.tree.map_shape_structure(lambda s: zero_row(tf.TensorSpec(s)), input_shape))

    def _build_from(self, x: Any) -> None:
        if self._outputs.shapes:
            return
        has_rows = tf.nest.flatten(x)[0].shape[:1] not in ([0], [None])
        row = slice_rows(x, slice(1)) if has_rows else tf.nest.map_structure(zero_row, x)
        with scope_of(self):
            self._outputs.build(networks_of(self.network), row)
        self.network.built = True

    # Prediction.

    @tf.autograph.experimental.do_not_convert
    def predictive(
        self,
        x: Any,
        *,
        samples: int | None = None,
        seed: int | None = OWN_SEED,
        batch_size: int | None = None,
    ) -> Any:
        """Returns the predictive distribution of each row, for intervals, densities and single draws.

        The result holds every draw for every row, so for many rows use `predict` or `iter_predictive`. It is
        differentiable. Inside a `tf.function` this method takes one batch of tensors, and does not check
        them.

        Args:
            x: the inputs: arrays, a data frame, a `tf.data.Dataset` or a generator of batches.
            samples: the number of draws; by default the model's.
            seed: fixes the draws; by default the model's. None makes new ones.
            batch_size: how many rows to predict at a time. It does not change the result.

        Returns:
            A `Predictive`. With several outputs, a dict or a list of them.
        """
        answer = self._answering("draws", samples, seed)
        return self._as_predictive(join([answer(inputs) for inputs in self._inputs(x, batch_size, samples)]))

    def iter_predictive(
        self,
        x: Any,
        *,
        samples: int | None = None,
        seed: int | None = OWN_SEED,
        batch_size: int | None = None,
    ) -> Iterator[Any]:
        """Yields a `Predictive` for each batch, for data too large for `predictive`.

        All batches share the same draws. Where outputs are large, as in segmentation, batches are split to
        fit in memory.

        Args:
            x: the inputs, as in `predictive`.
            samples: the number of draws; by default the model's.
            seed: fixes the draws; by default the model's. None makes new ones.
            batch_size: the most rows in a batch. A data set keeps its own batches.
        """
        answer = self._answering("draws", samples, seed)
        return (self._as_predictive(answer(inputs)) for inputs in self._inputs(x, batch_size, samples))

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
        """Predicts the mean and the uncertainty of each row, as a dict of NumPy arrays.

        Args:
            x: the inputs: arrays, a data frame, a `tf.data.Dataset` or a generator of batches.
            batch_size: how many rows to predict at a time. It does not change the result.
            verbose: 1 or 2 shows progress, as in Keras.
            steps: the most batches to read; by default all.
            callbacks: Keras callbacks.
            samples: the number of draws; by default the model's.
            seed: fixes the draws; by default the model's. None makes new ones.

        Returns:
            `mean`, `variance` and `epistemic_variance`; for classes also `confidence`, `entropy` and
            `mutual_information`. `Predictive` defines them. Attached stages add keys of their own, such as
            `prediction_set`. With several outputs, each key starts with its output's name, as in `size_mean`.
        """
        require_count(steps=steps)
        answer, results = self._answering("summary", samples, seed), JoinedArrays()
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose in (1, 2), verbose=verbose, epochs=1, steps=steps, model=self
        )
        callbacks.on_predict_begin()
        for number, inputs in enumerate(self._inputs(x, batch_size, samples, steps)):
            callbacks.on_predict_batch_begin(number)
            outputs = answer(inputs)
            callbacks.on_predict_batch_end(number, {"outputs": outputs})
            results.add(outputs)
        callbacks.on_predict_end()
        return results.arrays()

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> dict[str, tf.Tensor]:
        """Returns what `predict` does, as tensors. Inside a graph, a row with a NaN input comes back as NaN.

        Args:
            inputs: one batch.
            training: has no effect. Use `fit` to train.
        """
        answer = self._answering("summary", None, OWN_SEED)
        return join([answer(batch) for batch in self._inputs(inputs, None, None)])

    def _inputs(
        self, x: Any, batch_size: int | None, samples: int | None, steps: int | None = None
    ) -> Iterator[Any]:
        require_count(batch_size=batch_size)
        if not tf.executing_eagerly():
            self._build_from(x := self._reader.signature.tensors(x))
            yield x
            self._reader.signature.remember(x)
            return
        for number, inputs in enumerate(itertools.islice(self._reader.inputs(x, batch_size), steps)):
            if number == 0:
                self._require_fitted()
            yield from pieces(inputs, self._outputs.rows_at_once(inputs, samples or self.samples))

    def _answering(self, result: str, samples: int | None, seed: Any) -> Callable[[Any], Any]:
        """The predictor's answer to a batch of inputs, with the same draws for every batch."""
        require_count(samples=samples)
        request = Request(result, samples or self.samples, self.compiled and self.jit_compile)
        seed = self.seed if seed is OWN_SEED else seed
        if seed is None:
            is_eager = tf.executing_eagerly()
            seed = secrets.randbits(63) if is_eager else tf.random.uniform([], 0, 2**31 - 1, tf.int32)
        seed = tf.cast(seed, tf.int64) if tf.is_tensor(seed) else tf.constant(int(seed), tf.int64)

        def answer(x: Any) -> Any:
            found = self._predictor.answer(request, x, seed)
            if result != "validation" and tf.executing_eagerly() and not preconditions.all_finite(found):
                preconditions.require_finite_weights(self)  # Too slow to run before every answer.
            return found

        return answer

    def _as_predictive(self, drawn: Any) -> Any:
        return self._outputs.as_given(self._predictor.predictives(drawn))

    def _require_fitted(self) -> None:
        self._posterior_pass.require_current()
        if any(one.built and one.is_unfitted() for one in self._outputs.likelihoods.values()):
            warnings.warn(
                "The likelihood's noise has not been learned, so the variance is arbitrary. Call "
                "`model.fit_posterior(x, y)`, or give it: `bl.likelihoods.Gaussian(scale)`.",
                stacklevel=4,
            )

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The attached recalibrations and decision rules, in the order in which they apply."""
        return self._predictor.stages

    def attach(self, stage: Stage) -> None:
        """Adds a stage: a recalibration or a decision rule, which is saved and exported with the model.

        It replaces any stage of the same class. Training the model again removes all stages.

        Args:
            stage: an object from `bl.calibration` or `bl.decisions`. With several outputs, its `output`
                attribute names the one that it is for.
        """
        if not isinstance(stage, Stage):
            raise ValueError(f"Expected a Stage. Received: {stage!r}")
        if (stage.output or SINGLE) not in self._outputs.likelihoods:
            names = [name or None for name in self._outputs.likelihoods]
            raise ValueError(
                f"Expected the stage's `output` to be one of {names}. Received: {stage.output!r}"
            )
        self.detach(type(stage), output=stage.output)
        self._predictor.stages = (*self.stages, stage)

    def detach(self, kind: type[Stage] = Stage, *, output: str | None = None) -> None:
        """Removes attached stages; by default, all of them.

        Args:
            kind: remove only the stages of this class, such as `bl.calibration.Temperature`.
            output: remove only the stages of the output with this name.
        """
        self._predictor.stages = tuple(
            stage for stage in self.stages if not (isinstance(stage, kind) and output in (None, stage.output))
        )

    # Training and evaluation: Keras's own loops, over the reader's batches and the objective's steps.

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        *,
        penalties: Sequence[Penalty] | Mapping[str, Sequence[Penalty]] = (),
        train_samples: int = 1,
        split_batch: bool = False,
        **kwargs: Any,
    ) -> None:
        """Prepares the model for training, like `keras.Model.compile`. The likelihood provides the loss.

        Args:
            optimizer: a Keras optimizer or its name.
            loss: must be left out.
            penalties: further terms of the training loss, such as `bl.shift.OutlierExposure()`. Each is a
                function from a training step to a scalar. With several outputs, a dict of such lists by the
                output's name.
            train_samples: the number of Monte Carlo passes averaged in each step.
            split_batch: for ensembles that share kernels. Each member trains on its own block of a batch
                instead of on all of it (Wen et al., 2020), so a step costs about what a plain network's does.
            **kwargs: the other arguments of `keras.Model.compile`, such as `metrics`. `loss_weights` multiply
                the outputs' NLLs.
        """
        if loss is not None:
            raise ValueError(
                f"Expected no `loss`: the likelihood gives it. Received: {loss!r}. Leave it out."
            )
        require_count(train_samples=train_samples)
        penalties = penalties if isinstance(penalties, Mapping) else tuple(penalties)
        options = CompileOptions(penalties, train_samples, split_batch)
        objective = Objective(self.network, self._outputs, options, kwargs.get("loss_weights"))
        super().compile(optimizer, **kwargs)
        self._objective, self._steps_are_built = objective, False

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for metric in super().metrics if not isinstance(metric, RowCounter)]

    @property
    def losses(self) -> list[tf.Tensor]:
        """The network's own, so that a deep ensemble's are averaged over its members."""
        parts = (self.network, *self._outputs.likelihoods.values())
        return [loss for part in parts for loss in part.losses]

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
        class_weight: Mapping[Any, Any] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        *,
        posterior_data: Any = None,
    ) -> keras.callbacks.History:
        """Trains the model. It takes all the arguments of `keras.Model.fit`, with the same meanings.

        It counts the training rows for the KL term, and runs `fit_posterior` after the last epoch. The logs
        show `nll` and `kl` (KL / N) beside the loss.

        Args:
            x: the inputs, as arrays or a data frame; or a data set or generator of `(x, y)` batches. An
                endless data set needs `bl.set_num_examples` first if the network has a KL term.
            y: the targets, unless `x` is a data set. With several outputs, a dict or a list.
            sample_weight: multiplies the NLL of each row, or of each position in a row.
            posterior_data: `(x, y)` or a data set to use for `fit_posterior` instead of the training data.
                Give it when the training data is augmented.
        """
        if not self.compiled:
            raise ValueError("Call `model.compile(optimizer)` before `fit`.")
        require_count(batch_size=batch_size, validation_batch_size=validation_batch_size)
        reader, members, size = self._reader, len(networks_of(self.network)), batch_size or 32
        if hasattr(x, "columns") and reader.signature.columns is None:
            reader.signature.columns = [str(name) for name in x.columns]
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = reader.split(validation_split, x, y, sample_weight)
        data = reader.read(x, y, sample_weight, class_weight=class_weight)
        preconditions.take_num_examples(layers_of(self.network, VariationalLayer), data, steps_per_epoch)
        if posterior_data is not None:
            posterior_data = reader.read(*unpack(posterior_data)[:3], labelled=False)
        repeats, is_passed_over = (
            epochs - initial_epoch > 1,
            self._posterior_pass.layers and not posterior_data,
        )
        if not steps_per_epoch and (repeats or members > 1 or is_passed_over):
            data = data.rereadable(math.inf)
        if validation_data is not None:
            parts = tuple(validation_data) if isinstance(validation_data, list) else validation_data
            validation = reader.read(*unpack(parts)[:3])
            validation = validation.rereadable(math.inf) if repeats and not validation_steps else validation
            validation_data = self._test_batches(
                validation, validation_batch_size or max(size, BATCH_SIZE), validation_steps
            )
        self._begin_training(data, int(rows_in(data.first)) if is_stream(x) else size)
        by_member = members > 1 and shuffle
        batches = data.dataset_by_member(size, members) if by_member else data.dataset(size, shuffle=shuffle)
        reader.signature.remember(data.input_specs(), trained=True)
        if self.distribute_strategy.num_replicas_in_sync > 1:
            callbacks = [ShareStatistics(self), *tf.nest.flatten(callbacks or [])]
        self._is_fitting = True
        try:
            with as_value_errors():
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
            self._is_fitting = False
        if self._posterior_pass.layers and preconditions.broken_weight(self) is not None:
            return history  # It shows how training diverged, which prediction will refuse.
        if posterior_data is None:
            self._posterior_pass.run(data, max(size, BATCH_SIZE), self.samples, steps_per_epoch)
        else:
            self._posterior_pass.run(posterior_data.rereadable(), max(size, BATCH_SIZE), self.samples)
        return history

    def _begin_training(self, data: Data, batch_rows: int) -> None:
        if self._objective.options.split_batch:
            replicas = self.distribute_strategy.num_replicas_in_sync
            preconditions.require_rows_for_members(self.network, batch_rows, replicas)
        self._prepare_steps(data.first)
        preconditions.warn_of_equal_members(self.network)
        first = self._reader.batch(data.first)
        for name, likelihood in self._outputs.likelihoods.items():
            own = first.for_output(name)
            likelihood.check_scale(
                likelihood.targets(own.y, self._outputs.target_shape(name)), own.masked_weight()
            )
        self._drop_stages()
        self._posterior_pass.clear()

    def _drop_stages(self) -> None:
        if self.stages:
            names = [type(stage).__name__ for stage in self.stages]
            warnings.warn(f"Training removes {names}, which were fitted to the old weights.", stacklevel=4)
            self.detach()

    def _prepare_steps(self, element: Any) -> None:
        """Creates the optimizer's and the metrics' variables, in the strategy's scope."""
        if type(self).compute_loss is not keras.Model.compute_loss:
            raise ValueError(
                "Expected no `compute_loss` of a subclass's own: the likelihood gives the loss. Add terms "
                "with `add_loss` or `compile(penalties=)`, or subclass the likelihood."
            )
        self._drop_stale_steps()
        if self._steps_are_built:
            return
        batch = self._reader.batch(slice_rows(element, slice(1)))
        with scope_of(self):
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
            found = self._outputs.read_draw(*trial_draw(networks_of(self.network)[0], batch.x))
            drawn = self._outputs.assemble([{name: values[:1, None] for name, values in found.items()}])
            update_metrics(self, batch.y, self._predictor.predictives(drawn, staged=False), batch.weight)
            self.reset_metrics()
        self._steps_are_built = True

    def _drop_stale_steps(self) -> None:
        """Keras keeps its compiled steps, whatever becomes of the settings that they were compiled with."""
        train_key = f"{self._predictor.layer_settings.version()} {self.jit_compile} {self.run_eagerly}"
        test_key = f"{train_key} {self._predictor.stage_settings.version()} {self.samples} {self.seed}"
        old_train_key, old_test_key = self._step_keys or ("", "")
        if train_key != old_train_key and not self._is_fitting:
            self.train_function = None
        if test_key != old_test_key:
            self.test_function = None
        self._step_keys = (old_train_key if self._is_fitting else train_key, test_key)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        elements = data["members"] if isinstance(data, dict) else [data] * len(networks_of(self.network))
        with tf.GradientTape() as tape:
            loss, scored = self._objective.training([self._reader.batch(element) for element in elements])
            loss = self.optimizer.scale_loss(loss)
        if variables := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return [self._log(part) for part in scored][-1]

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        batch = self._reader.batch(data)
        drawn, added = self._answering("validation", None, OWN_SEED)(batch.x)
        return self._log(self._objective.validation(batch, self._predictor.predictives(drawn), added))

    def _log(self, scored: Scored) -> dict[str, tf.Tensor]:
        batch, predictives, losses = scored
        for metric in self.metrics:
            if metric.name in losses:
                metric.update_state(losses[metric.name], sample_weight=rows_in(batch.y))
        logs = self.compute_metrics(batch.x, batch.y, predictives.get(SINGLE, predictives), batch.weight)
        if spans_workers(self.distribute_strategy):  # Keras averages workers' logs along a first axis.
            return {name: tf.cast(value, tf.float32)[None] for name, value in logs.items()}
        return logs

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """As `keras.Model.compute_metrics`. `y_pred` is a `Predictive`, or a dict of them by output name."""
        predictives = {name: pick(y_pred, name) for name in self._outputs.likelihoods}
        if not all(isinstance(one, Predictive) for one in predictives.values()):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        update_metrics(self, y, predictives, sample_weight)
        return self.get_metrics_result()

    def fit_posterior(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, batch_size: int | None = None
    ) -> None:
        """Computes the posterior of a Gaussian-process layer, in one pass over the training data.

        `fit` calls this for you. Call it yourself after training in any other way. It also sets a Gaussian
        likelihood's noise from the residuals, if that has never been learned.

        Args:
            x: the training inputs, as arrays; or a data set of `(x, y)` batches. A generator's batches are
                kept in memory during the pass.
            y: the targets, unless `x` is a data set. A `RandomFeatureGaussianProcess` does not need them.
            sample_weight: as in `fit`.
            batch_size: how many rows to read at a time.
        """
        require_count(batch_size=batch_size)
        data = self._reader.read(x, y, sample_weight, labelled=False).rereadable()
        preconditions.require_finite_weights(self)
        layers = layers_of(self.network, VariationalLayer)
        preconditions.take_num_examples(
            [layer for layer in layers if not layer.known_examples.numpy()], data, None
        )
        self._posterior_pass.run(data, batch_size or BATCH_SIZE, self.samples)
        self._reader.signature.remember(data.first[0])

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
        """Computes the loss and the compiled metrics. It takes the arguments of `keras.Model.evaluate`.

        The NLL and the metrics are those of the average over draws. For a full report with error bars, see
        `bl.evaluation.evaluate`.
        """
        if self._is_fitting and isinstance(x, tf.data.Dataset):  # Validation, which `fit` has read.
            self._drop_stale_steps()
            return super().evaluate(x, None, None, verbose, None, *args, **kwargs)
        if not self.compiled:
            raise ValueError("Call `model.compile(metrics=...)` before `evaluate`.")
        data = self._reader.read(x, y, sample_weight)
        self._prepare_steps(data.first)
        if not self._is_fitting:
            self._require_fitted()
        with as_value_errors():
            batches = self._test_batches(
                data, batch_size or BATCH_SIZE, args[0] if args else kwargs.get("steps")
            )
            return super().evaluate(batches, None, None, verbose, None, *args, **kwargs)

    def _test_batches(self, data: Data, size: int, steps: int | None) -> tf.data.Dataset:
        if steps:  # It counts the user's own batches.
            return data.dataset(size)
        return data.dataset_in_pieces(size, self._outputs.rows_at_once(data.first[0], self.samples))

    def _one_batch(self, x: Any, y: Any, weight: Any, class_weight: Any = None) -> tuple[Any, ...]:
        data = self._reader.read(x, y, weight, class_weight=class_weight)
        element = next(data.elements(data.count()))
        self._prepare_steps(element)
        return unpack(element)[:3]

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        batch = self._one_batch(x, y, sample_weight, class_weight)
        self._drop_stages()
        self._reader.signature.remember(batch[0], trained=True)
        return super().train_on_batch(*batch, return_dict=return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        batch = self._one_batch(x, y, sample_weight)
        self._require_fitted()
        return super().test_on_batch(*batch, return_dict=return_dict)

    # Saving.

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        *,
        preprocessors: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        quantize: str | None = None,
        validation_data: Any = None,
    ) -> dict[str, float] | None:
        """Writes the model for serving. The file returns what `predict` does, and does not need this package.

        ```python
        model.export("serving/1")  # A SavedModel, for TF Serving.
        model.export("model.onnx", format="onnx")
        ```

        Args:
            filepath: a local file; for a SavedModel a folder, which TF Serving expects as `BASE/VERSION`.
            format: `"tf_saved_model"`; or `"litert"` or `"onnx"`, which need the extra of that name.
            verbose: whether to print the path, as in Keras.
            input_signature: the inputs' `tf.TensorSpec`s, for a subclassed network that has seen no data.
            preprocessors: further signatures of a SavedModel, by name. Each is a `tf.function` that returns
                the network's inputs, with an `input_signature` of named specs.
            overwrite: whether an earlier export at `filepath` may be replaced.
            quantize: `"int8"` or `"float16"`, for smaller weights in LiteRT.
            validation_data: `(x, y)` or a data set on which to compare a LiteRT or ONNX file with the model.

        Returns:
            None; or with `validation_data`, a dict of the file's `bytes`, its `largest_difference` from the
            model, the model's `nll` and `ece`, and the file's `exported_nll` and `exported_ece`.
        """
        export = Export(self, self._reader, self._predictor, format, quantize, validation_data, preprocessors)
        report = export.write(filepath, input_signature, overwrite)
        if verbose:
            print(f"Exported to '{filepath}'.")
        return report

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """Saves the model with its stages, like `keras.Model.save`. `keras.models.load_model` reads it.

        Import `bayesian_layers` before loading. No `custom_objects` are needed.

        Args:
            filepath: a path that ends in `.keras`.
            overwrite: whether to replace an existing file. That happens only once the new one is complete.
        """
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"Expected a .keras file; got '{filepath}', a format that could not be loaded again."
            )
        if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath) or not overwrite:
            super().save(filepath, overwrite, **kwargs)
            return
        with atomic_path(filepath) as staged:
            super().save(staged, **kwargs)

    def get_config(self) -> dict[str, Any]:
        likelihood = self._outputs.as_given(self._outputs.likelihoods)
        parts = {"network": self.network, "likelihood": likelihood, "stages": list(self.stages)}
        return {
            "name": self.name,
            "samples": self.samples,
            "seed": self.seed,
            "inputs": self._reader.signature.get_state(),
            "dtype": self.dtype_policy.name,
            **keras.saving.serialize_keras_object(parts),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        inputs, stages = config.pop("inputs"), config.pop("stages")
        model = cls(keras.saving.deserialize_keras_object(config.pop("network")), **config)
        model._reader.signature.set_state(inputs)
        model._predictor.stages = tuple(keras.saving.deserialize_keras_object(stages))
        return model

    def get_build_config(self) -> None:
        """The network and the likelihood carry their own."""

    def get_compile_config(self) -> dict[str, Any]:
        return super().get_compile_config() | self._objective.options.get_config() if self.compiled else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.optimizer is not None and self.trainable_variables:
                self.optimizer.build(self.trainable_variables)
