import pytest
from hypothesis import settings
from support import ENGINES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(params=ENGINES)
def engine(request):
    """Keywords for `minimize` or `build` that choose each engine in turn."""
    return ENGINES[request.param]
