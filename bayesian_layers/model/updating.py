"""`BayesianModel.update`: learns from new rows without the old ones, and fits every stage again."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import dataset_of, layers_of
from bayesian_layers._compat.replicas import scope_of
from bayesian_layers._inputs.batch import pick, slice_rows, unpack
from bayesian_layers._inputs.sources import BATCH_SIZE, is_stream
from bayesian_layers.layers.base import PosteriorLayer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods.numeric import Numeric
from bayesian_layers.model import preconditions
from bayesian_layers.model.best_epoch import KeepBest, Validator
from bayesian_layers.model.objective import Step
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.model.posterior_pass import Rows
from bayesian_layers.model.refitting import NewRows, refit, require_refittable
from bayesian_layers.model.trainable import TrainableModel
from bayesian_layers.model.update_prior import RATE, RelativeAdam, cost_of_moving
from bayesian_layers.model.update_split import held_rows, split_stream

_HELD_OUT = 5  # Without validation data, one new row in so many is held out.
_TUNING = 3  # Beside a threshold, one validation row in so many serves for all else.
_STEPS, _EPOCHS = 200, 3  # The least of each.
_VALIDATIONS = 10
_CHANCE = 2.0  # A difference in the validation rows' summed NLL that is too small to rank two epochs.


@dataclasses.dataclass
class _Rows:
    """Arrays, or a data set of batches, in the user's units."""

    parts: Any

    @classmethod
    def read(cls, model: TrainableModel, x: Any, y: Any = None, weight: Any = None) -> "_Rows":
        if not is_stream(x):
            model._reader.read(*(arrays := model._reader.arrays(x, y, weight)))
            return cls(tuple(part for part in arrays if part is not None))
        if not isinstance(x, tf.data.Dataset):
            x = dataset_of(x).cache()
        if model._reader.read(x, y, weight).may_be_endless():
            raise ValueError("Expected a data set that ends; got an endless one. Remove `repeat()`.")
        return cls(x)

    def split(self, one_in: int) -> tuple["_Rows", "_Rows"]:
        """One row in so many, and the others."""
        if isinstance(self.parts, tf.data.Dataset):
            few, others = split_stream(self.parts, one_in)
            return _Rows(few), _Rows(others)
        held, arrays = held_rows(self.batches, one_in), tf.nest.map_structure(np.asarray, self.parts)
        few, others = (slice_rows(arrays, np.flatnonzero(side)) for side in (held, ~held))
        return _Rows(few), _Rows(others)

    @property
    def arguments(self) -> dict[str, Any]:
        parts = self.parts if isinstance(self.parts, tuple) else (self.parts,)
        return dict(zip(("x", "y", "sample_weight"), parts, strict=False))

    @property
    def batches(self) -> tf.data.Dataset:
        if isinstance(self.parts, tf.data.Dataset):
            return self.parts
        as_tuples = keras.tree.lists_to_tuples(self.parts)  # `tf.data` would take a list for one tensor.
        return tf.data.Dataset.from_tensor_slices(as_tuples).batch(BATCH_SIZE)


def update(
    model: TrainableModel,
    new: tuple[Any, Any, Any],
    validation_data: Any,
    epochs: int | None,
    batch_size: int | None,
    verbose: Any,
    rate: float = RATE,
) -> None:
    """The arguments are those of `BayesianModel.update`. `new` is `(x, y, sample_weight)`.

    `rate` is the largest step, as a share of each tensor's size.
    """
    model._require_no_overrides(["train_step", "compute_loss"])
    if model._overrides("train_step"):
        raise ValueError("`update` would not run this model's own `train_step`. Use `fit`.")
    stages = sorted(model.stages, key=lambda stage: not stage.adjusts)
    for stage in stages:
        require_refittable(stage)
    training = _Rows.read(model, *new)
    model._require_fitted()
    if validation_data is None:
        validation, training = training.split(_HELD_OUT)
    else:
        given = tuple(validation_data) if isinstance(validation_data, list) else validation_data
        validation = _Rows.read(model, *unpack(given)[:3])
    tuning = unused = validation
    if any("draws" in stage.depends_on and not stage.adjusts for stage in stages):
        tuning, unused = validation.split(_TUNING)
    with _undone_on_failure(model):
        model.detach()
        if layers_of(model.network, PosteriorLayer):
            _update_posteriors(model, training, tuning)
        else:
            _train(model, training, tuning, epochs, batch_size, verbose, rate)
        for stage in stages:
            try:
                refit(stage, model, NewRows(training.batches, (tuning if stage.adjusts else unused).batches))
            except ValueError as error:
                raise ValueError(
                    f"The model is as it was, because {type(stage).__name__} could not be fitted again on "
                    f"its share of `validation_data`. {error}"
                ) from error


@contextlib.contextmanager
def _undone_on_failure(model: TrainableModel) -> Iterator[None]:
    weights, stages, noises = model.get_weights(), model.stages, dict(model._stamps.noises)
    stamps = [model._stamps.of_stage(stage) for stage in stages]
    seen = [(layer, layer.seen_data) for layer in layers_of(model.network, PosteriorLayer)]
    counts = [(layer, layer.num_examples) for layer in layers_of(model.network, VariationalLayer)]
    # The weights hold no limits, and the noise's factor only if a `fit` has learned some units.
    numeric = [one for one in model._outputs.likelihoods.values() if isinstance(one, Numeric)]
    fitted = [(one, one.noise_factor, one.support) for one in numeric]
    try:
        yield
    except BaseException:
        model.set_weights(weights)
        for likelihood, factor, support in fitted:
            likelihood.noise_factor, likelihood.support = factor, support
        model._predictor.stages, model._stamps.noises = stages, noises
        for stage, stamp in zip(stages, stamps, strict=True):
            stage.stamp = stamp
        for layer, data in seen:
            layer.seen_data = data
        for other, count in counts:
            other.num_examples = count
        raise


def _update_posteriors(model: TrainableModel, training: _Rows, validation: _Rows) -> None:
    """By Bayes's rule. The layers below stay as they are, since the earlier rows' precision rests on them."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(model.network, PosteriorLayer):
            if not layer.can_update:
                raise ValueError(
                    f"Layer '{layer.name}' is an exact GP, which is fitted on all its rows at once. Fit it "
                    "again on the old and the new rows, or use `bl.gp.SparseGP`, which can be updated."
                )
            stack.enter_context(layer.updating())
        model.fit_posterior(**training.arguments)
    rows = Rows(model._reader.read(validation.batches), BATCH_SIZE)
    model._posterior_pass.correct_noise(rows, model._plain_draws())


def _train(
    model: TrainableModel,
    training: _Rows,
    validation: _Rows,
    epochs: int | None,
    batch_size: int | None,
    verbose: Any,
    rate: float,
) -> None:
    """Fits a second model of the same weights, so that this one keeps its optimizer and its metrics."""
    data = model._reader.read(*training.arguments.values())
    rows = data.count()
    size = batch_size or int(np.clip(rows // 16, 32, 256))
    steps = math.ceil(rows / size) if isinstance(training.parts, tuple) else sum(1 for _ in training.parts)
    epochs = epochs or max(math.ceil(_STEPS / steps), _EPOCHS)
    variational = layers_of(model.network, VariationalLayer)
    counts = [float(layer.known_examples.numpy()) for layer in variational]
    # Under a posterior as the prior, the last epoch is Bayes's answer, and only the start is its rival.
    checks = 1 if any(layer.has_kl for layer in variational) else _VALIDATIONS
    with scope_of(model), _opened(model.network):
        if not model.network.trainable_weights:
            raise ValueError("Expected a network with trainable weights to update. This one has none.")
        twin = _twin(model, rows, steps * epochs, rate)
        held = model._reader.read(*validation.arguments.values()).count()
        best = KeepBest(_ValidationNLL(), margin=_CHANCE / held)
        best.start_from(twin, twin.evaluate(validation.batches, verbose=0, return_dict=True)["nll"])
        twin.fit(
            **training.arguments,
            batch_size=size if isinstance(training.parts, tuple) else None,
            epochs=epochs,
            verbose=verbose,
            callbacks=[best],
            validation_data=validation.batches,
            validation_freq=sorted({math.ceil(epochs * (i + 1) / checks) for i in range(checks)}),
        )
    preconditions.require_finite_weights(model)
    model._stamps.noises.clear()
    for layer, count in zip(variational, counts, strict=True):
        if layer.has_kl:
            layer.known_examples.assign(count + rows)
            layer.num_examples = layer.num_examples and int(count + rows)


@contextlib.contextmanager
def _opened(network: keras.Layer) -> Iterator[None]:
    """Within it, the first priors are off, batch statistics are fixed, and a stored posterior can train."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(network, keras.Layer):
            if hasattr(layer, "open_for_update"):
                stack.enter_context(layer.open_for_update())
        for layer in layers_of(network, keras.layers.BatchNormalization):
            if layer.trainable:
                stack.callback(setattr, layer, "trainable", True)
                layer.trainable = False
        for layer in layers_of(network, VariationalLayer):
            if layer.has_kl:
                stack.callback(layer.kl_scale.annealing.assign, layer.kl_scale.annealing.numpy())
                layer.kl_scale.annealing.assign(0.0)
        yield


def _twin(model: TrainableModel, rows: int, steps: int, rate: float) -> TrainableModel:
    outputs, objective = model._outputs, model._objective
    likelihood = outputs.as_given(outputs.likelihoods)
    twin = TrainableModel(model.network, likelihood, model.samples, model.seed or 0, bool(model.mc_dropout))
    twin._units.are_open, twin._outputs.returns = False, dict(outputs.returns)
    twin._reader.signature.set_state(model._reader.signature.get_state())
    costs = {id(network): cost_of_moving(network, rate) for network in networks_of(model.network)}

    def prior(step: Step) -> tf.Tensor:
        return costs[id(step.network)]() / rows

    own = objective.options.penalties
    penalties = {name: list(pick(own, name) or ()) for name in outputs.likelihoods}
    next(iter(penalties.values())).append(prior)
    twin.compile(
        RelativeAdam(twin, steps, rate),
        objective.options.loss,
        penalties=penalties.get(SINGLE, penalties),
        train_samples=objective.options.train_samples,
        loss_weights=objective.weights.get(SINGLE, objective.weights),
    )
    return twin


class _ValidationNLL(Validator):
    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray | None:
        return np.array([float(logs["val_nll"])]) if "val_nll" in logs else None

    def variables(self, model: Any) -> list[keras.Variable]:
        return model.trainable_weights
