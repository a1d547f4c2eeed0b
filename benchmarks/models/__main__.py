"""Microseconds a step on many kinds of model, beside Optax with the epoch in lax.scan."""

from __future__ import annotations

from statistics import geometric_mean

import numpy as np

from ..harness import add_rounds, fastest, interpreter, make_parser, names_from, print_table
from .kinds import MODELS
from .runners import run

RUNNERS = ("pytensor", "optax")


def main() -> None:
    parser = make_parser(__doc__, RUNNERS)
    parser.add_argument("--only", type=names_from(MODELS), default=list(MODELS))
    add_rounds(parser)
    args = parser.parse_args()
    rows, ratios = [["us a step", "downhill", "optax", "ratio"]], []
    for name in args.only:
        calls = {runner: (interpreter(args, runner), run, runner, name) for runner in RUNNERS}
        ours, theirs = fastest(calls, args.rounds).values()
        np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-3, err_msg=name)
        ratios.append(theirs["us"] / ours["us"])
        rows.append([name, f"{ours['us']:.1f}", f"{theirs['us']:.1f}", f"{ratios[-1]:.1f}x"])
    print_table(rows)
    print(f"geometric mean: {geometric_mean(ratios):.2f}x; the losses agree")


if __name__ == "__main__":
    main()
