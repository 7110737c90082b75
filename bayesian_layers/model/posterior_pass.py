"""The pass over the data that follows training, for what no optimizer fits."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import on_replicas
from bayesian_layers._draws.noise import Draw
from bayesian_layers._draws.sampling import Draws, trial_draw
from bayesian_layers._inputs.batch import Batch, pieces, rows_in, slice_rows
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import NO_ROWS, Data
from bayesian_layers.layers.base import Layer, PosteriorBatch, PosteriorLayer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.layers.seen_data import SeenData, hashes_of
from bayesian_layers.model import noise
from bayesian_layers.model.compiled import Compiled
from bayesian_layers.model.gathered import gathered
from bayesian_layers.model.outputs import SINGLE, Outputs, output_mask
from bayesian_layers.model.predictor import Predictor, Request
from bayesian_layers.model.stamps import Hashes, Stamps
from bayesian_layers.predictive import Predictive

_LEAST_SHARE = 0.5  # Of a posterior's rows, from which a later `fit` may make it anew.


class Rows(NamedTuple):
    """Data for a pass. `steps` is how many of its batches `fit` was told to take."""

    data: Data
    batch_size: int
    steps: int | None = None


class _Earlier(NamedTuple):
    """A layer's posterior as a `fit` found it.

    Attributes:
        features: the hash of the weights below it; None if the posterior did not belong to them.
        rows: how many it rests on.
    """

    weights: list[np.ndarray]
    features: int | None
    rows: int


class PosteriorPass:
    """Fits what no optimizer does: each `PosteriorLayer`, and the size of a regression's noise."""

    def __init__(
        self,
        network: keras.Layer,
        reader: Reader,
        outputs: Outputs,
        predictor: Predictor,
        stamps: Stamps,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self._network, self._reader, self._outputs, self._predictor = network, reader, outputs, predictor
        self._stamps, self._strategy, self._compiled = stamps, strategy, Compiled()

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self._compiled.get(key, self._predictor.layer_settings.version(), make)

    @property
    def layers(self) -> list[tuple[int, PosteriorLayer]]:
        """Each `PosteriorLayer`, with the place of its network in the ensemble."""

        def find() -> list[tuple[int, PosteriorLayer]]:
            networks = enumerate(networks_of(self._network))
            return [(place, layer) for place, one in networks for layer in layers_of(one, PosteriorLayer)]

        return self._once("layers", find)

    def require_current(self, hashes: Callable[[], Hashes], *, with_noise: bool = True) -> None:
        for place, layer in self.layers:
            if not self._stamps.is_current(hashes(), place, layer):
                had_one = layer.seen_data.parts or layer.fingerprint.numpy()
                state = "is stale: the weights have changed since it was made" if had_one else "is missing"
                raise ValueError(
                    f"The posterior of layer '{layer.name}' {state}. Call `model.fit_posterior(x, y)` with "
                    "all the training data. A `fit` on only a few rows takes all of them as "
                    "`posterior_data=`."
                )
        for name, likelihood in self._outputs.likelihoods.items() if with_noise else ():
            if likelihood.built and likelihood.is_unfitted():
                raise ValueError(
                    "The size of the noise has not been learned, so there is no variance to predict. Call "
                    "`model.fit_posterior(x, y)`, best on rows that the network did not train on, or give "
                    "it: `bl.likelihoods.Gaussian(scale)`."
                )
            if name in self._stamps.noises and self._stamps.is_noise_stale(hashes(), name):
                raise ValueError(
                    "The size of the noise is stale: the weights have changed since it was set from their "
                    "errors. Call `model.fit_posterior(x, y)` again."
                )

    def set_aside(self) -> dict[int, _Earlier]:
        """Clears the posteriors for a `fit`, in which the layers give their mean. Returns what they were."""
        earlier, hashes = {}, self._stamps.hashes() if self.layers else None
        for place, layer in self.layers:
            # A file of 0.2 or before has no record of the rows, but has N.
            counted = getattr(layer, "known_examples", 0) if layer.fingerprint.numpy() else 0
            rows = layer.seen_data.rows or int(np.asarray(counted))
            is_current = (
                hashes is not None and layer.can_update and self._stamps.is_current(hashes, place, layer)
            )
            weights = [variable.numpy() for variable in layer.posterior_weights()] if is_current else []
            features = self._stamps.of_features(hashes, place) if hashes and is_current else None
            earlier[id(layer)] = _Earlier(weights, features, rows)
            layer.clear_posterior()
            layer.fingerprint.assign(0)
        return earlier

    def run(
        self,
        rows: Rows,
        draws: Request,
        *,
        earlier: dict[int, _Earlier] | None = None,
        untrained: Iterable[str] = (),
    ) -> None:
        """Reads all the rows. Of data that may be endless it reads N rows, or else its steps.

        Args:
            draws: how to predict, for the errors from which a noise is set.
            earlier: what `set_aside` returned, if the data is only that of one `fit` among others.
            untrained: the outputs whose noise the training has passed over.
        """
        data, batch_size, steps = rows
        for layer in layers_of(self._network, Layer):
            layer.refresh()
        stale = self._noises_to_set(untrained) if len(data.first) > 1 else []
        if not self.layers and not stale:
            return
        limit = self._limit(data, steps) if data.may_be_endless(steps) else None
        data = data.rereadable(limit) if limit else data
        is_only_output = SINGLE in self._outputs.likelihoods
        layer_fits_noise = is_only_output and not earlier and any(one.fits_noise for _, one in self.layers)
        for name in () if layer_fits_noise else stale:
            pairs = self._predicted(_first_rows(data.batches(batch_size), limit), draws, name)
            self._outputs.likelihoods[name].fit_noise(noise.mean_square_error(pairs))
        with self._kept_on_failure():
            made = self._fit_layers(data, batch_size, limit, earlier or {}) if self.layers else []
        hashes = self._stamps.hashes()
        for place, layer in made:
            layer.fingerprint.assign(self._stamps.below_posterior(hashes, place))
        for name in stale:
            self._stamps.stamp_noise(name)

    @contextlib.contextmanager
    def _kept_on_failure(self) -> Iterator[None]:
        """Rows that are refused leave each posterior as it was."""
        variables = [v for _, layer in self.layers for v in (layer.fingerprint, *layer.posterior_weights())]
        before, seen = [v.numpy() for v in variables], [layer.seen_data for _, layer in self.layers]
        try:
            yield
        except BaseException:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            for (_, layer), data in zip(self.layers, seen, strict=True):
                layer.seen_data = data
            raise

    def after_fit(
        self,
        training: Rows,
        validation: Rows | None,
        draws: Request,
        *,
        earlier: dict[int, _Earlier],
        untrained: Iterable[str],
    ) -> None:
        """`run` on the training rows. The noise is then set from the validation rows, if there are any."""
        if validation and any(layer.can_update for _, layer in self.layers):
            self.correct_noise(validation, draws)  # A precision depends on it.
            untrained = ()
        self.run(training, draws, earlier=earlier, untrained=untrained)
        if validation:
            self.correct_noise(validation, draws)
        self._stamps.noises.clear()  # A noise that was trained with the network is part of it.

    def correct_noise(self, rows: Rows, draws: Request) -> None:
        """Sets each learned noise from validation rows, on which the errors are those of new rows."""
        for name, likelihood in self._outputs.likelihoods.items():
            if likelihood.learns_noise:
                batches = itertools.islice(rows.data.batches(rows.batch_size), rows.steps)
                if (first := next(batches, None)) is not None:  # A generator may have been used up.
                    pairs = self._predicted(itertools.chain([first], batches), draws, name)
                    likelihood.scale_noise(noise.best_noise_factors(gathered(pairs)))
                    self._stamps.noises.pop(name, None)

    def _noises_to_set(self, untrained: Iterable[str]) -> list[str]:
        hashes = functools.cache(self._stamps.hashes)
        return [
            name
            for name, likelihood in self._outputs.likelihoods.items()
            if likelihood.is_unfitted()
            or (name in untrained and likelihood.trainable_weights)
            or (name in self._stamps.noises and self._stamps.is_noise_stale(hashes(), name))
        ]

    def _limit(self, data: Data, steps: int | None) -> int:
        given = max((one.num_examples or 0 for one in layers_of(self._network, VariationalLayer)), default=0)
        if not (limit := given or (steps or 0) * int(rows_in(data.first))):
            raise ValueError(
                "Expected a data set that ends, for the pass over it. Use `dataset.take(batches)`."
            )
        return limit

    def _predicted(
        self, batches: Iterable[Batch], draws: Request, name: str
    ) -> Iterator[tuple[Batch, Predictive]]:
        for whole in batches:
            for batch in pieces(whole, self._outputs.rows_at_once(whole.x, draws.samples)):
                drawn = self._predictor.answer(draws, batch.x, tf.constant(0, tf.int64))
                yield batch.for_output(name), self._predictor.predictives(drawn, staged=False)[name]

    def _fit_layers(
        self, data: Data, batch_size: int, limit: int | None, earlier: dict[int, _Earlier]
    ) -> list[tuple[int, PosteriorLayer]]:
        """Makes or extends each posterior, and returns the layers that then have one."""
        rows = hashes_of(batch.x for batch in _first_rows(data.batches(batch_size), limit))[:limit]
        hashes, made = self._stamps.hashes(), []
        for place, layer in self.layers:
            name = self._output_of(place, layer, data.first[0])
            run = self._once(id(layer), functools.partial(self._features, place, layer, name))
            batches = _PosteriorBatches(run, data.dataset(batch_size), limit)
            before, seen = earlier.get(id(layer), _Earlier([], None, 0)), layer.seen_data
            is_unmoved = before.features == self._stamps.of_features(hashes, place)
            repeated = seen.rows_among(rows) if seen.parts else before.rows * (len(rows) >= before.rows)
            layer.fingerprint.assign(0)
            if is_unmoved and repeated < before.rows:  # It holds rows that this data lacks.
                for variable, value in zip(layer.posterior_weights(), before.weights, strict=True):
                    variable.assign(value)
                new = max(1 - repeated / len(rows), 0)
                with layer.updating():  # Training has already moved the mean, so the targets are left out.
                    unlabelled = [b._replace(y=None, weight=b.weight * new) for b in batches]
                    layer.fit_posterior(unlabelled, self._outputs.likelihoods[name])
                layer.seen_data = seen.with_unknown(before.rows).including(rows)
            elif len(rows) >= _LEAST_SHARE * before.rows:
                layer.fit_posterior(batches, self._outputs.likelihoods[name])
                is_kept = layer.is_updating or (is_unmoved and seen.rows <= len(rows))
                layer.seen_data = (seen if is_kept else SeenData()).including(rows)
            else:  # Made from so few, it would forget the earlier rows.
                layer.seen_data = seen.with_unknown(before.rows)
                continue
            made.append((place, layer))
        return made

    def _output_of(self, place: int, layer: PosteriorLayer, x: Any) -> str:
        """The name of the output whose likelihood the layer's posterior rests on."""
        if SINGLE in self._outputs.likelihoods:
            return SINGLE
        returned, draw = trial_draw(networks_of(self._network)[place], slice_rows(x, slice(1)))
        for name, output in self._outputs.by_name(returned).items():
            if (gaussian := self._outputs.gaussian_of(name, output, draw)) and gaussian.layer is layer:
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


def _first_rows(batches: Iterable[Batch], rows: int | None) -> Iterator[Batch]:
    """The batches, until that many rows have come."""
    left = rows or math.inf
    for batch in batches:
        yield batch
        if (left := left - int(batch.rows)) <= 0:
            return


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
