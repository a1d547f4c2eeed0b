import pytest

from downhill.engines.native.runtime import arena, executable


@pytest.fixture(autouse=True)
def spoilt_arenas(monkeypatch):
    """Memory that no kernel has written holds NaN as floats, and huge numbers as integers."""
    allocate = arena.Arena.allocate

    def spoilt(self, size):
        allocate(self, size)
        self.array[::2], self.array[1::2] = 0xFF, 0x7F

    monkeypatch.setattr(arena.Arena, "allocate", spoilt)


@pytest.fixture
def plans(monkeypatch):
    """A list that gains each plan that is made."""
    made, plan = [], executable.plan
    monkeypatch.setattr(executable, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made
