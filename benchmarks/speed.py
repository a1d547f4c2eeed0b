"""Time per step of downhill and its peers, each in its own process."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean

from . import harness
from .runners import interface, symbolic
from .structured import runners as structured
from .structured.kinds import MODELS as STRUCTURED
from .workloads import HELD_OUT, MAIN, WORKLOADS, Workload

# Each runner and the interpreter that it needs.
RUNNERS = {
    "ours": "pytensor",
    "ours-theano": "theano",
    "optax": "optax",
    "pytensor": "pytensor",
    "torch": "torch",
    "theano": "theano",
    "original": "original",
}
OURS = ("ours", "ours-theano")
MEAN_TARGET, THEANO_TARGET = 2, 4


def applies(runner: str, work: Workload) -> bool:
    if work.model in STRUCTURED:
        return runner in (*OURS, "optax", "torch")
    if work.by_hand_only:
        return runner not in ("optax", "torch")
    return runner != "theano"


def time_runner(name: str, runner: str) -> dict:
    work = WORKLOADS[name]
    if work.model in STRUCTURED:
        variants = structured.variants(work, RUNNERS[runner])
    elif runner in OURS:
        variants = [interface.ours(work, RUNNERS[runner])]
    elif runner == "original":
        variants = [interface.original(work)]
    elif runner == "optax":
        from .runners.with_optax import scanned, stepped

        variants = [scanned(work), stepped(work)] if work.batch else [scanned(work)]
    elif runner == "torch":
        from .runners.with_torch import train

        variants = [train(work)]
    else:
        variants = [symbolic.by_hand(work, runner)]
    best = min((harness.measure(v, work.steps) for v in variants), key=lambda r: r["us"])
    if runner in OURS:
        interface.confirm_native_engine()
    if runner in ("theano", "original") and not sys.modules["theano"].config.blas.ldflags:
        best["warning"] = "Theano links no BLAS; see benchmarks/README.rst"
    return best


def fastest_peer(work: Workload, row: dict) -> str | None:
    if work.by_hand_only:
        return "pytensor" if "pytensor" in row else None
    peers = [runner for runner in row if runner not in OURS]
    return min(peers, key=lambda runner: row[runner]["us"], default=None)


def is_outclassed(work: Workload, row: dict, runner: str) -> bool:
    """Whether a peer took over twice as long as another, so that no further round would matter."""
    peer = fastest_peer(work, row)
    return runner in ("optax", "pytensor", "torch") and (speedup(row, peer, runner) or 0) > 2


def speedup(row: dict, runner: str | None, over: str | None) -> float | None:
    return row[over]["us"] / row[runner]["us"] if runner in row and over in row else None


def loss_tolerance(work: Workload, runner: str) -> float:
    if runner == "original" and work.algo in ("nag", "adam"):
        return 0.25  # its versions of these rules differ from the published ones
    return 0.05 if work.dropout else 0.002


def disagreements(work: Workload, row: dict) -> list[str]:
    """Describe each runner whose first epochs' losses differ from a trusted peer's."""
    trusted = next((r for r in ("pytensor", "optax", "torch", *RUNNERS) if r in row), None)
    return [
        f"{work.name}: {runner} reached {result['losses']}, {trusted} {row[trusted]['losses']}"
        for runner, result in row.items()
        if not all(
            abs(loss - wanted) <= loss_tolerance(work, runner) * abs(wanted)
            for loss, wanted in zip(result["losses"], row[trusted]["losses"])
        )
    ]


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _print_mean(label: str, ratios: list, target: float) -> None:
    ratios = [ratio for ratio in ratios if ratio]
    if ratios:
        mean = _times(geometric_mean(ratios))
        print(f"geometric mean of {len(ratios)} {label}: {mean} (target {target}x)")


def report(results: dict) -> None:
    runners = [runner for runner in RUNNERS if any(runner in row for row in results.values())]
    table = [["us a step", *runners, "fastest peer", "ratio", "target", "", "on Theano"]]
    over_peer, over_original, notes = [], [], []
    for name, row in results.items():
        work = WORKLOADS[name]
        peer = fastest_peer(work, row)
        ratio = speedup(row, "ours", peer)
        on_theano = speedup(row, "ours-theano", "theano" if work.by_hand_only else "original")
        times = [f"{row[r]['us']:.2f}" if r in row else "-" for r in runners]
        verdict = "MISS" if ratio and work.target and ratio < work.target else ""
        ratios = [_times(ratio), _times(work.target), verdict, _times(on_theano)]
        table.append([name, *times, peer or "-", *ratios])
        if work.model in STRUCTURED and {"ours", "optax"} <= row.keys():
            ours, theirs = row["ours"]["wait"], row["optax"]["wait"]
            notes.append(
                f"{name}: waits {ours:.2f} s, {_times(ours / theirs)} Optax's (target: under 3x)"
            )
        if work.in_mean:
            over_peer.append(ratio)
            over_original.append(on_theano)
        if "ours" in row and "ours" in results.get(work.tenfold_of, {}):
            growth = row["ours"]["us"] / results[work.tenfold_of]["ours"]["us"]
            notes.append(f"{name}: a step takes {_times(growth)} as long (target: flat)")
    harness.print_table(table)
    if "ours-theano" in runners:
        print("'on Theano' is against the original; for recurrent and sparse, Theano by hand")
    _print_mean("dense and factor models against the fastest peer", over_peer, MEAN_TARGET)
    _print_mean("on Theano against the original", over_original, THEANO_TARGET)
    warnings = {r["warning"] for row in results.values() for r in row.values() if "warning" in r}
    for note in [*notes, *warnings]:
        print(note)


def summarize(results: dict, problems: list[str]) -> None:
    """Say what was checked, and end with the figures over all that was compared."""
    ratios, unchecked = {}, []
    for name, row in results.items():
        ratio = speedup(row, "ours", fastest_peer(WORKLOADS[name], row))
        if ratio and not WORKLOADS[name].tenfold_of:
            ratios[name] = ratio
        if not (row.keys() & set(OURS) and row.keys() - set(OURS)):
            unchecked.append(name)
    if unchecked:
        print(f"downhill and a peer didn't both run, so unchecked: {', '.join(unchecked)}")
    if problems:
        print("\n".join(problems))
    elif len(unchecked) < len(results):
        print(f"the losses agree on {len(results) - len(unchecked)} workloads, all run natively")
    if ratios:
        kinds, lowest = {WORKLOADS[name].model for name in ratios}, min(ratios, key=ratios.get)
        print(
            f"against the fastest peer, over {len(ratios)} workloads of {len(kinds)} kinds: "
            f"geometric mean {_times(geometric_mean(ratios.values()))}, "
            f"lowest {_times(ratios[lowest])} ({lowest})"
        )


def parse_args() -> argparse.Namespace:
    parser = harness.make_parser(__doc__, harness.INTERPRETERS)
    parser.add_argument("--only", type=harness.names_from(WORKLOADS), metavar="NAME,...")
    parser.add_argument("--held-out", action="store_true", help="other sizes and activations")
    parser.add_argument("--runners", type=harness.names_from(RUNNERS), metavar="NAME,...")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument(
        "--against", type=Path, metavar="FILE", help="reuse saved peers, and run only ours"
    )
    harness.add_rounds(parser)
    return parser.parse_args()


def main() -> int:
    args = parse_args()
    saved = json.loads(args.against.read_text()) if args.against else {}
    results, problems = {}, []
    for name in args.only or [work.name for work in (HELD_OUT if args.held_out else MAIN)]:
        work = WORKLOADS[name]
        runners = args.runners or (OURS if args.against else RUNNERS)
        stale = {*OURS, *runners}
        row = results[name] = {r: v for r, v in saved.get(name, {}).items() if r not in stale}
        for runner in [*runners] * args.rounds:
            if not applies(runner, work) or f"{name}: {runner} failed" in problems:
                continue
            if is_outclassed(work, row, runner):
                continue
            python = harness.interpreter(args, RUNNERS[runner])
            try:
                found = harness.call(python, time_runner, name, runner)
                print(f"{name} {runner}: {found['us']:.2f} us", file=sys.stderr)
                if runner not in row or found["us"] < row[runner]["us"]:
                    row[runner] = found
            except harness.Failed as error:
                print(error, file=sys.stderr)
                row.pop(runner, None)
                problems.append(f"{name}: {runner} failed")
        problems += disagreements(work, row)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    report(results)
    summarize(results, problems)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
