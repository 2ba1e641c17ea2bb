import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_metaltile import machine
from torch_metaltile._native import catalogue

from . import virtual_mps

# The workers of pytest-xdist are new processes.
if virtual_mps.MARKER in os.environ:
    virtual_mps.install()

# cuBLAS may add up a long, thin product in 16 bits. The bounds come from a CPU's eager, which never
# does, so they would measure that setting of torch's and not our ops.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

# A run of this many tests uses most of the kernels of any family that it touches.
MANY_TESTS = 100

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
    # For the workers, and whatever a test starts: idle threads that spin would starve the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(min(2, torch.get_num_threads()))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        metafunc.parametrize("device", [chosen] if chosen else machine.devices())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(autouse=True, scope="session")
def whole_families(request):
    """In a long run, the first use of a kernel compiles all of its family together."""
    cpu_entry, mps_source = catalogue.cpu_entry, catalogue.mps_source
    prepare = functools.cache(lambda source: catalogue.cpu.prepare(source.variants))

    def cpu_entry_after_its_family(variant):
        if variant.source in catalogue.sources:
            prepare(variant.source)
        return cpu_entry(variant)

    def mps_source_after_its_family(variant, aligned):
        if variant.source in catalogue.sources:
            virtual_mps.compile_family(variant.source, aligned)
        return mps_source(variant, aligned)

    if len(request.session.items) >= MANY_TESTS:
        catalogue.cpu_entry = cpu_entry_after_its_family
        if virtual_mps.MARKER in os.environ:
            catalogue.mps_source = mps_source_after_its_family
    yield
    # An install without a compiler has only the listed ones.
    unlisted = set(catalogue.used.values()) - set(catalogue.listed())
    assert [variant.name for variant in unlisted] == []


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
