"""A table whose strings have been looked up once, and the two ends of a network for it."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from bayesian_layers._progress import progress
from bayesian_layers.data import ArrayRows, Dataset, Rows
from bayesian_layers.data.rounding import rounded_ranges
from bayesian_layers.data.rows import take_rows
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.positive import LogLinked
from bayesian_layers.tabular.beyond_range import LARGEST_GUESS, BeyondRange
from bayesian_layers.tabular.binning import describe_categories, describe_number
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.tabular.embeddings import CategoryEmbeddings, PiecewiseEncoder
from bayesian_layers.training.class_shares import prior_logits
from bayesian_layers.training.networks import new_inputs, offset_by_exposure

_MOST_ONE_HOT = 48  # A column with more values gets embeddings.
_MOST_RAMPS = 640  # Of all columns together. The first layer's cost grows with them.
_DESCRIBED_ROWS = 100_000
_CODED_AT_ONCE = 8192
_VANISHING = 1e30  # A feature that is divided by it is 0.
_LEAST_GUESS = 1.3  # Far rows then have more than the targets' variance.
_UNEVEN, _MOST_LOGIT_GUESS = 0.5, 0.5  # In logits: 27 rows to 73; what raises a rare class by half.
_CODING = ("cycles", "vocabularies", "latest", "time", "fills")
_CYCLE_DECIMALS = 3  # Equal points of a cycle differ in their last bits, and so do runtimes' cosines.


@dataclasses.dataclass(frozen=True)
class NetworkStart:
    """A network's input and its features, with the arguments that tell `GatedDenseMembers` their layout."""

    codes: keras.KerasTensor
    features: keras.KerasTensor
    layout: dict[str, Any]


class CodedTable:
    """A network trains on `dataset`, under XLA, and `finish` then puts the look-up back in front of it.

    Args:
        bins: the most that a numeric column gets.
    """

    @progress("Coding the table")
    def __init__(self, dataset: Dataset, bins: int) -> None:
        self._dataset = dataset
        given = {name: value for name, value in dataset.statistics.items() if name in _CODING}
        self._coding: dict[str, Any] = {"cycles": (), "vocabularies": ()} | given
        self.train = self._coded(dataset.train)
        codes, sizes = np.asarray(self.train.x), [len(values) for values in self._coding["vocabularies"]]
        self._width, count = codes.shape[1], codes.shape[1] - len(sizes)
        sample = codes[np.random.default_rng(0).permutation(len(codes))[:_DESCRIBED_ROWS]]
        bins = min(bins, max(_MOST_RAMPS // max(count, 1), 1))
        plain = count - 2 * len(self._coding["cycles"])
        sample[:, plain:count] = sample[:, plain:count].round(_CYCLE_DECIMALS)
        self._numbers = [describe_number(column, bins) for column in sample.T[:count]]
        self._shares = [
            s if len(s) <= _MOST_ONE_HOT else [] for s in describe_categories(sample[:, count:], sizes)
        ]
        self._embedded = {count + i: size for i, size in enumerate(sizes) if size > _MOST_ONE_HOT}
        self._range = np.nan_to_num(rounded_ranges(codes[:, :plain])).tolist()
        schema = dataset.schema
        if schema.exposure:  # It is an offset, and no feature.
            column = schema.named("number", "date").index(schema.exposure)
            self._numbers[column] = describe_number(sample[:, column], 1) | {"clipped_scale": _VANISHING}
            self._range[1][column] = self._range[0][column]
        categories = schema.named("category")
        self.group_column = count + categories.index(schema.groups) if schema.groups in categories else None

    def _coded(self, given: Rows) -> ArrayRows:
        rows, layer = given.in_memory(), ColumnCodes(**self._coding)
        starts = range(0, rows.rows, _CODED_AT_ONCE)
        chunks = (take_rows(rows.x, slice(start, start + _CODED_AT_ONCE)) for start in starts)
        codes = np.concatenate([layer(tf.nest.map_structure(tf.constant, chunk)) for chunk in chunks])
        return ArrayRows(codes, rows.y, rows.weight, subjects=rows.subjects)

    def dataset(self, train: ArrayRows | None = None) -> Dataset:
        """The coded rows. A method that gives its own has its folds, and no use for the validation rows."""
        validation = train or self._coded(self._dataset.validation)
        return dataclasses.replace(
            self._dataset, train=train or self.train, validation=validation, form="codes"
        )

    def without_ids(self) -> ArrayRows:
        """The training rows, as if all their groups were new."""
        codes = np.array(self.train.x)
        codes[:, self.group_column] = -1
        return ArrayRows(codes, self.train.y, self.train.weight, subjects=self.train.subjects)

    def start(self, members: int) -> NetworkStart:
        """Fresh layers from the codes to the features of an ensemble."""
        codes, encoder = (
            keras.Input((self._width,)),
            PiecewiseEncoder(numbers=self._numbers, shares=self._shares),
        )
        features, kinds = encoder(codes), encoder.sources()
        sources = [column for kind in kinds for column in kind]
        if self._embedded:
            columns, sizes = list(self._embedded), list(self._embedded.values())
            embeddings = CategoryEmbeddings(columns=columns, sizes=sizes, ensemble_size=members)
            features = keras.layers.Concatenate()([features, embeddings(codes)])
            sources += np.repeat(columns, embeddings.width).tolist()
        return NetworkStart(
            codes, features, {"sources": sources, "scaled": len(kinds[0]), "ramps": len(kinds[1])}
        )

    def for_training(self, body: keras.Model, likelihood: Likelihood) -> keras.Model:
        """A network from codes, with the offset of any exposure."""
        if not self._dataset.schema.exposure:
            return body
        return keras.Model(body.input, offset_by_exposure(self._dataset, likelihood, body.output, body.input))

    def finish(self, body: keras.Model, members: int, likelihood: Likelihood) -> keras.Model:
        """The network from raw inputs, given one from codes."""
        inputs = new_inputs(self._dataset)
        codes, (low, high) = ColumnCodes(**self._coding)(inputs), self._range
        outputs = body(codes)
        if low:
            fading = self._fading(likelihood)
            far = BeyondRange(
                low=low, high=high, guessed=self._dataset.num_outputs, ensemble_size=members, **fading
            )
            outputs = far([outputs, codes])
        return keras.Model(
            inputs, offset_by_exposure(self._dataset, likelihood, outputs, codes), name="table"
        )

    def _fading(self, likelihood: Likelihood) -> dict[str, Any]:
        """The options of `BeyondRange` under which far rows get about the targets' mean."""
        if isinstance(likelihood, LogLinked):
            return self._fading_of_logarithms(likelihood)
        if likelihood.is_classification:
            return self._fading_of_logits(likelihood)
        if (y := self.train.y).min() < 0:
            return {}
        # Guesses below zero are cut off, which would raise the mean.
        room = np.min(y.mean(0) / np.maximum(y.std(0), 1e-30)) / LARGEST_GUESS
        return {"most": float(f"{np.clip(room, _LEAST_GUESS, 100):.2g}")}

    def _fading_of_logits(self, likelihood: Likelihood) -> dict[str, Any]:
        """Members that each grow sure of another class would make all the classes equally likely."""
        prior = prior_logits(likelihood, self.train, self._dataset.num_outputs)
        if not prior.size or np.abs(prior).max() < _UNEVEN * (1 + (self._dataset.task == "multilabel")):
            return {}
        return {"most": _MOST_LOGIT_GUESS, "rest": prior.tolist()}

    def _fading_of_logarithms(self, likelihood: LogLinked) -> dict[str, Any]:
        """Outputs of 0 would give a modest spread, where amounts may vary by several times their mean."""
        y = self.train.y.reshape(self.train.rows, -1) - likelihood.origin
        rest = np.zeros((likelihood.per_target, y.shape[1]), np.float32)
        if likelihood.per_target > 1:
            mean, variance = tf.constant(np.maximum([y.mean(0), y.var(0)], 1e-15), tf.float32)
            like = likelihood.parameters(tf.constant(rest.ravel()))
            spread = (
                np.asarray(likelihood.with_moments(mean, variance, like))[:, 1] / likelihood.target_spread
            )
            rest[1] = np.maximum(tfp.math.softplus_inverse(spread), 0)
        # The guesses would raise the mean by this factor.
        rest[0] = -np.log(np.i0(LARGEST_GUESS * likelihood.target_spread)) / likelihood.target_spread
        return {"most": 1.0, "rest": rest.ravel().tolist()}
