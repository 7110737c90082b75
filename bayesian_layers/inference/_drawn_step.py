"""Lets an optimizer put a draw of the weights into a network for the length of one training step.

Keras calls an optimizer only after the forward pass, and never tells it which model it trains. So the model
is found on the call stack, and its `train_step` is wrapped. Validation and callbacks then never see a draw.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from bayesian_layers._compat.private import running_method

_TRAINING = ("fit", "train_on_batch")
_PREPARING = ("compile_from_config", "_prepare_steps")


class DrawingOptimizer(keras.optimizers.Optimizer):
    """Takes each gradient at a draw of the weights, and otherwise leaves their means in the network.

    A hand-written loop has no step to wrap. There `apply` leaves the next draw in the network, until
    `finalize_variable_values`.
    """

    _open_steps = 0  # A count, since replicas' steps overlap.

    def put_draw(self, variable: keras.Variable) -> None:
        raise NotImplementedError

    def put_mean(self, variable: keras.Variable) -> None:
        raise NotImplementedError

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        # Keras would save a list as the optimizer's own.
        self._built_for: Any = functools.partial(list, variables)
        self._wrap_running_model((*_TRAINING, *_PREPARING))

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        # A step that began before it was wrapped has its gradient at the means.
        has_model = self._open_steps or self._wrap_running_model(_TRAINING)
        super().apply(grads, trainable_variables)
        if self.built and not has_model:
            for variable in self._variables_in_training():
                self.put_draw(variable)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Puts the means into the network. Call it at the end of a hand-written training loop."""
        for variable in var_list if self.built else ():
            self.put_mean(variable)
        super().finalize_variable_values(var_list)

    def _variables_in_training(self) -> list[keras.Variable]:
        return [variable for variable in self._built_for() if variable.trainable]

    def _wrap_running_model(self, methods: Sequence[str]) -> bool:
        """Whether one of `methods` is running on a model that was compiled with this optimizer."""
        model = running_method(methods)[1].get("self")
        if model is None or _optimizer_of(model) is not self:
            return False
        if getattr(model.train_step, "func", None) is not _step_at_a_draw:
            step = model.train_step
            model.train_step = functools.update_wrapper(functools.partial(_step_at_a_draw, model, step), step)
            if model.train_function is not None:
                model.make_train_function(force=True)
        return True


def _optimizer_of(model: keras.Model) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def _step_at_a_draw(model: keras.Model, train_step: Any, data: Any) -> Any:
    optimizer = _optimizer_of(model)
    if not isinstance(optimizer, DrawingOptimizer):  # The model has been compiled again.
        return train_step(data)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    variables = optimizer._variables_in_training()
    for variable in variables:
        optimizer.put_draw(variable)
    optimizer._open_steps += 1
    try:
        logs = train_step(data)
    finally:
        optimizer._open_steps -= 1
    for variable in variables:
        optimizer.put_mean(variable)
    return logs
