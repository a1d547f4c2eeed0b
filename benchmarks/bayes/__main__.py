"""`downhill.pymc` against PyMC and NumPyro. Each process starts with empty caches."""

from statistics import geometric_mean

from .. import harness
from ..startup import call_cold
from . import models, runners

FITS = [("hierarchical", "advi"), ("hierarchical", "fullrank_advi"), ("minibatches", "advi")]


def afresh(python, function, *args):
    return call_cold(python, function, *args)[1]


def compare_modes(python, names):
    rows, ratios = [["find_MAP", "downhill s", "PyMC s", "ratio", "gain in log density"]], []
    for name in names:
        ours, theirs = (afresh(python, runners.find_map, x, name) for x in ("downhill", "pymc"))
        ratios.append(theirs[0] / ours[0])
        figures = f"{ours[0]:.2f}", f"{theirs[0]:.2f}", f"{ratios[-1]:.1f}"
        rows.append([name, *figures, f"{ours[1] - theirs[1]:.1e}"])
    harness.print_table([*rows, ["geometric mean", "", "", f"{geometric_mean(ratios):.1f}", ""]])


def compare_steps(python):
    libraries = "downhill", "numpyro", "pymc"
    rows = [["ADVI", *(f"{x} {unit}" for unit in ("µs a step", "wait s") for x in libraries)]]
    for fit in FITS:
        steps, waits = zip(*(afresh(python, runners.advi, x, *fit) for x in libraries))
        rows.append([", ".join(fit), *(f"{x:.1f}" for x in (*steps, *waits))])
    harness.print_table(rows)


def main():
    parser = harness.make_parser(__doc__, ["pytensor"])
    parser.add_argument("--only", choices=["map", "advi"])
    parser.add_argument("--models", type=harness.names_from(models.KINDS), default=[*models.KINDS])
    args = parser.parse_args()
    python = harness.interpreter(args, "pytensor")
    if args.only != "advi":
        compare_modes(python, args.models)
    if args.only != "map":
        compare_steps(python)


if __name__ == "__main__":
    main()
