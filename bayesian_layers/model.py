"""The model that every method ends in."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf

from bayesian_layers._config import register, require_count
from bayesian_layers._files import atomic_path
from bayesian_layers._inputs.signature import Signature
from bayesian_layers._model_inference import State, zero_row
from bayesian_layers._model_training import TrainingModel
from bayesian_layers._predictor import Predictor
from bayesian_layers._sampling import Sampler, ensemble_size_of, networks_of
from bayesian_layers.export import DrawsAtLoad, write_saved_model
from bayesian_layers.layers.deep_ensemble import DeepEnsemble
from bayesian_layers.likelihoods import base as likelihoods


@register
class BayesianModel(TrainingModel):
    """A network and a likelihood: trains on mean NLL + KL / N, and predicts by averaging posterior draws.

    In inference, draw s uses the same weights, factors and masks for every row, so a row's answer depends on
    the row and the seed alone, and no variable is written.

    Args:
        network: a Keras model, trained or not, that returns logits or parameters as one tensor; or a list of
            them, for a deep ensemble.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"`, `"heteroscedastic"`, or an object from
            `bl.likelihoods`.
        samples: draws in all, rounded up to a multiple of the ensemble size. A network with no noise runs
            once a member.
        seed: fixes the draws. With None, each call draws afresh; the export then uses 0.
    """

    def __init__(
        self,
        network: keras.Layer | Sequence[keras.Layer],
        likelihood: Any,
        *,
        samples: int = 32,
        seed: int | None = 0,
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
        self.network = network
        self.likelihood = likelihoods.get(likelihood)
        self.samples, self.seed = samples, seed
        ensemble_size_of(network)
        signature = Signature(networks_of(network)[0])
        self._state = State(
            signature, Predictor(network, self.likelihood, signature, self.distribute_strategy)
        )
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")
        self.built = True
        if outputs := getattr(networks_of(network)[0], "outputs", None):
            self._build_likelihood(tf.TensorShape(outputs[0].shape))

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        *,
        preprocessors: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a stateless SavedModel for TF Serving that returns what `predict` does.

        Args:
            filepath: by TF Serving's rule, `BASE/VERSION` with a whole number as the version.
            format: as in Keras, of whose formats only this one is written.
            verbose: whether to print the path, as in Keras.
            input_signature: the inputs' `tf.TensorSpec`s, for a subclassed network that has seen no data.
            preprocessors: further signatures by name, each a `tf.function` with an `input_signature` of
                named specs that returns the network's inputs.
            overwrite: whether an earlier export at `filepath` may be replaced.
        """
        if format != "tf_saved_model":
            raise ValueError(f"Expected the format 'tf_saved_model'. Received: {format!r}")
        path = Path(filepath)
        occupied = path.exists() and (path.is_file() or any(path.iterdir()))
        if occupied and not (overwrite and (path / "saved_model.pb").exists()):
            raise FileExistsError(
                f"'{path}' exists. Use a new version's folder; `overwrite=True` replaces an earlier export."
            )
        signature = self._state.signature
        spec = signature.spec if input_signature is None else input_signature
        if not tf.nest.flatten(spec) or spec is None:
            raise ValueError(
                "The network's inputs are not known yet. Call `predict` once, or pass `input_signature`."
            )
        spec = signature.named_specs(spec[0] if isinstance(spec, list | tuple) and len(spec) == 1 else spec)
        self._probe(tf.nest.map_structure(zero_row, spec))
        self._require_fitted()
        like = tf.function(signature.tensors, autograph=False).get_concrete_function(spec).structured_outputs
        sampler, seed = Sampler(self.network, self.likelihood, like, self.samples), self.seed or 0
        drawn = (
            DrawsAtLoad(lambda: sampler.prepare(tf.constant(seed, tf.int64))) if any(sampler.reused) else None
        )

        def serve(inputs: Any) -> dict[str, tf.Tensor]:
            x = signature.tensors(inputs)
            return self._summary(
                x, sampler.parameters(x, tf.constant(seed, tf.int64), drawn and drawn.read_all())
            )

        write_saved_model(self, path, serve, spec, preprocessors or {}, drawn)
        if verbose:
            print(f"Exported to '{path}'.")

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As `keras.Model.save`; a local file is replaced only once the new one is whole."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"Expected a .keras file; got '{filepath}', a format that could not be loaded again."
            )
        if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath) or not overwrite:
            super().save(filepath, overwrite, **kwargs)
            return
        with atomic_path(filepath) as staged:
            super().save(staged, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {"network": self.network, "likelihood": self.likelihood, "stages": list(self.stages)}
        return {
            "name": self.name,
            "samples": self.samples,
            "seed": self.seed,
            "inputs": self._state.signature.get_state(),
            "dtype": self.dtype_policy.name,
            **keras.saving.serialize_keras_object(parts),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        inputs, stages = config.pop("inputs"), config.pop("stages")
        model = cls(keras.saving.deserialize_keras_object(config.pop("network")), **config)
        model._state.signature.set_state(inputs)
        model._state.stages = tuple(keras.saving.deserialize_keras_object(stages))
        return model

    def get_build_config(self) -> None:
        """The network and the likelihood carry their own."""

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        options = self._state.options
        saved = [penalty for penalty in options.penalties if hasattr(penalty, "get_config")]
        if len(saved) < len(options.penalties):
            warnings.warn(
                "A penalty without `get_config` is not saved. Compile again after loading.", stacklevel=2
            )
        own = vars(options) | {"penalties": keras.saving.serialize_keras_object(saved)}
        return super().get_compile_config() | own

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.optimizer is not None and self.trainable_variables:
                self.optimizer.build(self.trainable_variables)
