"""Recurrent cells with random weights: how each family perturbs a cell's two kernels, for a whole sequence.

A public cell joins one of these families with the gates of `lstm.py` or `gru.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._draws.noise import Noise, current_draw
from bayesian_layers.layers.flipout import draw_flips, require_mean_field
from bayesian_layers.layers.linear import by_keyword
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.random_weights import RandomWeightLayer
from bayesian_layers.layers.rank1 import Factored, PointFactored
from bayesian_layers.posteriors import RandomWeight
from bayesian_layers.posteriors.base import read

Projection = Callable[[tf.Tensor, slice], tf.Tensor]  # (x, columns) → x · W[:, columns], for one draw of W.


class CellDraw(NamedTuple):
    """The weights of one sequence. `bias` leads with the rows, or with 1 if they share it."""

    of_inputs: Projection
    of_state: Projection
    bias: tf.Tensor | None


@dataclasses.dataclass
class _Held:
    """The draw of the sequence that is running, kept where Keras does not track it."""

    draw: CellDraw | None = None


class RandomCell(RandomWeightLayer):
    """A subclass of the stock cell that it `replaces`.

    In `keras.layers.RNN`, one draw is held over the whole sequence, and the KL counts once. Called by hand,
    the cell draws anew each time, except in a `BayesianModel`'s inference, where a draw is one function.
    """

    replaces: ClassVar[type]
    gates: ClassVar[int]

    def __init__(self, *args: Any, posterior: Any, prior: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(self.replaces, args, kwargs))
        self.set_distributions(posterior, prior)
        self._held = _Held()

    def build(self, input_shape: Shape) -> None:
        self.input_channels = input_shape[-1]
        self.build_weights()
        self.add_weights_kl_loss()

    def weight_options(self, prefix: str) -> dict[str, Any]:
        return {k: getattr(self, f"{prefix}_{k}") for k in ("initializer", "regularizer", "constraint")}

    def build_bias(self, *members: int) -> None:
        options = self.weight_options("bias") | {"initializer": self.initial_bias}
        shape = (*members, *self.bias_shape())
        self.bias = self.add_weight(name="bias", shape=shape, **options) if self.use_bias else None

    # What a family gives.

    def build_weights(self) -> None:
        raise NotImplementedError

    def draw(self, noise: Noise, inputs: tf.Tensor) -> CellDraw:
        """The weights for the sequences that begin with these `inputs`."""
        raise NotImplementedError

    # What the gates give.

    def bias_shape(self) -> tuple[int, ...]:
        return (self.gates * self.units,)

    def initial_bias(self, shape: Shape, dtype: Any = None) -> tf.Tensor:
        return self.bias_initializer(shape, dtype)

    def step(self, draw: CellDraw, inputs: tf.Tensor, states: Any, masks: tuple[Any, Any]) -> Any:
        """The output and the next states. `masks` are dropout's, for the inputs and for the state."""
        raise NotImplementedError

    # `RNN` asks for the dropout masks before its loop and resets them after it. These are the only calls
    # that mark both ends of every sequence, with or without an initial state, so the draw goes with them.

    def get_dropout_mask(self, step_input: tf.Tensor) -> Any:
        self._held.draw = self.draw(self.noise(), step_input)
        return None if current_draw() else super().get_dropout_mask(step_input)

    def get_recurrent_dropout_mask(self, step_input: tf.Tensor) -> Any:
        return None if current_draw() else super().get_recurrent_dropout_mask(step_input)

    def reset_dropout_mask(self) -> None:
        self._held.draw = None
        super().reset_dropout_mask()

    def call(self, inputs: tf.Tensor, states: Any, training: bool = False) -> tuple[tf.Tensor, Any]:
        noise, masks = self.begin_call(inputs, training), (None, None)
        if training:
            hidden = tf.nest.flatten(states)[0]
            masks = super().get_dropout_mask(inputs), self.get_recurrent_dropout_mask(hidden)
        return self.step(self._held.draw or self.draw(noise, inputs), inputs, states, masks)

    def project(self, projection: Projection, values: tf.Tensor, mask: Any, gates: range) -> tf.Tensor:
        """Some gates' part of values · W, under no dropout mask, one mask, or one for each gate."""
        if tf.nest.is_nested(mask):
            return tf.concat([self.project(projection, values, mask[n], range(n, n + 1)) for n in gates], -1)
        if mask is not None:
            values *= tf.cast(mask, values.dtype)
        return projection(values, slice(gates.start * self.units, gates.stop * self.units))

    def cast(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(value, self.compute_dtype)


def _columns(matrix: tf.Tensor, columns: slice) -> tf.Tensor:
    """Slicing is skipped where it would take all, as its gradient costs a copy at every step."""
    return matrix if columns == slice(0, matrix.shape[1]) else matrix[:, columns]


def _plain(kernel: tf.Tensor) -> Projection:
    return lambda values, columns: values @ _columns(kernel, columns)


def _scaled(kernel: tf.Tensor, before: tf.Tensor, after: tf.Tensor) -> Projection:
    return lambda values, columns: ((values * before) @ _columns(kernel, columns)) * _columns(after, columns)


class ReparameterizationCell(RandomCell):
    """Recurrent cells that learn a distribution over `kernel` and `recurrent_kernel`.

    Inside `keras.layers.RNN`, one draw is held for the whole sequence (Fortunato et al., 2017), and the KL
    counts once. The bias is not random.

    ```python
    layer = keras.layers.RNN(bl.LSTMCellReparameterization(32), return_sequences=True)
    ```

    Args:
        *args: the arguments of the Keras cell that it replaces, by position or by name.
        posterior: the family of each kernel's posterior: a name or an object from `bl.posteriors`.
        prior: each kernel's prior: a name or an object from `bl.priors`, or a TFP distribution. The default
            is N(0, 1).
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(self, *args: Any, posterior: Any = "normal", prior: Any = "normal", **kwargs: Any) -> None:
        super().__init__(*args, posterior=posterior, prior=prior, **kwargs)

    def build_weights(self) -> None:
        def bind(name: str, prefix: str, rows: Any) -> RandomWeight:
            shape, options = (rows, self.gates * self.units), self.weight_options(prefix)
            return self.family.bind(
                self, name, shape, prior=self.given_prior, spread=0.1 / rows**0.5, **options
            )

        self.kernel_weight = bind("kernel", "kernel", self.input_channels)
        self.recurrent_weight = bind("recurrent_kernel", "recurrent", self.units)
        self.kernel, self.recurrent_kernel = self.kernel_weight.loc, self.recurrent_weight.loc
        self.build_bias()

    def random_weights(self) -> list[RandomWeight]:
        return [self.kernel_weight, self.recurrent_weight]

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        return {"kernel": [self.kernel, self.recurrent_kernel], "bias": [self.bias]}

    def draw(self, noise: Noise, inputs: tf.Tensor) -> CellDraw:
        of_inputs, of_state = (self.projection(weight, noise, inputs) for weight in self.random_weights())
        return CellDraw(of_inputs, of_state, None if self.bias is None else self.cast(read(self.bias))[None])

    def projection(self, weight: RandomWeight, noise: Noise, inputs: tf.Tensor) -> Projection:
        return _plain(self.cast(weight.sample(noise)))


class FlipoutCell(ReparameterizationCell):
    """Recurrent cells in which each sequence of a training batch gets its own kernels (Wen et al., 2018).

    The arguments are those of `ReparameterizationCell`. The posterior must be `"normal"` or `"cauchy"`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_mean_field(self.family)

    def projection(self, weight: RandomWeight, noise: Noise, inputs: tf.Tensor) -> Projection:
        if noise.shared_by_rows:
            return super().projection(weight, noise, inputs)
        mean = _plain(self.cast(read(weight.loc)))
        change = _scaled(*map(self.cast, draw_flips(weight, noise, inputs, weight.shape)))
        return lambda values, columns: mean(values, columns) + change(values, columns)


class Rank1Cell(Factored, RandomCell):
    """Recurrent cells that hold an ensemble with random rank-1 factors (Dusenberry et al., 2020).

    Members share the two kernels, and each has its own bias and factors. `factors` belongs to `kernel`, and
    `recurrent_factors` to `recurrent_kernel`. Training draws them once for each sequence.

    Args:
        *args: the arguments of the Keras cell that it replaces, by position or by name.
        ensemble_size: the number of members. It must be the same in all layers of a network.
        posterior: as in `Rank1`.
        prior: as in `Rank1`.
        factor_initializer: as in `Rank1`.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def build_weights(self) -> None:
        width = self.gates * self.units
        self.kernel = self.add_weight(
            name="kernel", shape=(self.input_channels, width), **self.weight_options("kernel")
        )
        self.recurrent_kernel = self.add_weight(
            name="recurrent_kernel", shape=(self.units, width), **self.weight_options("recurrent")
        )
        self.factor_weight = self.bind_factors("factors", self.input_channels + width)
        self.recurrent_factor_weight = self.bind_factors("recurrent_factors", self.units + width)
        self.factors, self.recurrent_factors = self.factor_weight.loc, self.recurrent_factor_weight.loc
        self.build_bias(self.ensemble_size)

    def random_weights(self) -> list[RandomWeight]:
        return [self.factor_weight, self.recurrent_factor_weight]

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        factors = [self.factors, self.recurrent_factors]
        return {"kernel": [self.kernel, self.recurrent_kernel], "bias": [self.bias], "factor": factors}

    def draw(self, noise: Noise, inputs: tf.Tensor) -> CellDraw:
        of_inputs, of_state = (
            _scaled(self.cast(read(kernel)), *self.draw_factors(weight, noise, inputs, kernel.shape[0]))
            for kernel, weight in zip(
                (self.kernel, self.recurrent_kernel), self.random_weights(), strict=True
            )
        )
        bias = None if self.bias is None else self.cast(self.of_rows(read(self.bias), inputs))
        return CellDraw(of_inputs, of_state, bias)


class BatchEnsembleCell(PointFactored, Rank1Cell):
    """Recurrent cells that hold an ensemble of plain networks, with no prior and no KL (Wen et al., 2020).

    The arguments are those of `Rank1Cell`, without `posterior` and `prior`.
    """
