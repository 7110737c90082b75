"""What was fitted after training records the model that it came from, and is refused once that has changed.

This holds for a GP head's posterior, a noise that was set from residuals, and every stage.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import direct_call, layers_of
from bayesian_layers._draws.stock_layers import own_layers
from bayesian_layers.layers.base import FeatureLayer, Layer, PosteriorLayer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric
from bayesian_layers.model.compiled import Compiled
from bayesian_layers.model.drawing import draws_made
from bayesian_layers.model.predictor import Predictor, Request
from bayesian_layers.predictive import Stage

_SAMPLED_ENTRIES = 1024
_NOISE_SETTINGS = ("stochastic", "rate", "mean_field_factor", "prediction")
_CHANGES = {
    "weights": "the weights have changed",
    "noise": "the layers' noise has been changed, as by `set_stochastic`,",
    "recalibration": "a recalibration has been attached, changed or removed",
}


class Stamp(NamedTuple):
    """The state of a model. It is saved with a stage, so how its digests are made is part of the format."""

    weights: str
    noise: str
    recalibration: str
    seed: int | None
    samples: int
    dropout: bool


@dataclasses.dataclass
class Hashes:
    """A hash of each of a model's weights, at one moment."""

    by_id: dict[int, int]

    def of(self, variables: Iterable[keras.Variable]) -> int:
        """Of several: the same in any order, and odd, so never 0."""
        total = sum(self.by_id[key] for key in {id(variable) for variable in variables} & self.by_id.keys())
        return total % 2**63 | 1


class Stamps:
    """Takes one model's stamps, and checks them."""

    def __init__(
        self, network: keras.Layer, likelihoods: dict[str, Likelihood], predictor: Predictor
    ) -> None:
        self._network, self._likelihoods, self._predictor = network, likelihoods, predictor
        self._compiled = Compiled()
        self._by_hand: dict[int, Stamp] = {}  # Of the attached stages that carry none, by their `id`.
        self._passed: Any = None  # All that the latest check of the stages rested on.
        self.noises: dict[str, list[int]] = {}  # By output: the hashes of the network, and of its noise.

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self._compiled.get(key, self._predictor.layer_settings.version(), make)

    # The weights.

    def hashes(self) -> Hashes:
        variables, read = self._once("hashes", self._hashing)
        return Hashes(dict(zip(map(id, variables), read().numpy().tolist(), strict=False)))

    def _hashing(self) -> tuple[list[keras.Variable], Any]:
        network, posteriors = self._network, layers_of(self._network, PosteriorLayer)
        weights = _deciding(network) + [v for one in self._likelihoods.values() for v in one.weights]
        stored = [layer.fingerprint for layer in posteriors]
        # A posterior's matrices are large, and change as a whole.
        sampled = {id(variable) for layer in posteriors for variable in layer.posterior_weights()}

        def read() -> tf.Tensor:
            entries = (tf.reshape(_sample_of(v) if id(v) in sampled else v, [1, -1]) for v in weights)
            found = tf.bitcast(
                tf.concat([*map(tf.fingerprint, entries), tf.zeros([0, 8], tf.uint8)], 0), tf.int64
            )
            return tf.concat([found, *(tf.reshape(one, [1]) for one in stored), tf.zeros([1], tf.int64)], 0)

        return weights + stored, direct_call(tf.function(read, autograph=False).get_concrete_function())

    def below_posterior(self, hashes: Hashes, place: int) -> int:
        """Of the weights that one network's GP posteriors come from."""
        return hashes.of(self._once(("below", place), lambda: _below_posterior(self._member(place))))

    def of_features(self, hashes: Hashes, place: int) -> int:
        """Of those weights, but the GP layers' own and the ones that only follow from others."""
        network = self._member(place)
        own = [v for layer in layers_of(network, PosteriorLayer) for v in layer.trainable_weights]
        own += [v for layer in layers_of(network, Layer) for v in layer.derived_weights()]
        return hashes.of(_without(_below_posterior(network), own))

    def _member(self, place: int) -> keras.Layer:
        return networks_of(self._network)[place]

    # What is fitted by `fit_posterior`.

    def is_current(self, hashes: Hashes, place: int, layer: PosteriorLayer) -> bool:
        stored = hashes.by_id[id(layer.fingerprint)]
        if not stored or stored == self.below_posterior(hashes, place):
            return bool(stored)
        network = self._member(place)
        earlier = self._once(
            ("earlier", place), lambda: tf.function(lambda: _hash_until_0_2(network), autograph=False)
        )
        return stored == earlier().numpy()

    def _noise_stamp(self, hashes: Hashes, name: str) -> list[int]:
        network = self._once("below", lambda: _below_posterior(self._network))
        return [hashes.of(network), hashes.of(self._likelihoods[name].weights)]

    def stamp_noise(self, name: str) -> None:
        self.noises[name] = self._noise_stamp(self.hashes(), name)

    def is_noise_stale(self, hashes: Hashes, name: str) -> bool:
        """A noise that changed together with the network, by training or loading, belongs to it."""
        if name not in self.noises:
            return False
        (network, noise), (then_network, then_noise) = self._noise_stamp(hashes, name), self.noises[name]
        return network != then_network and noise == then_noise

    # The stages.

    def now(self, output: str, seed: int | None, draws: Request, hashes: Hashes) -> Stamp:
        likelihood = self._likelihoods[output]
        scaling = likelihood.get_scaling() if isinstance(likelihood, Numeric) else {}
        scaling = {
            k: np.unique(v).tolist() for k, v in scaling.items() if (v != likelihood.no_scaling[k]).any()
        }
        weights = hashes.of([*self._once("deciding", lambda: _deciding(self._network)), *likelihood.weights])
        noise = self._once("noise", lambda: _noise_settings(self._network))
        adjusting = [stage for stage in self._predictor.stages_of(output) if stage.adjusts]
        recalibration = self._compiled.get(
            ("recalibration", output),
            self._predictor.stage_settings.version(),
            lambda: digest([[type(stage).__name__, stage.get_config()] for stage in adjusting]),
        )
        return Stamp(digest([weights, scaling]), noise, recalibration, seed, draws.samples, draws.dropout)

    def of_stage(self, stage: Stage) -> Stamp | None:
        return stage.stamp or self._by_hand.get(id(stage))

    def take_in(self, stage: Stage, stamp: Callable[[], Stamp]) -> None:
        """Gives a stage that was made by hand the stamp of this moment. It may serve other models too."""
        self._by_hand = {
            id(s): self._by_hand[id(s)] for s in self._predictor.stages if id(s) in self._by_hand
        }
        if stage.stamp is None and stage.depends_on:
            self._by_hand[id(stage)] = stamp()

    def get_state(self) -> dict[str, Any]:
        stamps = [self.of_stage(stage) for stage in self._predictor.stages]
        return {
            "stages": [stamp and stamp._asdict() for stamp in stamps],
            "noises": list(map(list, self.noises.items())),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for stage, stamp in zip(self._predictor.stages, state["stages"], strict=True):
            stage.stamp = stamp and Stamp(**stamp)
        self.noises = {name: list(hashes) for name, hashes in state["noises"]}

    def _same_draws(self, then: Stamp, now: Stamp) -> bool:
        settings = [(stamp.seed, stamp.samples, stamp.dropout) for stamp in (then, now)]
        if settings[0] == settings[1]:
            return True
        return draws_made(self._network, *settings[0]) == draws_made(self._network, *settings[1])

    def require_stages(
        self, stages: Sequence[Stage], seed: int | None, draws: Request, hashes: Callable[[], Hashes]
    ) -> None:
        stamped = [(stage, then) for stage in stages if stage.depends_on and (then := self.of_stage(stage))]
        if not stamped:
            return
        versions = self._predictor.layer_settings.version(), self._predictor.stage_settings.version()
        if (state := (stamped, seed, draws, hashes(), versions)) == self._passed:
            return
        for stage, then in stamped:
            name, now = type(stage).__name__, self.now(stage.output or "", seed, draws, hashes())
            for part in stage.depends_on:
                if part in _CHANGES and getattr(then, part) != getattr(now, part):
                    raise ValueError(
                        f"The stage {name} is stale: {_CHANGES[part]} since it was fitted. Fit it again with "
                        f"{stage.fitted_by}, or remove it with `model.detach()`."
                    )
            if "draws" in stage.depends_on and not self._same_draws(then, now):
                raise ValueError(
                    f"The stage {name} holds only for the draws that it was fitted on: seed={then.seed} and "
                    f"samples={then.samples}. Received: seed={now.seed} and samples={now.samples}. Use the "
                    f"former, or set the model's and fit it again with {stage.fitted_by}."
                )
        self._passed = state


def digest(values: Any) -> str:
    text = json.dumps(_no_modules(values), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _no_modules(config: Any) -> Any:
    """A class may move to another module, and its stamp must stay."""
    if isinstance(config, dict):
        return {key: _no_modules(value) for key, value in config.items() if key != "module"}
    return list(map(_no_modules, config)) if isinstance(config, list | tuple) else config


def _without(variables: Iterable[keras.Variable], others: Iterable[keras.Variable]) -> list[keras.Variable]:
    ignored = {id(variable) for variable in others}
    return [variable for variable in variables if id(variable) not in ignored]


def _deciding(network: keras.Layer) -> list[keras.Variable]:
    """The weights that bear on the answers. A head keeps its stamps when it is put on a frozen backbone."""
    ignored = [layer.known_examples for layer in layers_of(network, VariationalLayer)]
    fronts = [layer for layer in layers_of(network, FeatureLayer) if layer.is_frozen_backbone]
    weights = _without(
        network.weights, ignored + [variable for layer in fronts for variable in layer.weights]
    )
    return [v for v in weights if ("float" in v.dtype or v.dtype == "int8") and math.prod(v.shape)]


def _below_posterior(network: keras.Layer) -> list[keras.Variable]:
    posteriors = [v for layer in layers_of(network, PosteriorLayer) for v in layer.posterior_weights()]
    return _without(_deciding(network), posteriors)


def _noise_settings(network: keras.Layer) -> str:
    layers = [layer for layer in own_layers(network) if isinstance(layer, Layer)]
    settings = [
        (name, getattr(one, name)) for one in layers for name in _NOISE_SETTINGS if hasattr(one, name)
    ]
    return digest(sorted(f"{name}={value}" for name, value in settings if value is not True))


def _sample_of(variable: keras.Variable) -> tf.Tensor:
    stride = (math.prod(variable.shape) // _SAMPLED_ENTRIES) | 1
    return tf.reshape(variable, [-1])[::stride]


def _hash_until_0_2(network: keras.Layer) -> tf.Tensor:
    """What a GP head in a file of 0.1 or 0.2 is stamped with. It reads only some entries of each weight."""
    floats = [variable for variable in _below_posterior(network) if "float" in variable.dtype]
    entries = [tf.zeros([0]), *(tf.cast(_sample_of(variable), tf.float32) for variable in floats)]
    places = np.concatenate([np.arange(1, part.shape[0] + 1, dtype=np.int64) for part in entries])
    return 2 * tf.reduce_sum(tf.cast(tf.bitcast(tf.concat(entries, 0), tf.int32), tf.int64) * places) + 1
