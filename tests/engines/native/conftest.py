import pytest

from downhill.engines.native.runtime import executable


@pytest.fixture
def plans(monkeypatch):
    """A list that gains each plan that is made."""
    made, plan = [], executable.plan
    monkeypatch.setattr(executable, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made
