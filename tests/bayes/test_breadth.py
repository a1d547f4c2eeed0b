"""A few of the cases that `sweep.py` runs, one or two of each kind."""

import pytest

pytest.importorskip("pymc")


@pytest.mark.parametrize(
    "name",
    [
        "prior VonMises",
        "prior GARCH11",
        "prior LKJCorr",
        "likelihood OrderedProbit",
        "censored Gamma",
        "transform chain",
        "gp hilbert",
        "named axes",
    ],
)
def test_a_model_runs_natively_with_pymcs_value_and_gradient(name):
    from sweep import check

    assert not check(name)


def test_a_users_operation_is_the_only_call():
    from sweep import check

    assert check("custom operation") == ["Cube"]
