"""`BayesianModel`: what every method returns, and what all evaluation and export starts from."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.keras_calls import WhenLoaded
from bayesian_layers._compat.private import LossPart, TrainerBase, layers_of
from bayesian_layers._compat.replicas import ShareStatistics, scope_of, spans_workers
from bayesian_layers._config import register
from bayesian_layers._draws.sampling import ensemble_size_of, trial_draw
from bayesian_layers._files import atomic_path, exists
from bayesian_layers._inputs.batch import JoinedArrays, join, pick, pieces, rows_in, slice_rows, unpack
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.signature import Signature, zero_row
from bayesian_layers._inputs.sources import BATCH_SIZE, Data, is_stream
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import DeepEnsemble, networks_of
from bayesian_layers.layers.row_counter import RowCounter
from bayesian_layers.model import drawing, preconditions, stock
from bayesian_layers.model.exporting import Export
from bayesian_layers.model.objective import CompileOptions, Objective, Penalty, Scored
from bayesian_layers.model.outputs import SINGLE, Drawn, Outputs, output_key
from bayesian_layers.model.posterior_pass import PosteriorPass
from bayesian_layers.model.predictor import Predictor, Request
from bayesian_layers.model.scoring import require_metrics_take_origins, update_metrics
from bayesian_layers.model.stamps import Stamp, Stamps
from bayesian_layers.model.units import Units
from bayesian_layers.predictive import Parameters, Predictive, Stage

OWN_SEED: Any = object()  # Stands for the model's own seed, since None means a fresh one.
_UNITS = "units_"  # Starts the names of what `Units` keeps among the saved weights.


@register
class BayesianModel(TrainerBase):
    """A Keras model that predicts with uncertainty. It pairs a network with a likelihood.

    The network maps inputs to logits or to a distribution's parameters, and the likelihood says how to read
    them. Training minimises the mean negative log-likelihood (NLL) plus KL / N, where N is the number of
    training rows. Prediction averages over draws from the posterior. A draw is one setting of the network's
    random weights, ensemble member and dropout masks.

    ```python
    network = keras.Sequential([keras.Input((8,)), bl.DenseRank1(64, activation="relu"), bl.DenseRank1(3)])
    model = bl.BayesianModel(network, "categorical")  # A compiled network needs no likelihood.
    model.compile("adam", metrics=["accuracy"])
    model.fit(x, y, epochs=20)
    answer = model.predict(x_test)
    probabilities, uncertainty = answer["mean"], answer["mutual_information"]
    ```

    All rows see the same draws, so a row's prediction depends only on the row and the seed. Predicting
    changes no variable.

    Args:
        network: a Keras model, trained or not. A classifier may return logits, or end in a softmax or a
            sigmoid. A list of models makes a deep ensemble.
        likelihood: a name such as `"categorical"` or `"gaussian"`, or an object from `bl.likelihoods`. For a
            network with several outputs, a dict or a list of them. By default it is the one that the
            network's compiled loss stands for.
        samples: the number of draws to average, by default 32. It is rounded up to a multiple of the ensemble
            size. A network with no random layers runs once for each member.
        seed: fixes the draws. With None, each call makes new draws, and an export uses the seed 0.
        mc_dropout: whether Keras's own `Dropout` layers stay on in the draws. By default they do if you pass
            `samples` above 1 and the network has no other source of draws.
    """

    def __init__(
        self,
        network: keras.Layer | Sequence[keras.Layer],
        likelihood: Any = None,
        *,
        samples: int | None = None,
        seed: int | None = 0,
        mc_dropout: bool | None = None,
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
        compiled = network if getattr(network, "compiled", False) else first
        outputs = Outputs(stock.likelihoods_for(compiled) if likelihood is None else likelihood, first)
        outputs.read_losses(stock.compiled_losses(compiled))
        if mc_dropout is None and samples is not None and samples > 1:
            mc_dropout = drawing.draws_from_dropout(network) or None
        self.network, self.likelihood = network, outputs.as_given(outputs.likelihoods)
        self.samples, self.seed = samples or drawing.SAMPLES, seed
        self.mc_dropout, self.stochastic = mc_dropout, True

        signature = Signature(first)
        self._outputs, self._reader = outputs, Reader(signature, outputs, self._build_from)
        self._units = Units(network, outputs, self._reader)
        self._predictor = Predictor(network, outputs, signature, strategy)
        self._stamps = Stamps(network, outputs.likelihoods, self._predictor)
        self._posterior_pass = PosteriorPass(
            network, self._reader, outputs, self._predictor, self._stamps, strategy
        )
        self._objective = Objective(network, outputs, CompileOptions(), None)
        self._steps_are_built = self._is_fitting = self._awaits_stamps = False
        self._step_keys: tuple[str, str] | None = None
        self._jit_compile_asked: Any = "auto"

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
        request, seed = self._request("draws", samples), self._seed(seed)
        drawn = join(list(self._answers(request, x, seed, batch_size)))
        return self._as_predictive(drawn, request, seed)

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
        request, seed = self._request("draws", samples), self._seed(seed)
        return (self._as_predictive(d, request, seed) for d in self._answers(request, x, seed, batch_size))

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
        request, seed, results = self._request("summary", samples), self._seed(seed), JoinedArrays()
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose in (1, 2), verbose=verbose, epochs=1, steps=steps, model=self
        )
        callbacks.on_predict_begin()
        for number, inputs in enumerate(self._inputs(request, x, seed, batch_size, steps)):
            callbacks.on_predict_batch_begin(number)
            outputs = self._answer(request, inputs, seed)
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
            training: True runs every member once in training mode, for a `train_step` of your own. Pass the
                result to `compute_loss` and `compute_metrics`. It holds the `mean` and the likelihood's
                `parameters`, and the `added_loss` of the layers.
        """
        if not (training and self.trainable):
            return join(list(self._answers(self._request("summary"), inputs, self._seed(), None)))
        self._build_from(x := self._reader.signature.tensors(inputs, in_step=True))
        drawn, added = self._objective.training_draws(x)
        found = {"added_loss": added}
        for name, predictive in self._predictor.predictives(drawn, staged=False).items():
            own = {
                "mean": predictive.mean,
                "parameters": predictive.parameters.draws,
                "mask": predictive.mask,
            }
            found |= {output_key(name, key): value for key, value in own.items() if value is not None}
        return found

    def _request(self, result: str, samples: int | None = None) -> Request:
        require_count(samples=samples)
        dropout = self.mc_dropout
        if dropout is None and samples is not None and samples > 1:
            dropout = drawing.draws_from_dropout(self.network)
        jit_compile = self.compiled and self.jit_compile
        return Request(result, samples or self.samples, jit_compile, bool(dropout and self.stochastic))

    def _seed(self, seed: Any = OWN_SEED) -> Any:
        """One for all the batches of a call, so that they share their draws."""
        seed = self.seed if seed is OWN_SEED else seed
        return drawing.fresh_seed() if seed is None else seed

    def _inputs(
        self, request: Request, x: Any, seed: Any, batch_size: int | None, steps: int | None = None
    ) -> Iterator[Any]:
        require_count(batch_size=batch_size)
        stages = [stage for stage in self.stages if stage.adjusts or request.result == "summary"]
        if not tf.executing_eagerly():
            self._build_from(x := self._reader.signature.tensors(x))
            with tf.init_scope():
                if tf.executing_eagerly():
                    self._require_fitted(stages, request, seed)
            yield x
            self._reader.signature.remember(x)
            return
        self._units.drop_if_retrained()
        for number, inputs in enumerate(itertools.islice(self._reader.inputs(x, batch_size), steps)):
            if number == 0:
                self._require_fitted(stages, request, seed)
            yield from pieces(inputs, self._outputs.rows_at_once(inputs, request.samples))

    def _answers(self, request: Request, x: Any, seed: Any, batch_size: int | None) -> Iterator[Any]:
        return (self._answer(request, inputs, seed) for inputs in self._inputs(request, x, seed, batch_size))

    def _answer(self, request: Request, x: Any, seed: Any) -> Any:
        found = self._predictor.answer(request, x, drawing.seed_tensor(seed))
        if request.result != "validation" and tf.executing_eagerly() and not preconditions.all_finite(found):
            preconditions.require_finite_weights(self)  # Too slow to run before every answer.
        return found

    def _as_predictive(self, drawn: Any, request: Request, seed: Any) -> Any:
        found = self._predictor.predictives(drawn)
        for name, likelihood in self._outputs.likelihoods.items():
            found[name] = found[name].with_origin(likelihood.origin)
            if tf.executing_eagerly():
                found[name].stamp = self._stamp(name, request, seed)
        return self._outputs.as_given(found)

    # What was fitted after training, and whether it still holds.

    def _stamp(
        self, output: str, request: Request | None = None, seed: Any = OWN_SEED, hashes: Any = None
    ) -> Stamp:
        seed = self.seed if seed is OWN_SEED else seed
        seed = None if seed is None or tf.is_symbolic_tensor(seed) else int(seed)
        return self._stamps.now(
            output, seed, request or self._request("draws"), hashes or self._stamps.hashes()
        )

    def _require_fitted(
        self,
        stages: Sequence[Stage] = (),
        request: Request | None = None,
        seed: Any = OWN_SEED,
        *,
        with_noise: bool = True,
    ) -> None:
        for name in ("call", "predict_step"):
            if stock.overrides(self, name, BayesianModel):
                raise ValueError(
                    f"{type(self).__name__} has its own `{name}`, which `predict` and the exports would not "
                    "run. Put that code in the network, or in a `Stage`."
                )
        if self._units.are_open:  # One that has been trained or stored here answers as it did.
            fix = "Move that code into its `call`, or apply it to the answers."
            stock.require_no_overrides(networks_of(self.network), ["predict_step"], fix)
        self._units.drop_if_retrained()
        hashes = functools.cache(self._stamps.hashes)
        self._posterior_pass.require_current(hashes, with_noise=with_noise)
        self._stamps.require_stages(stages, lambda output: self._stamp(output, request, seed, hashes()))

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The attached recalibrations and decision rules, in the order in which they apply."""
        return self._predictor.stages

    def attach(self, stage: Stage) -> None:
        """Adds a stage: a recalibration or a decision rule, which is saved and exported with the model.

        It replaces any stage of the same class. Training the model again removes all stages. After any other
        change to what the stage was fitted on, such as `load_weights`, the model refuses to predict until you
        fit the stage again or `detach` it.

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
        if self.seed is None and "draws" in stage.depends_on:  # It holds for one seed's draws.
            self.seed = (stage.stamp and stage.stamp.seed) or 0
        self._predictor.stages = (*self.stages, stage)
        self._stamps.take_in(stage, lambda: self._stamp(stage.output or SINGLE))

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
        """Prepares the model for training, like `keras.Model.compile`. No loss is needed.

        Args:
            optimizer: a Keras optimizer or its name.
            loss: a Keras loss, such as a focal or a Huber loss, to take the place of the NLL in training. It
                gets logits or probabilities, whichever it expects, and a row's loss is summed over its
                targets. The likelihood's own loss, such as a cross-entropy or `"mse"`, changes nothing. With
                several outputs, a dict or a list.
            penalties: further terms of the training loss, such as `bl.shift.OutlierExposure()`. Each is a
                function from a training step to a scalar. With several outputs, a dict of such lists by the
                output's name.
            train_samples: the number of Monte Carlo passes averaged in each step.
            split_batch: for ensembles that share kernels. Each member trains on its own block of a batch
                instead of on all of it (Wen et al., 2020), so a step costs about what a plain network's does.
            **kwargs: the other arguments of `keras.Model.compile`, such as `metrics`. `loss_weights` multiply
                the outputs' NLLs.
        """
        require_count(train_samples=train_samples)
        penalties = penalties if isinstance(penalties, Mapping) else tuple(penalties)
        options = CompileOptions(penalties, train_samples, split_batch, loss)
        objective = Objective(self.network, self._outputs, options, kwargs.get("loss_weights"))
        super().compile(optimizer, **kwargs)
        self._objective, self._steps_are_built = objective, False
        self._jit_compile_asked = kwargs.get("jit_compile", "auto")

    def _require_compiled(self, method: str) -> None:
        """A model that is not compiled takes its network's settings, with an optimizer of its own."""
        if self.compiled:
            return
        if not getattr(self.network, "compiled", False):
            raise ValueError(f"Call `model.compile(...)` before `{method}`.")
        with scope_of(self):
            self.compile(**stock.compile_arguments(self.network))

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

        A new regression network learns the targets' location and scale in its first `fit`, so they can be in
        any units. Given validation data, a regression takes the size of its noise from those rows.

        Args:
            x: the inputs, as arrays or a data frame; or a data set or generator of `(x, y)` batches. An
                endless data set needs `bl.set_num_examples` first if the network has a KL term.
            y: the targets, unless `x` is a data set. With several outputs, a dict or a list.
            sample_weight: multiplies the NLL of each row, or of each position in a row.
            posterior_data: `(x, y)` or a data set to use for `fit_posterior` instead of the training data.
                Give it when the training data is augmented, or is only a few new rows.
        """
        self._require_compiled("fit")
        self._require_no_overrides(["train_step", "compute_loss", "compute_metrics", "test_step"])
        require_count(batch_size=batch_size, validation_batch_size=validation_batch_size)
        reader, members, size = self._reader, len(networks_of(self.network)), batch_size or 32
        if hasattr(x, "columns") and reader.signature.columns is None:
            reader.signature.columns = [str(name) for name in x.columns]
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = reader.split(validation_split, x, y, sample_weight)
        data = reader.read(x, y, sample_weight, class_weight=class_weight)
        self._units.learn(data, may_scale=not getattr(self.optimizer, "has_own_prior", False))
        preconditions.take_num_examples(layers_of(self.network, VariationalLayer), data, steps_per_epoch)
        if posterior_data is not None:
            posterior_data = reader.read(*unpack(posterior_data)[:3], labelled=False)
        repeats, is_passed_over = (
            epochs - initial_epoch > 1,
            self._posterior_pass.layers and not posterior_data,
        )
        if not steps_per_epoch and (repeats or members > 1 or is_passed_over):
            data = data.rereadable(math.inf)
        validation = None
        if validation_data is not None:
            parts = tuple(validation_data) if isinstance(validation_data, list) else validation_data
            validation = reader.read(*unpack(parts)[:3])
            validation = validation if validation_steps else validation.rereadable(math.inf)
            validation_data = self._test_batches(
                validation, validation_batch_size or max(size, BATCH_SIZE), validation_steps
            )
        self._begin_training(data, int(rows_in(data.first)) if is_stream(x) else size)
        earlier = self._posterior_pass.set_aside()
        by_member = members > 1 and shuffle and not stock.overrides(self, "train_step", BayesianModel)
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
        if preconditions.broken_weight(self) is not None:
            return history  # It shows how training diverged, which prediction will refuse.
        after = self._posterior_pass.after_fit
        rows = (
            (data, steps_per_epoch, earlier)
            if posterior_data is None
            else (posterior_data.rereadable(), None, {})
        )
        after(
            *rows,
            (validation, validation_steps),
            max(size, BATCH_SIZE),
            self._plain_draws(),
            self._objective.losses,
        )
        self._units.note_noise_correction()
        return history

    def _plain_draws(self) -> Request:
        return self._request("draws")._replace(jit_compile=False)

    def _require_no_overrides(self, names: Sequence[str]) -> None:
        fix = (
            "Train and evaluate it by its own `fit`, and wrap it afterwards; or move that code to a "
            "subclass of BayesianModel."
        )
        stock.require_no_overrides([self.network, *networks_of(self.network)], names, fix)
        if stock.overrides(self, "compute_loss", BayesianModel) and not stock.overrides(
            self, "train_step", BayesianModel
        ):
            raise ValueError(
                "Expected no `compute_loss` of a subclass's own, unless its own `train_step` calls it. Use "
                "`compile(loss=)` or `compile(penalties=)`, `add_loss`, or a subclass of the likelihood."
            )

    def _begin_training(self, data: Data, batch_rows: int) -> None:
        if self._objective.options.split_batch:
            replicas = self.distribute_strategy.num_replicas_in_sync
            preconditions.require_rows_for_members(self.network, batch_rows, replicas)
        self._prepare_steps(data.first)
        preconditions.warn_of_equal_members(self.network)
        self._drop_stages()

    def _drop_stages(self) -> None:
        if self.stages:
            names = [type(stage).__name__ for stage in self.stages]
            warnings.warn(f"Training removes {names}, which were fitted to the old weights.", stacklevel=4)
            self.detach()

    def _prepare_steps(self, element: Any) -> None:
        """Creates the optimizer's and the metrics' variables, in the strategy's scope."""
        self._drop_stale_steps()
        has_origin = any(likelihood.has_origin for likelihood in self._outputs.likelihoods.values())
        if self._steps_are_built and not has_origin:
            return
        batch = self._reader.batch(slice_rows(element, slice(1)))
        with scope_of(self):
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
            found = self._outputs.read_draw(*trial_draw(networks_of(self.network)[0], batch.x))
            drawn = self._outputs.assemble([{name: values[:1, None] for name, values in found.items()}])
            predictives = self._predictor.predictives(drawn, staged=False)
            update_metrics(self, batch.y, predictives, batch.weight)
            if has_origin:
                require_metrics_take_origins(self, batch.y, predictives)
                for name, loss in self._objective.losses.items():
                    loss.require_no_use_of_origin(
                        predictives[name].likelihood, predictives[name].mean.shape[-1]
                    )
            self.reset_metrics()
        self._steps_are_built = True

    def _drop_stale_steps(self) -> None:
        """Keras keeps its compiled steps, whatever becomes of the settings that they were compiled with."""
        train_key = f"{self._predictor.layer_settings.version()} {self.jit_compile} {self.run_eagerly}"
        test_key = (
            f"{train_key} {self._predictor.stage_settings.version()} {self._request('draws')} {self.seed}"
        )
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
        # Under another loss, the noise is set from the errors after training.
        unused = {id(v) for name in self._objective.losses for v in self._outputs.likelihoods[name].weights}
        if variables := [variable for variable in self.trainable_weights if id(variable) not in unused]:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return [self._log(part) for part in scored][-1]

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        batch = self._reader.batch(data)
        drawn, added = self._answer(self._request("validation"), batch.x, self._seed())
        return self._log(self._objective.validation(batch, self._predictor.predictives(drawn), added))

    def _log(self, scored: Scored) -> dict[str, tf.Tensor]:
        batch, predictives, _ = scored
        self._track_losses(scored)
        logs = self.compute_metrics(batch.x, batch.y, predictives.get(SINGLE, predictives), batch.weight)
        if spans_workers(self.distribute_strategy):  # Keras averages workers' logs along a first axis.
            return {name: tf.cast(value, tf.float32)[None] for name, value in logs.items()}
        return logs

    def _track_losses(self, scored: Scored) -> None:
        for metric in self.metrics:
            if metric.name in scored.logs:
                metric.update_state(scored.logs[metric.name], sample_weight=rows_in(scored.batch.y))

    def _drawn_in(self, y_pred: Any) -> dict[str, Drawn]:
        """The inverse of `call` in training."""
        keys = {name: output_key(name, "parameters") for name in self._outputs.likelihoods}
        if not isinstance(y_pred, Mapping) or not all(key in y_pred for key in keys.values()):
            raise ValueError("Expected `y_pred` to be what `model(x, training=True)` returns.")
        return {
            n: Drawn(Parameters(y_pred[key]), y_pred.get(output_key(n, "mask"))) for n, key in keys.items()
        }

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Returns mean NLL + KL / N and the network's other losses, for a step of your own. It logs them too.

        Args:
            x: a batch of inputs.
            y: their targets.
            y_pred: what `model(x, training=True)` returned.
            sample_weight: as in `fit`.
            training: has no effect.
        """
        batch = self._reader.batch((x, y, sample_weight))
        scored = self._objective.loss_of(batch, self._drawn_in(y_pred), y_pred["added_loss"])
        self._track_losses(scored)
        return scored.logs["loss"] / self.distribute_strategy.num_replicas_in_sync

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """As `keras.Model.compute_metrics`. `y_pred` may be a `Predictive`, or a dict of them."""
        if isinstance(y_pred, Mapping) and "added_loss" in y_pred:
            batch = self._reader.batch((x, y, sample_weight))
            y, sample_weight = batch.y, batch.weight
            y_pred = self._predictor.predictives(self._drawn_in(y_pred), staged=False)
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
        likelihood's noise from the errors, unless this model's `fit` has learned it. For that, rows that the
        network did not train on are best.

        Args:
            x: the training inputs, as arrays; or a data set of `(x, y)` batches. A generator's batches are
                kept in memory during the pass.
            y: the targets, unless `x` is a data set. A `RandomFeatureGaussianProcess` does not need them.
            sample_weight: as in `fit`.
            batch_size: how many rows to read at a time.
        """
        require_count(batch_size=batch_size)
        self._units.drop_if_retrained()
        data = self._reader.read(x, y, sample_weight, labelled=False).rereadable()
        self._units.require_unblurred(data)
        preconditions.require_finite_weights(self)
        layers = layers_of(self.network, VariationalLayer)
        preconditions.take_num_examples(
            [layer for layer in layers if not layer.known_examples.numpy()], data, None
        )
        self._posterior_pass.run(data, batch_size or BATCH_SIZE, self._plain_draws())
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
        self._require_compiled("evaluate")
        self._require_no_overrides(["compute_metrics", "test_step"])
        self._units.drop_if_retrained()
        data = self._reader.read(x, y, sample_weight)
        self._prepare_steps(data.first)
        if not self._is_fitting:
            self._require_fitted([stage for stage in self.stages if stage.adjusts])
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
        self._require_compiled("train_on_batch")
        self._require_no_overrides(["train_step", "compute_loss", "compute_metrics"])
        batch = self._one_batch(x, y, sample_weight, class_weight)
        self._drop_stages()
        self._reader.signature.remember(batch[0], trained=True)
        return super().train_on_batch(*batch, return_dict=return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._require_compiled("test_on_batch")
        batch = self._one_batch(x, y, sample_weight)
        self._require_fitted([stage for stage in self.stages if stage.adjusts])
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
            filepath: a file; for a SavedModel a folder, which TF Serving expects as `BASE/VERSION`. It may be
                in a bucket, such as `gs://bucket/model/1`.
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
            filepath: a path that ends in `.keras`. It may be in a bucket.
            overwrite: whether to replace an existing file. That happens only once the new one is complete.
        """
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"Expected a .keras file; got '{filepath}', a format that could not be loaded again."
            )
        if (
            not isinstance(filepath, str | os.PathLike)
            or str(filepath).startswith("hf://")
            or (not overwrite and exists(filepath))
        ):
            super().save(filepath, overwrite, **kwargs)
            return
        with atomic_path(filepath) as staged:
            super().save(staged, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        """The weights' values, followed by the units of the data if a `fit` has learned any."""
        return super().get_weights() + self._units.as_arrays()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        count = len(self.weights)
        has_units = self._units.are_arrays(weights[count:])
        super().set_weights(weights[:count] if has_units else weights)
        if has_units:
            self._units.set_arrays(weights[count:])

    def save_own_variables(self, store: Any) -> None:
        for place, array in enumerate(self._units.as_arrays()):
            store[f"{_UNITS}{place}"] = array

    def load_own_variables(self, store: Any) -> None:
        count = sum(name.startswith(_UNITS) for name in store.keys())  # noqa: SIM118
        self._units.set_arrays([np.asarray(store[f"{_UNITS}{place}"]) for place in range(count)])

    @property
    def _when_loaded(self) -> WhenLoaded | None:
        """The stages in a file of 0.1 or 0.2 have no stamps, and take those of the file's weights."""

        def stamp_stages() -> None:
            self._awaits_stamps = False
            if self.seed is None and any("draws" in stage.depends_on for stage in self.stages):
                self.seed = 0
            for stage in self.stages:
                stage.stamp = self._stamp(stage.output or SINGLE)

        return WhenLoaded(stamp_stages) if self._awaits_stamps else None

    def get_config(self) -> dict[str, Any]:
        likelihood = self._outputs.as_given(self._outputs.likelihoods)
        parts = {"network": self.network, "likelihood": likelihood, "stages": list(self.stages)}
        return {
            "name": self.name,
            "samples": self.samples,
            "seed": self.seed,
            "inputs": self._reader.signature.get_state(),
            "dtype": self.dtype_policy.name,
            "mc_dropout": self.mc_dropout,
            "stochastic": self.stochastic,
            "is_new": self._units.are_open,
            "returns": list(map(list, self._outputs.returns.items())),
            "stamps": self._stamps.get_state(),
            **keras.saving.serialize_keras_object(parts),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        inputs, stages, stamps = config.pop("inputs"), config.pop("stages"), config.pop("stamps", None)
        is_new, returns = config.pop("is_new", False), config.pop("returns", [])
        stochastic, mc_dropout = config.pop("stochastic", True), config.pop("mc_dropout", False)
        samples = config.pop("samples")  # Passing it would ask for draws from dropout.
        model = cls(keras.saving.deserialize_keras_object(config.pop("network")), **config)
        model.samples, model.stochastic, model.mc_dropout = samples, stochastic, mc_dropout
        model._units.are_open = is_new
        model._outputs.returns = dict(returns)
        model._reader.signature.set_state(inputs)
        model._predictor.stages = tuple(keras.saving.deserialize_keras_object(stages))
        model._awaits_stamps = stamps is None and bool(stages)
        if stamps is not None:
            model._stamps.set_state(stamps)
        return model

    def get_build_config(self) -> None:
        """The network and the likelihood carry their own."""

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        # Keras saves what "auto" came to, which would carry a GPU's choice over to a CPU.
        config = super().get_compile_config() | {"jit_compile": self._jit_compile_asked}
        return config | self._objective.options.get_config()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.optimizer is not None and self.trainable_variables:
                self.optimizer.build(self.trainable_variables)
