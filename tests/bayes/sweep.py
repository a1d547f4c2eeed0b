"""Checks that models of every kind run natively, with PyMC's own start, values and gradient.

python tests/bayes/sweep.py [PATTERN]
"""

import logging
import re
import sys
import warnings
from functools import partial
from logging.handlers import BufferingHandler

import distributions as each
import numpy as np
import pymc as pm
import pytensor
import structures

from downhill.pymc.density import density_of, flat
from downhill.pymc.start import initial_point

CASES = {
    **{f"prior {x}": partial(each.as_prior, x) for x in [*each.CONTINUOUS, *each.MULTIVARIATE]},
    **{f"likelihood {x}": partial(each.as_likelihood, x) for x in each.ALL},
    **{f"censored {x}": partial(each.censored, x) for x in each.CUT},
    **{f"truncated {x}": partial(each.truncated, x) for x in each.CUT},
    **structures.CASES,
}


class NotInPyMC(Exception):
    """PyMC itself can't build this model, or can't differentiate it."""


def pymcs_answers(name):
    """The model, and at its start and two points nearby: the point, loss, gradient and values."""
    with pm.Model() as model:
        CASES[name]()
    # Python code, with the rewrites that keep values finite.
    mode = pytensor.compile.mode.get_mode("FAST_COMPILE").including("canonicalize", "stabilize")
    outputs = [-model.logp(), -model.dlogp(), *model.unobserved_value_vars]
    compute = model.compile_fn(
        outputs, inputs=model.value_vars, mode=mode, on_unused_input="ignore"
    )
    start, rng = model.initial_point(0), np.random.default_rng(0)
    nearby = [
        {name: np.asarray(x + rng.uniform(-reach, reach, x.shape)) for name, x in start.items()}
        for reach in (0.2, 1)
    ]
    return model, [(point, *compute(point)) for point in [start, *nearby]]


def check(name):
    """Returns the operations that ran as calls of Python code."""
    no_compiler = pytensor.config.change_flags(cxx="")
    with no_compiler, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            model, answers = pymcs_answers(name)
            again = model.initial_point(1)
        except Exception as error:
            raise NotInPyMC(repr(error)) from error
    log, records = logging.getLogger("downhill"), BufferingHandler(1000)
    level = log.level
    log.addHandler(records), log.setLevel(logging.INFO)
    try:
        density = density_of(model)
        start = initial_point(density, None, np.random.default_rng(0))
        if (flat(again) == flat(answers[0][0])).all():  # or PyMC draws it
            np.testing.assert_allclose(flat(start), flat(again), 1e-6, 1e-9, err_msg="start")
        records.flush()
        for point, loss, gradient, *values in answers:
            found = density.gradient(start, "native")(flat(point))
            np.testing.assert_allclose(found[0], loss, 1e-6, 1e-6, err_msg="loss")
            known = np.isfinite(gradient + loss)
            np.testing.assert_allclose(
                found[1][known], gradient[known], 1e-5, 1e-6, err_msg="slope"
            )
            for (label, value), wanted in zip(density.values_at(point).items(), values):
                np.testing.assert_allclose(value, wanted, 1e-6, 1e-9, err_msg=label, strict=True)
    finally:
        log.removeHandler(records), log.setLevel(level)
    lines = "\n".join(record.getMessage() for record in records.buffer)
    assert "library engine" not in lines, lines
    return re.findall("calls the library for (.*)", lines)


def main(pattern=""):
    counts = dict.fromkeys(["native", "with calls", "not in PyMC", "wrong"], 0)
    for name in filter(re.compile(pattern).search, CASES):
        try:
            detail = ", ".join(check(name))
            outcome = "with calls" if detail else "native"
        except Exception as error:
            outcome, detail = (
                "not in PyMC" if isinstance(error, NotInPyMC) else "wrong",
                repr(error),
            )
        counts[outcome] += 1
        print(f"{name:40} {outcome:12} {detail[:400]}".rstrip(), flush=True)
    print(counts)
    return counts["wrong"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
