import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import T, build, shared, train

import downhill

X = np.random.RandomState(0).randn(700, 3)
Y = X @ [1.0, -2.0, 3.0]


def model():
    x, y, w = T.dmatrix("x"), T.dvector("y"), shared([1, 2, 3], "w")
    return x, T.dot(x, w), ((T.dot(x, w) - y) ** 2).mean()


@pytest.mark.parametrize(
    "data",
    [X, [X], {"x": X}, {"y": Y, "x": X}, downhill.Dataset([X], batch_size=9, shuffle="rows")],
)
def test_all_rows_come_in_order(data, engine):
    _, fitted, loss = model()
    assert_allclose(build(loss, **engine).predict(fitted, data), X @ [1, 2, 3])


def test_outputs_keep_their_form_dtype_and_axes(engine):
    x, fitted, loss = model()
    found = build(loss, **engine).predict({"top": x.argmax(axis=1), "turned": x.T}, X)
    assert_array_equal(found["top"], X.argmax(axis=1))
    assert found["top"].dtype == "int64"
    assert_array_equal(found["turned"], X.T)


def test_what_depends_on_other_rows_is_not_cut(engine):
    _, fitted, loss = model()
    outputs = [T.cumsum(fitted), fitted - fitted.mean(), fitted.max()]
    rows = X @ [1, 2, 3]
    for output, expected in zip(outputs, [rows.cumsum(), rows - rows.mean(), rows.max()]):
        assert_allclose(build(loss, **engine).predict(output, X), expected)


def test_during_a_run_it_sees_what_is_validated():
    _, fitted, loss = model()
    seen = []

    def compare(run):
        seen.append((((run.optimizer.predict(fitted, X) - Y) ** 2).mean(), run.valid["loss"]))

    options = {"average": 0.99, "learning_rate": 0.01, "validate_every": 1, "max_updates": 3}
    train(loss, [X, Y], callbacks=[compare], **options)
    assert_allclose(*np.transpose(seen))
    assert len(seen) == 3
