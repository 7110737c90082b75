"""Keras layers and models that know what they do not know."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from bayesian_layers._compat.backend import require_tensorflow_backend
from bayesian_layers._compat.command import started_as_command


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name != "experiments":
        api = importlib.import_module("bayesian_layers._api")
        if name in getattr(api, "__all__", ()):
            return getattr(api, name)
    raise AttributeError(f"module 'bayesian_layers' has no attribute {name!r}")


if TYPE_CHECKING or not started_as_command():
    require_tensorflow_backend()
    from bayesian_layers._api import *  # noqa: F403
    from bayesian_layers._api import __all__ as __all__
else:
    os.environ["KERAS_BACKEND"] = "tensorflow"  # The command runs no Keras code of the user's.
