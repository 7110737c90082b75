"""The part of `BayesianModel` that predicts, and knows whether what was fitted still holds."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import TrainerBase
from bayesian_layers._compat.replicas import scope_of
from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers._inputs.batch import JoinedArrays, join, pieces, slice_rows
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.signature import Signature, zero_row
from bayesian_layers._progress import progress
from bayesian_layers.layers.deep_ensemble import DeepEnsemble, networks_of
from bayesian_layers.model import drawing, preconditions, stock
from bayesian_layers.model.outputs import SINGLE, Outputs
from bayesian_layers.model.posterior_pass import PosteriorPass
from bayesian_layers.model.predictor import Predictor, Request
from bayesian_layers.model.stamps import Stamp, Stamps
from bayesian_layers.model.units import Units
from bayesian_layers.predictive import Stage

OWN_SEED: Any = object()  # Stands for the model's own seed, since None means a fresh one.


class PredictingModel(TrainerBase):
    """The arguments are those of `BayesianModel`."""

    def __init__(
        self,
        network: keras.Layer | Sequence[keras.Layer],
        likelihood: Any,
        samples: int | None,
        seed: int | None,
        mc_dropout: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        require_count(samples=samples)
        if isinstance(network, list | tuple):
            network = DeepEnsemble(network)
        if not isinstance(network, keras.Layer) or isinstance(network, PredictingModel):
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

    @tf.autograph.experimental.do_not_convert
    @progress("Predicting")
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
            verbose: 1 or 2 shows Keras's progress bar, and 0 nothing. By default long calls show a line.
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
        with progress("Predicting" if verbose == "auto" else None):
            for number, inputs in enumerate(self._inputs(request, x, seed, batch_size, steps)):
                callbacks.on_predict_batch_begin(number)
                outputs = self._answer(request, inputs, seed)
                callbacks.on_predict_batch_end(number, {"outputs": outputs})
                results.add(outputs)
        callbacks.on_predict_end()
        return results.arrays()

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        request, seed, results = self._request("summary"), self._seed(), JoinedArrays()
        for outputs in self._answers(request, x, seed, None):
            results.add(outputs)
        return results.arrays()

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

    def _stamp(self, output: str, request: Request | None = None, seed: Any = OWN_SEED) -> Stamp:
        draws = request or self._request("draws")
        return self._stamps.now(output, self._known_seed(seed), draws, self._stamps.hashes())

    def _known_seed(self, seed: Any) -> int | None:
        seed = self.seed if seed is OWN_SEED else seed
        return None if seed is None or tf.is_symbolic_tensor(seed) else int(seed)

    def _require_fitted(
        self,
        stages: Sequence[Stage] = (),
        request: Request | None = None,
        seed: Any = OWN_SEED,
        *,
        with_noise: bool = True,
    ) -> None:
        for name in ("call", "predict_step"):
            if not getattr(type(self), name).__module__.startswith(("bayesian_layers.", "keras.")):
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
        self._stamps.require_stages(stages, self._known_seed(seed), request or self._request("draws"), hashes)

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
