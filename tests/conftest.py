import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from support import ENGINES

from downhill.engines import Engine

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# For the scripts that tests start as processes.
os.environ["PYTHONPATH"] = f"{Path(__file__).parent}{os.pathsep}{Path(__file__).parent.parent}"

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    # Theano's own use of it, which `pytest.warns` passes on without saying where it came from.
    config.addinivalue_line("filterwarnings", "ignore:`np.complex` is a deprecated alias")


@pytest.fixture(autouse=True)
def repeatable_draws(monkeypatch):
    """Seeds every NumPy generator that is given no seed, such as a default shuffle's."""
    entropy = random.Random(int(os.environ.get("DOWNHILL_TEST_SEED", 0)))
    monkeypatch.setattr(np.random.bit_generator, "randbits", entropy.getrandbits)
    np.random.seed(entropy.getrandbits(32))


@pytest.fixture(params=ENGINES)
def engine(request):
    """Keywords for `minimize` or `build` that choose each engine in turn."""
    return ENGINES[request.param]


@pytest.fixture
def compiled(monkeypatch):
    """A list that gains the purpose of each program that an engine is asked to compile."""
    purposes, compile_ = [], Engine.compile

    def counting(self, step, purpose):
        purposes.append(purpose)
        return compile_(self, step, purpose)

    monkeypatch.setattr(Engine, "compile", counting)
    return purposes
