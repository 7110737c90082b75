"""Stands in for a machine with a GPU: one is listed among the devices, and all work is still the CPU's.

Keras then turns XLA on by itself, and chooses cuDNN's operations and the GPU's layout of channels.
"""

import contextlib
import sys
from unittest import mock

import tensorflow as tf


@contextlib.contextmanager
def listing(kind, lists=("physical", "logical")):
    """Adds a device of this kind to TensorFlow's lists."""
    devices = {
        "physical": tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind),
        "logical": tf.config.LogicalDevice(f"/device:{kind}:0", kind),
    }

    def with_device(real, device):
        return lambda device_type=None: real(device_type) + [device] * (device_type in (None, kind))

    with contextlib.ExitStack() as stack:
        for name in lists:
            function = f"list_{name}_devices"
            patched = with_device(getattr(tf.config, function), devices[name])
            stack.enter_context(mock.patch.object(tf.config, function, patched))
        _forget_devices()
        stack.callback(_forget_devices)
        yield


def _forget_devices():
    """Keras remembers whether it has seen only CPUs. Where it does so depends on its version."""
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.backend.tensorflow") and hasattr(
            vars(module).get("_cpu_only"), "cache_clear"
        ):
            module._cpu_only.cache_clear()


def gpu_machine():
    return listing("GPU")
