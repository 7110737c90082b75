"""Learning tasks one after another, without the earlier tasks' data."""

import json
from typing import Any

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers.layers.rank1 import BatchEnsemble
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import likelihoods_of


def _with_one_member(layer: keras.Layer) -> keras.Layer:
    changes = {"ensemble_size": 1} if isinstance(layer, BatchEnsemble) else {}
    return type(layer).from_config(layer.get_config() | changes)


def _normalizations(network: keras.Model) -> list[Any]:
    return [v.numpy().tolist() for one in layers_of(network, keras.layers.Normalization) for v in one.weights]


def _noise_weights(model: BayesianModel) -> list[keras.Variable]:
    return [variable for likelihood in likelihoods_of(model).values() for variable in likelihood.weights]


class TaskEnsemble:
    """Learns tasks one after another without forgetting, with a BatchEnsemble member for each.

    The first task trains the shared weights and its own member. Each later task trains only its member's
    factors and biases, so the predictions for earlier tasks stay exactly the same (Wen et al., 2020).

    ```python
    network = bl.models.mlp((8,), 3, method="batch-ensemble", ensemble_size=2)
    tasks = bl.decisions.TaskEnsemble(network, "categorical")
    tasks.learn(x, y, epochs=20)
    tasks.learn(x_second, y_second, epochs=20)
    first = tasks.model(0).predict(x_test)
    ```

    Args:
        network: a Sequential or functional network of BatchEnsemble layers. Its `ensemble_size` is the most
            tasks that it can learn.
        likelihood: as for `BayesianModel`. Each task has its own units and noise, which are saved with
            `network`.
        tasks: how many tasks `network` has learned already, if it was loaded from a file.
    """

    def __init__(self, network: keras.Model, likelihood: Any, *, tasks: int = 0) -> None:
        ensembles = [layer for layer in layers_of(network, keras.Layer) if hasattr(layer, "ensemble_size")]
        if not ensembles or not network.built or not all(isinstance(e, BatchEnsemble) for e in ensembles):
            raise ValueError(
                "Expected a built network whose ensemble layers are all BatchEnsemble layers. Start it with "
                "`keras.Input`, and use `bl.DenseBatchEnsemble` or `bl.Conv2DBatchEnsemble`."
            )
        self.network, self.capacity = network, ensemble_size_of(network)
        if not 0 <= tasks <= self.capacity:
            raise ValueError(f"Expected `tasks` from 0 to {self.capacity}. Received: {tasks!r}")
        self.tasks, self._likelihood = tasks, likelihood
        self._keeper = ensembles[-1]  # Of each task's units and noise.
        self._own = {id(v) for layer in ensembles for v in (layer.factors, layer.bias)}

    def _member(self, task: int) -> keras.Model:
        member = keras.models.clone_model(self.network, clone_function=_with_one_member, recursive=True)
        for whole, part in zip(self.network.weights, member.weights, strict=True):
            part.assign(whole[task : task + 1] if id(whole) in self._own else whole)
        return member

    def learn(self, x: Any, y: Any = None, *, optimizer: Any = "adam", **fit_options: Any) -> BayesianModel:
        """Trains the next task and returns its `BayesianModel`. If training fails, `network` is unchanged.

        Args:
            x: the task's inputs, as arrays; or a data set of `(x, y)` batches.
            y: the targets, unless `x` is a data set.
            optimizer: a new Keras optimizer, or its name. Later tasks train only factors, which tolerate a
                higher learning rate than kernels do.
            **fit_options: passed to `BayesianModel.fit`, such as `epochs`.
        """
        task = self.tasks
        if task == self.capacity:
            raise ValueError(
                f"All {task} members have a task. Build the network with a larger `ensemble_size`."
            )
        member = self._member(task)
        pairs = list(zip(self.network.weights, member.weights, strict=True))
        if task > 0:
            for layer in layers_of(member, keras.Layer):
                if not layers_of(layer, BatchEnsemble):
                    layer.trainable = False  # Batch normalisation then keeps its statistics too.
            pairs = [(whole, part) for whole, part in pairs if id(whole) in self._own]
            own = {id(part) for _, part in pairs}
            for variable in member.trainable_weights:
                variable.trainable = id(variable) in own
        model = BayesianModel(member, self._fresh_likelihood())
        model.compile(optimizer)
        model.fit(x, y, **fit_options)
        if task > 0 and _normalizations(member) != _normalizations(self.network):
            raise ValueError(
                "Expected inputs like the first task's, but these need an origin that would change the "
                "shared `Normalization`. Subtract an offset first, such as the earliest time."
            )
        if not all(np.isfinite(part.numpy()).all() for _, part in pairs):
            raise ValueError("Training gave weights that are not finite. Lower the learning rate.")
        for whole, part in pairs:
            value = part.numpy()
            if id(whole) in self._own:
                value = np.concatenate([whole.numpy()[:task], value, whole.numpy()[task + 1 :]])
            whole.assign(value)
        learned = {
            "units": [array.tolist() for array in model._units.as_arrays()],
            "noise": [variable.numpy().tolist() for variable in _noise_weights(model)],
        }
        self._keeper._tasks = json.dumps(self._learned() | {str(task): learned})
        self.tasks += 1
        return model

    def model(self, task: int) -> BayesianModel:
        """Returns a copy of one task's member as a `BayesianModel`, ready to predict, save or export.

        Args:
            task: the task's number, from 0.
        """
        if not 0 <= task < self.tasks:
            raise ValueError(
                f"Expected one of the {self.tasks} tasks learned so far, from 0. Received: {task!r}"
            )
        model = BayesianModel(self._member(task), self._fresh_likelihood())
        if learned := self._learned().get(str(task)):
            model._units.set_arrays([np.array(rows) for rows in learned["units"]])
            for variable, value in zip(_noise_weights(model), learned["noise"], strict=True):
                variable.assign(value)
        return model

    def _learned(self) -> dict[str, Any]:
        return json.loads(self._keeper._tasks or "{}")

    def _fresh_likelihood(self) -> Any:
        return (
            self._likelihood
            if isinstance(self._likelihood, str)
            else keras.saving.serialize_keras_object(self._likelihood)
        )
