import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_metaltile import machine

from . import virtual_mps

# The workers of pytest-xdist are new processes.
if virtual_mps.MARKER in os.environ:
    virtual_mps.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests that take a device, on this one")


def pytest_configure(config):
    device = config.getoption("--device")
    if device and device not in machine.devices():
        raise pytest.UsageError(f"there is no {device} device here")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(min(2, torch.get_num_threads()))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        metafunc.parametrize("device", [chosen] if chosen else machine.devices())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
