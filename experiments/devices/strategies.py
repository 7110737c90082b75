"""The `tf.distribute` strategy behind each value of `--strategy`."""

import contextlib
import json
import os
from collections.abc import Iterator

import keras
import tensorflow as tf

from bayesian_layers.experiments.config import STRATEGIES, RunError


def make_strategy(
    name: str, *, replicas: int | None = None, tpu: str | None = None
) -> tf.distribute.Strategy:
    """Sets up the devices. Call it before any other TensorFlow operation."""
    if name == "default":
        return tf.distribute.get_strategy()
    if name == "mirrored":
        return _mirrored(replicas)
    if name == "multi-worker":
        return _multi_worker()
    if name == "tpu":
        return _tpu(tpu or "local")
    raise RunError(f"Expected one of the strategies {', '.join(STRATEGIES)}; got {name!r}.")


@contextlib.contextmanager
def training_scope(strategy: tf.distribute.Strategy, name: str) -> Iterator[None]:
    """The strategy's scope; on a TPU, layers made inside it also compute in bfloat16."""
    policy = keras.config.dtype_policy()
    if name == "tpu":
        keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        with contextlib.nullcontext() if name == "default" else strategy.scope():
            yield
    finally:
        keras.config.set_dtype_policy(policy)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this is the one process that writes files."""
    return strategy.extended.should_checkpoint if _has_workers(strategy) else True


def require_agreement(strategy: tf.distribute.Strategy, value: int, what: str) -> None:
    """Waits for every worker, and raises unless they all came with the same `value`."""
    if not _has_workers(strategy):
        return
    values = strategy.gather(strategy.run(lambda: tf.constant([value], tf.int64)), axis=0).numpy()
    if (values != value).any():
        raise RunError(
            f"The workers disagree on {what}. Give them the same flags and data, and an --out on a file "
            "system that they share."
        )


def _has_workers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def _mirrored(replicas: int | None) -> tf.distribute.Strategy:
    if tf.config.list_physical_devices("GPU"):
        kind, reduction = "GPU", None
    else:
        kind, reduction = "CPU", tf.distribute.ReductionToOneDevice()
        replicas = replicas or 2
        # Once TensorFlow has started, its devices are fixed; the count below tells if they are enough.
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * replicas
            )
    devices = [device.name for device in tf.config.list_logical_devices(kind)]
    if replicas and replicas > len(devices):
        raise RunError(f"Expected {replicas} {kind} devices; found {len(devices)}. Lower --replicas.")
    return tf.distribute.MirroredStrategy(devices[:replicas], cross_device_ops=reduction)


def _multi_worker() -> tf.distribute.Strategy:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
    except (LookupError, TypeError, ValueError):
        example = {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}
        raise RunError(
            "--strategy multi-worker expects TF_CONFIG to name the cluster and this process's place in it, "
            f"as in {json.dumps(example)}; got {os.environ.get('TF_CONFIG', 'none')}."
        ) from None
    return tf.distribute.MultiWorkerMirroredStrategy()


def _tpu(name: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise RunError(
            f"Found no TPU at {name!r} ({str(error).strip().partition(chr(10))[0]}). On a TPU VM install "
            "tensorflow-tpu; elsewhere name the TPU with --tpu."
        ) from error
    return tf.distribute.TPUStrategy(resolver)
