"""`bayesian-layers check-device`: each layer and builder compiles, runs here, and agrees with the CPU."""

import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices.cases import Case, builder_cases, layer_cases
from bayesian_layers.experiments.devices.strategies import make_strategy, training_scope
from bayesian_layers.model.access import prepare_steps

_ROWS_PER_REPLICA = 8
_FAULTS = {
    "a dynamic shape": r"\[[^\]\s]*<=",
    "float64": r"\b(?:f64|c128)\[",
    "a host call": r" (?:infeed|outfeed|send|recv)\(",
    "a custom call": r'custom_call_target="(?!Sharding")',
}


def hlo_faults(hlo: str) -> list[str]:
    """What a TPU cannot run, or runs badly, in a program's HLO text."""
    return [fault for fault, pattern in _FAULTS.items() if re.search(pattern, hlo)]


def compile_faults(case: Case) -> list[str]:
    """Lowers the train, test and predict steps to HLO at static shapes, in a TPU's bfloat16. Runs nothing."""
    batch, faults = tf.nest.map_structure(tf.constant, case.batch(_ROWS_PER_REPLICA)), []
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = _model(case, jit_compile=True)
    finally:
        keras.config.set_dtype_policy(policy)
    prepare_steps(model, *batch)
    steps = {"train": model.train_step, "test": model.test_step, "predict": model.predict_step}
    for name, step in steps.items():
        lower = tf.function(step, jit_compile=True, autograph=False).experimental_get_compiler_ir(batch)
        faults += [f"the {name} step has {fault}" for fault in hlo_faults(lower(stage="hlo"))]
    return faults


def run_faults(case: Case, strategy: tf.distribute.Strategy, name: str) -> list[str]:
    """Trains and evaluates under a strategy, and compares its predictions with plain float32 on the CPU."""
    rows = _ROWS_PER_REPLICA * strategy.num_replicas_in_sync
    x, y = case.batch(2 * rows)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(rows, drop_remainder=True)
    with training_scope(strategy, name):
        model = _model(case, jit_compile=True if name == "default" else "auto")
    before = [np.array(weight) for weight in model.trainable_weights]
    losses = [
        *model.fit(data, verbose=0).history["loss"],
        model.evaluate(data, verbose=0, return_dict=True)["loss"],
    ]
    predicted = model.predict(x, batch_size=rows, verbose=0)
    with tf.device("CPU:0"):
        reference = _model(case, jit_compile=False)
        reference.network.set_weights(model.network.get_weights())
        expected = reference.predict(x, verbose=0)

    faults = []
    if not np.isfinite(losses).all():
        faults.append(f"the training and test losses are {losses}")
    if all(np.array_equal(old, new) for old, new in zip(before, model.trainable_weights, strict=True)):
        faults.append("training moved no weight")
    tolerance = 0.05 if name == "tpu" else 1e-3  # bfloat16 has three digits.
    for key in "mean", "epistemic_variance":
        if not (gap := np.abs(predicted[key] - expected[key]).max()) <= tolerance:
            faults.append(f"its {key} is {gap:.2g} from the CPU's")
    return faults


def _model(case: Case, *, jit_compile: bool | str) -> bl.BayesianModel:
    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(case.network(), "categorical", samples=4)
    bl.set_num_examples(model, 100)
    metrics = ["accuracy", bl.metrics.ExpectedCalibrationError()]
    model.compile(keras.optimizers.SGD(0.01), metrics=metrics, jit_compile=jit_compile)
    return model


def main(strategy: str = "default", *, tpu: str | None = None, only: Sequence[str] = ()) -> int:
    """Prints a line for each case whose name holds any of `only`, and returns 1 if one of them failed."""
    cases = layer_cases() | builder_cases()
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
        with tf.device("CPU:0"):  # A GPU's HLO has custom calls of its own, to cuDNN and the like.
            faults = compile_faults(case)
        faults += run_faults(case, devices, strategy)
    except Exception as error:  # One broken case must not hide the state of the others.
        faults = [f"{type(error).__name__}: {str(error).strip()}"]
    print(f"FAIL  {name}: {'; '.join(faults)}" if faults else f"ok    {name}", flush=True)
    return not faults
