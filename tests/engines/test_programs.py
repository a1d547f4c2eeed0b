"""What every engine promises."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from support import T, function, generator, lib, normal, scan, stream

from downhill import graph
from downhill.data.batches import ONCE, Batches
from downhill.engines import Engine, Step

LIBRARY = graph.library_of(lib.shared(0.0))
WITH_JAX = LIBRARY.name == "pytensor" and importlib.util.find_spec("jax")
ENGINES = ["native", "library", *["jax"] * bool(WITH_JAX)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("with_outputs", [False, True])
def test_arrays_are_those_of_the_last_batch_before_its_updates(engine, with_outputs):
    x, w = T.dmatrix(), lib.shared(np.ones(3))
    arrays = [(x * w).T, w, T.cast(x, "int32"), x > 7, x.sum(), x[:0], x.shape]
    step = Step(LIBRARY, [x], [x.sum()] * with_outputs, {w: w + 1}, arrays=arrays)
    program = Engine(engine).compile(step, "a test")
    data = np.arange(12.0).reshape(4, 3)
    rows = program.run(Batches([data], [0], np.array([0, 2]), 2))
    assert rows.tolist() == ([[15], [51]] if with_outputs else [[], []])
    last = data[2:]
    expected = [2 * last.T, [2, 2, 2], last, last > 7, 51, last[:0], [2, 3]]
    for variable, found, value in zip(arrays, program.arrays, expected):
        assert (found.dtype, found.shape) == (variable.dtype, np.shape(value))
        np.testing.assert_array_equal(found, value)
    program.run(Batches([data], None, ONCE, 4))
    np.testing.assert_array_equal(program.arrays[0], 3 * data.T)
    assert program.engine == engine


@pytest.mark.parametrize("engine", ENGINES)
def test_a_generator_that_is_updated_to_itself_repeats_its_draws(engine):
    draws = stream().normal(size=(3,))
    (generator,) = graph.leaves([draws])
    step = Step(LIBRARY, [], [draws.sum()], {generator: generator})
    program = Engine(engine).compile(step, "a test")
    rows = [program.run(Batches([], None, np.zeros(2, np.int64), 1)) for _ in range(2)]
    assert len(set(np.ravel(rows))) == 1


@pytest.mark.skipif(not WITH_JAX, reason="needs JAX")
def test_importing_the_jax_engine_changes_no_setting():
    code = "import jax, downhill.graph.to_jax; assert not jax.config.jax_enable_x64"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(LIBRARY.name == "theano", reason="Theano's loops carry every generator")
def test_a_generator_that_a_loop_does_not_carry_advances_all_the_same():
    rng = generator()
    draws = scan(lambda x: x * normal(rng, 3)[1], T.ones(2))[0]
    step = function([], draws, LIBRARY.implicit_updates([draws]))
    np.testing.assert_allclose([step(), step()], np.random.default_rng(0).normal(size=(2, 3)))
