"""`BayesianModel`: what every method returns, and what all evaluation and export starts from."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.keras_calls import WhenLoaded
from bayesian_layers._config import register
from bayesian_layers._files import atomic_path, exists
from bayesian_layers._progress import progress
from bayesian_layers.data.columns.new_rows import read_table
from bayesian_layers.data.schema import Schema
from bayesian_layers.model import updating
from bayesian_layers.model.exporting import Export
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.model.trainable import TrainableModel

_UNITS = "units_"  # Starts the names of what `Units` keeps among the saved weights.


@register
class BayesianModel(TrainableModel):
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
        super().__init__(network, likelihood, samples, seed, mc_dropout, **kwargs)
        self._awaits_stamps = False
        self._schema: Schema | None = None

    @property
    def schema(self) -> Schema | None:
        """The names of the columns and classes, if an estimator or the command made the model.

        It is saved with the model, which then takes a frame of raw columns wherever it takes inputs.
        """
        return self._schema

    @schema.setter
    def schema(self, schema: Schema | None) -> None:
        self._schema, self._reader.signature.read_table = schema, None
        if schema and schema.kind == "table":
            self._reader.signature.read_table = functools.partial(read_table, description=schema)

    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        sample_weight: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        verbose: Any = 0,
    ) -> None:
        """Learns from new rows without the old ones, and fits every stage again with its own settings.

        ```python
        model.update(x_val[:100], y_val[:100], validation_data=(x_val[100:], y_val[100:]))
        ```

        The posterior becomes the prior where the method has one, and otherwise the weights stay near where
        they were. The last epoch is kept, unless the validation rows clearly prefer an earlier one or the
        start. If anything fails, the model is left as it was.

        Args:
            x: the new inputs, as arrays or a data frame; or a data set of `(x, y)` batches.
            y: their targets, unless `x` is a data set.
            validation_data: `(x, y)` or a data set of held-out rows like those that will come; by default a
                fifth of the new rows. A guarantee or a threshold takes two thirds of them for itself alone.
            sample_weight: as in `fit`.
            epochs: by default three, or as many as make 200 steps.
            batch_size: by default from 32 to 256, by the number of rows.
            verbose: as in `fit`.
        """
        require_count(epochs=epochs, batch_size=batch_size)
        with progress(None if verbose else "Updating"):
            updating.update(self, (x, y, sample_weight), validation_data, epochs, batch_size, verbose)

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

        The file is first run in its own runtime, and refused if its answers are not the model's.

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
            quantize: `"int8"` or `"float16"`, for smaller kernels in LiteRT.
            validation_data: `(x, y)`, `x` or a data set on which to compare the file with the model. By
                default, rows are made up to cover the inputs' ranges and categories.

        Returns:
            None; or with `validation_data`, a dict of the file's `bytes` and its `largest_difference` from
            the model. Labels add a guarantee's `coverage`, and for LiteRT and ONNX the `nll` and `ece`. The
            file's own figures are `exported_coverage`, `exported_nll` and `exported_ece`.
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
        with atomic_path(filepath, merge=kwargs.get("zipped") is False) as staged:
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
            **({"schema": self.schema.to_json()} if self.schema else {}),
            **keras.saving.serialize_keras_object(parts),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        inputs, stages, stamps = config.pop("inputs"), config.pop("stages"), config.pop("stamps", None)
        is_new, returns = config.pop("is_new", False), config.pop("returns", [])
        stochastic, mc_dropout = config.pop("stochastic", True), config.pop("mc_dropout", False)
        schema = config.pop("schema", None)
        samples = config.pop("samples")  # Passing it would ask for draws from dropout.
        model = cls(keras.saving.deserialize_keras_object(config.pop("network")), **config)
        model.samples, model.stochastic, model.mc_dropout = samples, stochastic, mc_dropout
        model._units.are_open, model.schema = is_new, schema and Schema.from_json(schema)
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
