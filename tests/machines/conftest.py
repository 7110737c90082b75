import pytest

from tests.export.conftest import assert_exports, runtimes  # noqa: F401
from tests.machines.gpu import gpu_machine
from tests.machines.tpu import tpu_machine


@pytest.fixture
def gpu():
    with gpu_machine():
        yield


@pytest.fixture
def tpu():
    with tpu_machine() as machine:
        yield machine
