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

from tests import shortcuts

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
gc.set_threshold(20_000)  # Tracing makes many objects that last.

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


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


def pytest_runtest_setup(item):
    shortcuts.choose_for(item.nodeid)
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
