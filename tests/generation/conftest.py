import pytest
from transformers.generation.utils import DeferredStopCheck

from torch_metaltile.generation import cache, loop, prompt, step


@pytest.fixture(autouse=True)
def synchronous_stock_loop(monkeypatch):
    """On MPS transformers runs a whole token ahead, which draws another random number."""
    monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *args, **kwargs: False)


@pytest.fixture
def small_limits(monkeypatch):
    """So that a short text outgrows the cache, and a short prompt goes in pieces."""
    monkeypatch.setattr(cache, "LEAST_CAPACITY", 8)
    monkeypatch.setattr(prompt, "PIECE", 5)


@pytest.fixture
def recordings(monkeypatch):
    """Gets an item for each tape that is recorded."""
    made, record = [], step.Step._admit
    monkeypatch.setattr(step.Step, "_admit", lambda self: made.append(1) or record(self))
    return made


@pytest.fixture(params=[False, True], ids=["in_turn", "ahead"])
def either_order(request, monkeypatch, device):
    """A CPU too runs a step ahead of the host."""
    monkeypatch.setattr(loop, "_is_asynchronous", lambda device: request.param)
