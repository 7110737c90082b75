import gc
import inspect
import os
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorflow.python.util import tf_stack

# The tests compile many programs and run each a few times, so LLVM need not optimise them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Most tests trace a graph and run it a few times, so a good part of their time goes to optimising it and to
# preparing its tracebacks. They skip both. Subprocesses and the tests below keep the defaults, and so run
# each kind of layer, likelihood and stored method, the export and the command as a user does.
WITH_DEFAULTS = (
    "export/test_saved_model.py",
    "layers/test_layer_contract.py::test_a_draw_is_the_same_function",
    "layers/test_layer_contract.py::test_trains_in_sequential",
    "model/test_model.py::test_bad_input",
    "model/test_model.py::test_what_comes_before",  # A cut graph's unused operations must be optimised away.
    "export/test_device_contract.py::test_recurrent_layers",  # Likewise.
    "formats/test_formats.py",
    "hub/",
    "likelihoods/test_training.py",
    "runner/test_command.py",
    "runner/test_strategies.py::test_two_worker_processes",
)
EXTRACT_STACK, ONE_STACK = tf_stack.extract_stack, tf_stack.extract_stack()


def pytest_collection_modifyitems(items):
    """Skips the tests that open the stored models, on a Keras that is too old to read them."""
    if "input_axes" in inspect.signature(keras.initializers.GlorotUniform).parameters:
        return
    reason = (
        f"Keras {keras.__version__} cannot read the stored models: Keras 3.16 saved them, "
        "with an `input_axes` argument in their initializers"
    )
    for item in items:
        if item.path.parent.name == "formats" and item.name.startswith("test_a_stored_"):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_addoption(parser):
    parser.addoption(
        "--no-shortcuts",
        action="store_true",
        help="run every test with graph optimisation and full tracebacks",
    )


def take_shortcuts(taken):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": taken})
    tf_stack.extract_stack = (lambda stacklevel=1: ONE_STACK) if taken else EXTRACT_STACK
    for config in tf.debugging, keras.config:
        (config.disable_traceback_filtering if taken else config.enable_traceback_filtering)()


def pytest_runtest_setup(item):
    keeps_defaults = any(part in item.nodeid for part in WITH_DEFAULTS)
    take_shortcuts(not (keeps_defaults or item.config.getoption("--no-shortcuts")))
    gc.collect()
    gc.freeze()  # Exempts what earlier tests left from garbage collection, which Keras runs often.


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real data sets in ../shared/data, which are not part of the repository")
    return SHARED_DATA


@pytest.fixture(scope="session")
def digits():
    """x_train, x_test, y_train, y_test, with pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    return train_test_split((x / 16).astype("float32"), y, test_size=0.2, random_state=0)


@pytest.fixture
def two_replicas():
    return tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], cross_device_ops=tf.distribute.ReductionToOneDevice()
    )
