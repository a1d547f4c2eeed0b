"""Wall time to a fixed validation loss on real data, against Optax's Adam.

Needs mlxtend, pytensor-ml, scikit-learn and matplotlib.
"""

from __future__ import annotations

import json
import pickle
from pathlib import Path
from tempfile import TemporaryDirectory

from ..harness import call, interpreter, make_parser, names_from
from .measure import PEER, RATES, measure, medians
from .report import chart, table
from .tasks import TASKS


def main() -> None:
    parser = make_parser(__doc__, ["pytensor", "optax"])
    parser.add_argument("--only", type=names_from(TASKS), default=list(TASKS), metavar="TASKS")
    parser.add_argument("--rules", type=names_from(RATES), default=list(RATES))
    parser.add_argument("--rates", type=Path, help="skip tuning: use the rates in an earlier .json")
    parser.add_argument("--out", type=Path, help="write OUT.json, OUT.txt (the table) and OUT.png")
    parser.add_argument("--rounds", type=int, default=5, help="new processes for each rule")
    args = parser.parse_args()
    earlier = json.loads(args.rates.read_text()) if args.rates else None

    results: dict = {task: {} for task in args.only}
    with TemporaryDirectory() as folder:
        data = Path(folder, "data")  # loaded once: parsing MNIST takes longer than learning it
        for task, row in results.items():
            data.write_bytes(pickle.dumps(TASKS[task].data()))
            rounds: dict = {rule: [] for rule in (PEER, *args.rules)}
            for _ in range(args.rounds):  # in turn, so that a slow spell hits all alike
                for rule, found in rounds.items():
                    python = interpreter(args, "optax" if rule == PEER else "pytensor")
                    known = found[0] if found else earlier and earlier[task][rule]
                    rate = known and known["tuned"]["rate"]
                    found.append(call(python, measure, task, str(data), rule, rate))
            row.update({rule: medians(found) for rule, found in rounds.items()})
            print(table({task: row}), flush=True)
    if args.out:
        args.out.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
        args.out.with_suffix(".txt").write_text(table(results), encoding="utf-8")
        chart(results).savefig(args.out.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
