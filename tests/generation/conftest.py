import pytest

from torch_metaltile.generation import cache, prompt, step


@pytest.fixture
def small_limits(monkeypatch):
    """So that a short text outgrows the cache, and a short prompt goes in pieces."""
    monkeypatch.setattr(cache, "LEAST_CAPACITY", 8)
    monkeypatch.setattr(prompt, "PIECE", 5)


@pytest.fixture
def recordings(monkeypatch):
    """Gets an item for each tape that is recorded."""
    made, record = [], step.Step._record
    monkeypatch.setattr(step.Step, "_record", lambda self: made.append(1) or record(self))
    return made


@pytest.fixture(params=[False, True], ids=["in_turn", "ahead"])
def either_order(request, monkeypatch, device):
    """A CPU too runs a step ahead of the host."""
    from torch_metaltile.generation import loop

    monkeypatch.setattr(loop, "_is_asynchronous", lambda device: request.param)
