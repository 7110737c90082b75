"""The part of `BayesianModel` that trains: Keras's own loops, over the reader's batches and the objective."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import LossPart, layers_of
from bayesian_layers._compat.replicas import ShareStatistics, scope_of, spans_workers
from bayesian_layers._draws.sampling import trial_draw
from bayesian_layers._inputs.batch import join, pick, rows_in, slice_rows, unpack
from bayesian_layers._inputs.sources import BATCH_SIZE, Data, is_stream
from bayesian_layers._progress import progress
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.layers.row_counter import RowCounter
from bayesian_layers.model import preconditions, stock
from bayesian_layers.model.objective import CompileOptions, Objective, Penalty, Scored
from bayesian_layers.model.outputs import SINGLE, Drawn, output_key
from bayesian_layers.model.posterior_pass import Rows
from bayesian_layers.model.predicting import PredictingModel
from bayesian_layers.model.predictor import Request
from bayesian_layers.model.scoring import require_metrics_take_origins, update_metrics
from bayesian_layers.predictive import Parameters, Predictive


class TrainableModel(PredictingModel):
    """The arguments are those of `BayesianModel`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        network, outputs = self.network, self._outputs
        self._objective = Objective(network, outputs, CompileOptions(), None)
        self._steps_are_built = self._is_fitting = False
        self._step_keys: tuple[str, str] | None = None
        self._jit_compile_asked: Any = "auto"

        self._nll_tracker = LossPart(name="nll")
        self._kl_tracker = LossPart(name="kl")
        self._output_trackers = [LossPart(name=f"{n}_nll") for n in outputs.likelihoods if n]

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
        self._units.learn(data, may_scale=self._may_scale(), trains_noise=True)
        preconditions.take_num_examples(layers_of(self.network, VariationalLayer), data, steps_per_epoch)
        at_once, repeats = max(size, BATCH_SIZE), epochs - initial_epoch > 1 or members > 1
        is_passed_over = (self._posterior_pass.layers or self._objective.losses) and posterior_data is None
        if not steps_per_epoch and (repeats or is_passed_over):
            data = data.rereadable(math.inf)
        for_posterior, validation = Rows(data, at_once, steps_per_epoch), None
        if posterior_data is not None:
            for_posterior = Rows(
                reader.read(*unpack(posterior_data)[:3], labelled=False).rereadable(), at_once
            )
        if validation_data is not None:
            validation = self._validation_rows(
                validation_data, validation_batch_size or at_once, validation_steps
            )
        self._begin_training(data, int(rows_in(data.first)) if is_stream(x) else size)
        earlier = self._posterior_pass.set_aside()
        by_member = members > 1 and shuffle and not self._overrides("train_step")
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
                    validation_data=validation and self._test_batches(*validation),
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
        earlier = earlier if posterior_data is None else {}  # Rows that are given for it are all there are.
        self._posterior_pass.after_fit(
            for_posterior, validation, self._plain_draws(), earlier=earlier, untrained=self._objective.losses
        )
        self._units.note_noise_correction()
        return history

    def _may_scale(self) -> bool:
        """A prior that the user gave the optimizer is meant for the targets as they are."""
        return not getattr(getattr(self.optimizer, "inner_optimizer", self.optimizer), "has_own_prior", False)

    def _validation_rows(self, given: Any, batch_size: int, steps: int | None) -> Rows:
        data = self._reader.read(*unpack(tuple(given) if isinstance(given, list) else given)[:3])
        return Rows(data if steps else data.rereadable(math.inf), batch_size, steps)

    def _plain_draws(self) -> Request:
        return self._request("draws")._replace(jit_compile=False)

    def _overrides(self, name: str) -> bool:
        return stock.overrides(self, name, TrainableModel)

    def _require_no_overrides(self, names: Sequence[str]) -> None:
        fix = (
            "Train and evaluate it by its own `fit`, and wrap it afterwards; or move that code to a "
            "subclass of BayesianModel."
        )
        stock.require_no_overrides([self.network, *networks_of(self.network)], names, fix)
        if self._overrides("compute_loss") and not self._overrides("train_step"):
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
            tape.watch([variable.value for variable in self.trainable_weights])  # `update` opens stored ones.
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

    @progress("Fitting the posterior")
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
        self._posterior_pass.run(Rows(data, batch_size or BATCH_SIZE), self._plain_draws())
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
        if self._units.are_open and not stock.own_steps(self):
            self._units.learn_if_far(self._reader.read(x, y, sample_weight), may_scale=self._may_scale())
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
