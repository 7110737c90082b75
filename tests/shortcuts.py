"""Spares TensorFlow some bookkeeping. Every graph is still traced, optimised and run as it is for a user."""

import keras
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.util import tf_stack

# These tests read the text of errors closely, or what a file records of the code that made it.
REAL_TRACEBACKS = ("test_bad_input", "test_command.py", "tests/export/", "tests/hub/")
# These compare devices, releases or ways to predict, so even single operations run as a user's do.
REAL_EAGER = (
    *REAL_TRACEBACKS,
    *("tests/machines/", "tests/formats/", "tests/manual/", "test_predictor.py", "test_reuse.py", "export"),
)

_extract_stack, _ONE_STACK = tf_stack.extract_stack, tf_stack.extract_stack()


def choose_for(test):
    _set_tracebacks(any(part in test for part in REAL_TRACEBACKS))
    _wrap_eager_operations(any(part in test for part in REAL_EAGER))


def _set_tracebacks(real):
    """Filtering them, and recording where each operation of a graph was made, both slow tracing."""
    for config in tf.debugging, keras.config:
        (config.enable_traceback_filtering if real else config.disable_traceback_filtering)()
    tf_stack.extract_stack = _extract_stack if real else lambda stacklevel=1: _ONE_STACK


def _wrap_eager_operations(real):
    """TensorFlow builds a function around each eager operation's kernel, and again after every new seed.

    Without it the kernels are the same, except that softmax and pooling are not oneDNN's.
    """
    context.ensure_initialized()
    pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, real)
