"""`bayesian-layers check-device`: each case trains on this machine's devices, and agrees with the CPU."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices.cases import Case, all_cases
from bayesian_layers.experiments.devices.strategies import make_strategy, training_scope

_ROWS_PER_REPLICA = 4


def train(case: Case, strategy: tf.distribute.Strategy, name: str) -> tuple[bl.BayesianModel, list[str]]:
    """Trains a model as is hardest for XLA, and returns it with whatever went wrong.

    The last batch is short, two steps run at a time, rows have weights, and there is validation. On a TPU,
    the model computes in bfloat16.
    """
    x, y, size = _rows(case, strategy)
    data = tf.data.Dataset.from_tensor_slices((x, y, np.linspace(0.5, 1.5, len(x), dtype=np.float32))).batch(
        size
    )
    with training_scope(strategy, name):
        model = _model(case)
        model.compile(**{"optimizer": "sgd", **case.options()}, steps_per_execution=2)
    before = [np.array(weight) for weight in model.trainable_weights]
    batches = case.augment(data) if case.augment else data
    logs = model.fit(batches, validation_data=data, verbose=0).history
    faults = [f"its {key} is {values[-1]}" for key, values in logs.items() if not np.isfinite(values).all()]
    if all(np.array_equal(old, new) for old, new in zip(before, model.trainable_weights, strict=False)):
        faults.append("training moved no weight")
    return model, faults


def disagreements(case: Case, model: bl.BayesianModel, name: str) -> list[str]:
    """Where a trained model's predictions differ from those in float32, on the CPU and without XLA."""
    x, _, size = _rows(case, model.distribute_strategy)
    predicted = model.predict(x[:size], verbose=0)
    with tf.device("CPU:0"):
        reference = _model(case)
        reference.set_weights(model.get_weights())
        expected = reference.predict(x[:size], verbose=0)
    tolerance = 0.05 if name == "tpu" else 1e-3  # bfloat16 has three digits.
    gaps = {
        key: np.abs(predicted[key] - values).max() / max(np.abs(values).max(), 1)
        for key, values in expected.items()
        if key.endswith(("mean", "epistemic_variance"))
    }
    return [f"its {key} is {gap:.2g} from the CPU's" for key, gap in gaps.items() if not gap <= tolerance]


def _rows(case: Case, strategy: tf.distribute.Strategy) -> tuple[np.ndarray, Any, int]:
    """The inputs and targets of two batches and a short one, and the batch size."""
    size = _ROWS_PER_REPLICA * strategy.num_replicas_in_sync
    return *case.batch(3 * size - 1), size


def _model(case: Case) -> bl.BayesianModel:
    keras.utils.set_random_seed(0)
    return bl.BayesianModel(case.network(), case.likelihood, samples=4)


def main(strategy: str = "default", *, tpu: str | None = None, only: Sequence[str] = ()) -> int:
    """Prints a line for each case whose name holds any of `only`, and returns 1 if one of them failed."""
    cases = all_cases()
    chosen = [name for name in cases if not only or any(part in name for part in only)]
    if not chosen:
        raise RunError(f"Expected part of a name among {', '.join(cases)}; got {', '.join(only)}.")
    devices = make_strategy(strategy, tpu=tpu)
    kinds = sorted({device.device_type for device in tf.config.list_logical_devices()} & {"GPU", "TPU"})
    print(
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}; strategy {strategy}, "
        f"{devices.num_replicas_in_sync} replica(s); accelerators: {', '.join(kinds) or 'NONE, only the CPU'}"
    )
    if "TPU" in kinds and strategy != "tpu":
        print("The TPU is not used without --strategy tpu.")
    tensor_float = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # Its rounding would mask real errors.
    try:
        failed = sum(not _report(name, cases[name], devices, strategy) for name in chosen)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(tensor_float)
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return int(failed > 0)


def _report(name: str, case: Case, devices: tf.distribute.Strategy, strategy: str) -> bool:
    try:
        model, faults = train(case, devices, strategy)
        faults += disagreements(case, model, strategy)
    except Exception as error:  # One broken case must not hide the state of the others.
        faults = [f"{type(error).__name__}: {str(error).strip()}"]
    print(f"FAIL  {name}: {'; '.join(faults)}" if faults else f"ok    {name}", flush=True)
    return not faults
