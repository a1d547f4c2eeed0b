import pytest
from support import ENGINES, bowl

import downhill

figure = pytest.importorskip("matplotlib.figure")


def drawn(offset=0, **options):
    options = {"algo": "sgd", "learning_rate": 0.25, "validate_every": 2, **options}
    result = downhill.minimize(
        bowl([4])[1] + offset, progress=False, **options, **ENGINES["library"]
    )
    ax = result.plot(figure.Figure().subplots())
    return ax, [line.get_xydata().tolist() for line in ax.lines]


def test_both_curves_and_the_best_point():
    ax, (train, valid, best) = drawn(max_updates=3)
    assert train == [[1, 16], [2, 4], [3, 1]]
    assert valid == [[2, 1], [3, 0.25]]
    assert best == [[3, 0.25]]
    assert ax.get_yscale() == "log"


def test_negative_losses_get_a_linear_axis():
    assert drawn(-2, max_updates=3)[0].get_yscale() == "linear"


def test_a_run_of_no_epochs():
    assert drawn(max_updates=0)[1] == [[], [], [[0, 16]]]
