"""The one predictor: inputs → draws → each likelihood's `Predictive` → the stages."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.private import direct_call, is_recording, layers_of
from bayesian_layers._compat.replicas import is_distributed, on_replicas, only_cpus, spans_workers
from bayesian_layers._draws.hoisting import LOOP, ONE_ROW, Runner, Tensors
from bayesian_layers._draws.noise import UNREADABLE, Draw
from bayesian_layers._draws.sampling import Draws, Prepared, doubled, trial_draw
from bayesian_layers._inputs.batch import rows_in, slice_rows
from bayesian_layers._inputs.signature import Signature
from bayesian_layers.export import Servable
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.model.blurring import blurred
from bayesian_layers.model.compiled import Compiled, SettingsWatcher
from bayesian_layers.model.features import features_in, pooled, recording
from bayesian_layers.model.objective import added_loss
from bayesian_layers.model.outputs import Drawn, Outputs, output_key
from bayesian_layers.predictive import Predictive, Stage

_SEED = tf.TensorSpec([], tf.int64)
_FLAG = "flag:"  # Marks what a layer recorded with `flag_rows`, among a draw's results.
_FEATURES, _HIDDEN, _BLUR = "features", "hidden:", "blur"


class Request(NamedTuple):
    """What to compute for a batch. With the inputs' specs and the layers' settings, it is a trace's key.

    Attributes:
        result: `"draws"`, each output's `Drawn`; `"validation"`, that and the loss that layers added;
            `"summary"`, what `predict` returns; `"features"`, each network's mean features; or `"hidden"`,
            each output's `Drawn` with no stage's part, and all the hidden layers by their places.
        dropout: whether Keras's own dropout stays on.
        level: of a central interval, which a summary then has as `lower` and `upper`.
    """

    result: str
    samples: int
    jit_compile: bool = False
    dropout: bool = False
    level: float | None = None


class Predictor:
    """Traces each request once, with a free batch size, and runs it batch by batch.

    On a CPU, where noise costs more than the products, it keeps the latest seed's drawn weights.
    """

    def __init__(
        self, network: keras.Layer, outputs: Outputs, signature: Signature, strategy: tf.distribute.Strategy
    ) -> None:
        self.stages: tuple[Stage, ...] = ()
        self._network, self._outputs, self._signature = network, outputs, signature
        # Each worker of several predicts by itself, so that one may do so without the others.
        self._strategy = strategy if is_distributed(strategy) and not spans_workers(strategy) else None
        self.layer_settings = SettingsWatcher(
            lambda: [*layers_of(network, keras.Layer), *outputs.likelihoods.values()]
        )
        self.stage_settings = SettingsWatcher(lambda: [self, *self.stages])
        self._compiled = Compiled()
        self._kept: tuple[Any, Prepared | None] = (None, None)  # Replaced whole, so threads may share it.

    def answer(self, request: Request, x: Any, seed: tf.Tensor) -> Any:
        """The result for one batch of tensors, eagerly or inside the caller's graph."""
        if not tf.executing_eagerly():
            return self._finish(request, x, self._draws(request, x).run(x, seed))
        for stage in self.stages if request.result == "summary" else ():
            stage.check_inputs(x)
        strategy, shape = self._strategy, tf.nest.flatten(x)[0].shape
        if shape[0] == 1 and len(shape) > 3 and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1":
            return slice_rows(self._on_one_device(request, doubled(x), seed), slice(1))
        stays_here = request.result == "validation" or is_recording() or self._needs_float64(request, x)
        if strategy is None or stays_here or shape[0] < strategy.num_replicas_in_sync:
            return self._on_one_device(request, x, seed)
        shared = self._compiled.get(
            request,
            self._versions(request),
            lambda: on_replicas(strategy, lambda *a: self.answer(request, *a)),
        )
        return next(shared(tf.data.Dataset.from_tensors(x), seed))

    def _needs_float64(self, request: Request, x: Any) -> bool:
        """A TPU has none."""
        has_origin = request.result == "summary" and any(
            o.has_origin for o in self._outputs.likelihoods.values()
        )
        return has_origin or any(part.dtype == tf.float64 for part in tf.nest.flatten(x))

    def predictives(self, drawn: dict[str, Drawn], *, staged: bool = True) -> dict[str, Predictive]:
        """Each output's predictive, adjusted by its stages. It is of the target less any origin."""
        found = {}
        for name, (parameters, mask, measured) in drawn.items():
            predictive = Predictive(self._outputs.likelihoods[name], parameters, mask=mask)
            if measured and _BLUR in measured:
                predictive = blurred(predictive, *tf.split(measured[_BLUR][:, None], 2, -1))
            for stage in self.stages_of(name) if staged else ():
                predictive = stage.adjust_by(predictive, (measured or {}).get(type(stage).__name__))
            found[name] = predictive
        return found

    def servable(self, spec: Any, request: Request, seed: int) -> Servable:
        """The answer for one fixed seed, for an export."""
        tensors = self._signature.tensors
        like = tf.function(tensors, autograph=False).get_concrete_function(spec).structured_outputs
        draws = self._draws(request, like)

        def serve(inputs: Any, prepared: Prepared | None, runner: Runner) -> Any:
            x = tensors(inputs)
            return self._finish(request, x, draws.run(x, tf.constant(seed, tf.int64), prepared, runner))

        def prepare() -> Prepared:
            return draws.prepare(tf.constant(seed, tf.int64))

        return Servable(spec, serve, prepare if any(draws.reused) else None, draws.drawn_bytes())

    def stages_of(self, name: str) -> list[Stage]:
        return [stage for stage in self.stages if (stage.output or "") == name]

    def _versions(self, request: Request) -> tuple[int, int]:
        has_stages = request.result == "summary" or bool(self._hidden_layers(request))
        return self.layer_settings.version(), has_stages and self.stage_settings.version()

    def _hidden_layers(self, request: Request) -> tuple[int, ...]:
        """The places of those that the stages read."""
        stages = () if request.result in ("features", "hidden") else self.stages
        return tuple(sorted({place for stage in stages for place in stage.hidden_layers}))

    def _reads_features(self, request: Request) -> bool:
        is_wanted = request.result == "summary" and any(stage.reads_features for stage in self.stages)
        return is_wanted or request.result == "features"

    def _draws(self, request: Request, like: Any) -> Draws:
        reads_features, wanted = self._reads_features(request), self._hidden_layers(request)
        places = itertools.count()  # They run on through an ensemble's networks.

        def read(network: keras.Layer, returned: Any, draw: Draw) -> Tensors:
            found = self._outputs.read_draw(returned, draw)
            if reads_features:
                found[_FEATURES] = features_in(draw)
            for hidden, place in zip(draw.hidden, places, strict=False):
                if place in wanted or request.result == "hidden":
                    found[f"{_HIDDEN}{place}"] = pooled(*hidden)
            if draw.blur is not None:
                found[_BLUR] = draw.blur
            for name, rows in draw.flags:
                found[_FLAG + name] = found.get(_FLAG + name, False) | rows
            if request.result == "validation":
                found["added"] = tf.fill([rows_in(found)], added_loss(network))
            return found

        networks = networks_of(self._network)
        records = reads_features or wanted or request.result == "hidden"
        with recording(networks) if records else contextlib.nullcontext():
            return Draws(networks, like, read, request.samples, dropout=request.dropout)

    def _measured(self, drawn: dict[str, Drawn], hidden: dict[int, tf.Tensor]) -> dict[str, Drawn]:
        found = {}
        for name in drawn:
            measured = {
                type(stage).__name__: stage.measure([hidden[i] for i in stage.hidden_layers])
                for stage in self.stages_of(name)
                if stage.hidden_layers
            }
            found[name] = drawn[name]._replace(measured=(drawn[name].measured or {}) | measured)
        return found

    def _finish(self, request: Request, x: Any, found: list[Tensors]) -> Any:
        features = [tf.reduce_mean(one[_FEATURES], 1) for one in found if _FEATURES in one]
        if request.result == "features":
            return features
        drawn = self._outputs.assemble(found)
        if _BLUR in found[0]:
            drawn = {
                name: one._replace(measured={_BLUR: found[0][_BLUR][:, 0]}) for name, one in drawn.items()
            }
        hidden = {
            int(key.removeprefix(_HIDDEN)): tf.reduce_mean(values, 1)
            for one in found
            for key, values in one.items()
            if key.startswith(_HIDDEN)
        }
        if request.result == "hidden":
            return drawn, hidden
        drawn = self._measured(drawn, hidden) if hidden else drawn
        if request.result == "validation":
            return drawn, tf.add_n([tf.reduce_mean(one["added"], 1) for one in found]) / len(found)
        if request.result == "draws":
            return drawn
        summary: dict[str, Any]
        flagged, summary = {}, {}
        for key in sorted({key for one in found for key in one if key.startswith(_FLAG)}):
            flags = tf.concat([one[key] for one in found if key in one], 1)
            flagged[key.removeprefix(_FLAG)] = tf.reduce_any(flags, 1)
        for name, predictive in self.predictives(drawn).items():
            predictive = predictive.with_origin(self._outputs.likelihoods[name].origin)
            own = predictive.summary()
            for stage in self.stages_of(name):
                own |= stage.outputs_for(predictive, features if stage.reads_features else x)
                if UNREADABLE in flagged:
                    own |= _overruled(own, stage.if_unreadable, flagged[UNREADABLE])
            if request.level:
                with contextlib.suppress(NotImplementedError):  # A user's own distribution may have no CDF.
                    own["lower"], own["upper"] = predictive.interval(request.level)
            summary |= {output_key(name, key): value for key, value in own.items()}
        floats = [value for value in tf.nest.flatten(x) if value.dtype.is_floating]
        return _mask_invalid_rows(summary | flagged, [self._signature.is_usable(value) for value in floats])

    def _on_one_device(self, request: Request, x: Any, seed: tf.Tensor) -> Any:
        like, versions = self._signature.spec_for(x), self._versions(request)
        key = (
            request.samples,
            request.dropout,
            request.result == "validation",
            self._reads_features(request),
            request.result == "hidden" or self._hidden_layers(request),
            *tf.nest.flatten(like),
        )

        def trace() -> Draws:
            if not all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(like)):
                # Keras cannot check a size that the trace leaves free, so it sees the real one first.
                trial_draw(networks_of(self._network)[0], slice_rows(x, slice(1)))
            return self._draws(request, like)

        draws = self._compiled.get(("draws", key), versions[0], trace)
        # A tape must see the weights being drawn, or its gradients would miss them.
        keeps = only_cpus() and not is_recording()
        prepared = self._prepared(draws, key, seed) if keeps else None
        is_alone = keeps and not request.jit_compile and len(tf.nest.flatten(x)[0]) == 1
        runner = ONE_ROW if is_alone and draws.suit_one_row else LOOP

        def function(x: Any, seed: tf.Tensor, prepared: Prepared | None) -> Any:
            return self._finish(request, x, draws.run(x, seed, prepared, runner))

        return self._compiled.get(
            (request, key, prepared is None, runner),
            versions,
            lambda: _concrete(function, like, _SEED, prepared, jit_compile=request.jit_compile),
        )(x, seed, prepared)

    def _prepared(self, draws: Draws, key: Any, seed: tf.Tensor) -> Prepared | None:
        if not any(draws.reused):
            return None
        weights = self._compiled.get(("fingerprint", key), draws, lambda: _concrete(draws.fingerprint))()
        wanted, kept = (draws, seed.numpy(), weights.numpy().tobytes()), self._kept
        if kept[0] != wanted:
            kept = self._kept = (None, None)  # The old draws are freed before the new ones are made.
            prepare = self._compiled.get(("prepare", key), draws, lambda: _concrete(draws.prepare, _SEED))
            kept = self._kept = (wanted, prepare(seed))
        return kept[1]


def _concrete(function: Callable[..., Any], *arguments: Any, jit_compile: bool = False) -> Any:
    traced = tf.function(function, autograph=False, jit_compile=jit_compile).get_concrete_function(*arguments)
    return direct_call(traced)


def _overruled(
    outputs: dict[str, tf.Tensor], values: dict[str, Any], rows: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Those of the outputs that have one of the `values`, with it in these rows."""
    return {
        name: tf.where(rows, tf.constant(value, outputs[name].dtype), outputs[name])
        for name, value in values.items()
        if name in outputs
    }


def _mask_invalid_rows(outputs: dict[str, tf.Tensor], usable: list[tf.Tensor]) -> dict[str, tf.Tensor]:
    """Marks the rows whose inputs are not all `usable`: NaN, or -1 and False where NaN does not exist.

    A NaN cannot be left to spread by itself: a ReLU or a max-pool may turn it into a confident answer.
    """
    if not usable:
        return outputs
    good = tf.reduce_all([tf.reduce_all(u, list(range(1, len(u.shape)))) for u in usable], 0)

    def masked(value: tf.Tensor) -> tf.Tensor:
        filler = float("nan") if value.dtype.is_floating else -1 if value.dtype.is_integer else False
        rows = tf.reshape(good, [-1] + [1] * (len(value.shape) - 1))
        return tf.where(rows, value, tf.constant(filler, value.dtype))

    return {name: masked(value) for name, value in outputs.items()}
