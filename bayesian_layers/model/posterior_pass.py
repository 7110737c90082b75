"""The pass over the training data that follows training, and the check that its results are still current."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import on_replicas
from bayesian_layers._draws.noise import Draw
from bayesian_layers._draws.sampling import Draws, trial_draw
from bayesian_layers._inputs.batch import pieces, rows_in, slice_rows
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import NO_ROWS, Data
from bayesian_layers._inputs.weights import spread
from bayesian_layers.layers.base import FeatureLayer, Layer, PosteriorBatch, PosteriorLayer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.model.compiled import Compiled
from bayesian_layers.model.outputs import SINGLE, Outputs, output_mask
from bayesian_layers.model.predictor import Predictor, Request

FINGERPRINT_ENTRIES = 1024  # Read from each tensor, evenly spaced, so that the check is cheap at any size.


class PosteriorPass:
    """Fits what no optimizer does: each `PosteriorLayer`, and a likelihood's noise that was never learned."""

    def __init__(
        self,
        network: keras.Layer,
        reader: Reader,
        outputs: Outputs,
        predictor: Predictor,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self._network, self._reader, self._outputs, self._predictor = network, reader, outputs, predictor
        self._strategy, self._compiled = strategy, Compiled()

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self._compiled.get(key, self._predictor.layer_settings.version(), make)

    @property
    def layers(self) -> list[tuple[int, PosteriorLayer]]:
        """Each `PosteriorLayer`, with the place of its network in the ensemble."""

        def find() -> list[tuple[int, PosteriorLayer]]:
            networks = enumerate(networks_of(self._network))
            return [(place, layer) for place, one in networks for layer in layers_of(one, PosteriorLayer)]

        return self._once("layers", find)

    def clear(self) -> None:
        for _, layer in self.layers:
            layer.clear_posterior()
            layer.fingerprint.assign(0)

    def run(self, data: Data, batch_size: int, samples: int, steps: int | None = None) -> None:
        """Reads all of `data`. Of data that may be endless it reads N rows, or else `steps` batches."""
        for layer in layers_of(self._network, Layer):
            layer.refresh()
        limit = None
        if data.may_be_endless(steps):
            if not self.layers:
                return
            given = max(
                (one.num_examples or 0 for one in layers_of(self._network, VariationalLayer)), default=0
            )
            if not (limit := given or (steps or 0) * int(rows_in(data.first))):
                raise ValueError(
                    "Expected a data set that ends, for the pass over it. Use `dataset.take(batches)`."
                )
            data = data.rereadable(limit)
        for name, likelihood in self._outputs.likelihoods.items():
            if likelihood.is_unfitted() and len(data.first) > 1:
                likelihood.fit_noise(self._mean_square_error(name, data, batch_size, limit, samples))
        for place, layer in self.layers:
            name = self._output_of(place, layer, data.first[0])
            run = self._once(id(layer), functools.partial(self._features, place, layer, name))
            layer.fingerprint.assign(0)
            layer.fit_posterior(
                _PosteriorBatches(run, data.dataset(batch_size), limit), self._outputs.likelihoods[name]
            )
        for place, layer in self.layers:
            layer.fingerprint.assign(self._fingerprints(place)[0])

    def require_current(self) -> None:
        for place in {place for place, _ in self.layers}:
            present, *stamps = self._fingerprints(place).numpy()
            for layer, stored in zip((one for i, one in self.layers if i == place), stamps, strict=True):
                if stored != present:
                    state = "is stale: the weights have changed since it was made" if stored else "is missing"
                    raise ValueError(
                        f"The posterior of layer '{layer.name}' {state}. Call `model.fit_posterior(x, y)` "
                        "with the training data."
                    )

    def _mean_square_error(self, name: str, data: Data, size: int, limit: int | None, samples: int) -> Any:
        sums, left = 0.0, limit or math.inf
        rows = self._outputs.rows_at_once(data.first[0], samples)
        for batch in (piece for whole in data.batches(size) for piece in pieces(whole, rows)):
            drawn = self._predictor.answer(Request("draws", samples), batch.x, tf.constant(0, tf.int64))
            predictive, own = self._predictor.predictives(drawn, staged=False)[name], batch.for_output(name)
            errors = predictive.likelihood.targets(own.y, predictive.mean.shape) - predictive.mean
            weight = spread(own.masked_weight(predictive.mask), len(errors.shape)) * tf.ones_like(errors)
            terms = np.stack([tf.math.multiply_no_nan(errors**2, weight), weight]).astype(np.float64)
            sums += terms.reshape(2, -1, errors.shape[-1]).sum(1)
            if (left := left - len(errors)) <= 0:
                break
        squares, weights = np.asarray(sums)
        if not weights.all():
            raise ValueError("Expected some targets with a weight above zero, to set the noise from.")
        return squares / weights

    def _output_of(self, place: int, layer: PosteriorLayer, x: Any) -> str:
        """The name of the output whose likelihood the layer's posterior rests on."""
        if SINGLE in self._outputs.likelihoods:
            return SINGLE
        returned, draw = trial_draw(networks_of(self._network)[place], slice_rows(x, slice(1)))
        for name, output in self._outputs.by_name(returned).items():
            if (gaussian := draw.gaussian_of(output)) and gaussian.layer is layer:
                return name
        raise ValueError(f"Expected '{layer.name}' to be the last layer of one of the network's outputs.")

    def _features(self, place: int, layer: PosteriorLayer, name: str) -> Callable[..., Iterator[Any]]:
        def read(network: keras.Layer, returned: Any, draw: Draw) -> dict[str, tf.Tensor]:
            mask = output_mask(self._outputs.by_name(returned)[name])
            found = {"inputs": tf.identity(draw.layer_inputs[id(layer)])}
            return found if mask is None else found | {"mask": mask}

        def features(element: Any) -> tuple[Any, ...]:
            batch, network = self._reader.batch(element).for_output(name), networks_of(self._network)[place]
            draws = Draws([network], batch.x, read, 1, first=place, noise_free=True)
            (found,) = draws.run(batch.x, tf.constant(0, tf.int64))
            weight = batch.masked_weight(found["mask"][:, 0] if "mask" in found else None)
            return found["inputs"], batch.y, weight

        return on_replicas(self._strategy, features)

    def _fingerprints(self, place: int) -> tf.Tensor:
        """One network's present one, then each of its layers' stored ones. Every prediction pays for this."""

        def read() -> tf.Tensor:
            network = networks_of(self._network)[place]
            stored = [tf.convert_to_tensor(layer.fingerprint) for layer in layers_of(network, PosteriorLayer)]
            return tf.stack([_hash_weights(network), *stored])

        return self._once(
            ("hash", place), lambda: tf.function(read, autograph=False).get_concrete_function()
        )()


def _hash_weights(network: keras.Layer) -> tf.Tensor:
    """Whole-number arithmetic on the weights' bits: the same on any machine, and never 0."""
    ignored = {id(v) for layer in layers_of(network, PosteriorLayer) for v in layer.posterior_weights()}
    ignored |= {id(layer.known_examples) for layer in layers_of(network, VariationalLayer)}
    ignored |= {
        id(v) for one in layers_of(network, FeatureLayer) if not one.trainable_weights for v in one.weights
    }
    entries = [tf.zeros([0])]
    for variable in network.weights:
        size = math.prod(variable.shape)
        if id(variable) not in ignored and "float" in variable.dtype and size:
            flat, stride = tf.reshape(variable, [-1]), (size // FINGERPRINT_ENTRIES) | 1
            entries.append(tf.cast(flat[::stride] if stride > 1 else flat, tf.float32))
    places = np.concatenate([np.arange(1, part.shape[0] + 1, dtype=np.int64) for part in entries])
    return 2 * tf.reduce_sum(tf.cast(tf.bitcast(tf.concat(entries, 0), tf.int32), tf.int64) * places) + 1


@dataclasses.dataclass
class _PosteriorBatches:
    """A layer's `PosteriorBatch`, batch by batch. It can be read again."""

    run: Callable[..., Iterator[Any]]
    dataset: tf.data.Dataset
    limit: int | None

    def __iter__(self) -> Iterator[PosteriorBatch]:
        left, inputs = self.limit, None
        with as_value_errors():
            for batch in self.run(self.dataset):
                inputs, y, weight = slice_rows(batch, slice(left))
                draws, flat = inputs.shape[1], tf.reshape(inputs, [-1, *inputs.shape[2:]])
                y = None if y is None else tf.repeat(y, draws, 0)
                yield PosteriorBatch(
                    flat, y, tf.repeat(_by_position(weight, len(flat.shape) - 1) / draws, draws, 0)
                )
                if left is not None and (left := left - inputs.shape[0]) <= 0:
                    return
        if inputs is None:
            raise ValueError(NO_ROWS)


def _by_position(weight: tf.Tensor, axes: int) -> tf.Tensor:
    if len(weight.shape) <= axes:
        return weight
    if np.ptp(weight, axis=tuple(range(axes, len(weight.shape)))).any():
        raise ValueError(
            "Expected one weight for all of a GP layer's outputs, which share their variance, and so targets "
            "that are missing together or not at all. Give each target an output and a GP layer of its own."
        )
    return weight[(..., *[0] * (len(weight.shape) - axes))]
