"""Starts TensorFlow without its log messages. `TF_CPP_MIN_LOG_LEVEL=0` shows them."""

import importlib
import logging
import os
import platform
import sys
import tempfile
from pathlib import Path


def silence_tensorflow() -> None:
    """Lowers the C++ log level. It must come before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def speed_up_convolutions(*, only_on_intel: bool = False) -> None:
    """Turns on oneDNN, which TensorFlow leaves off on most x86 CPUs. It must come before the import."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or "tensorflow" in sys.modules:
        return
    if not only_on_intel or b"GenuineIntel" in Path("/proc/cpuinfo").read_bytes():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def import_tensorflow_quietly() -> None:
    """Imports TensorFlow and TFP, and shows what they wrote to standard error only if that fails.

    Their first lines come from C++ before any log level applies, so the file descriptor itself is diverted.
    """
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        return
    sys.stderr.flush()
    screen = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
            importlib.import_module("tensorflow_probability.python.distributions")
        except BaseException:
            held.seek(0)
            os.write(screen, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(screen, 2)
            os.close(screen)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
