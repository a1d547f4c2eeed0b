"""Throughput of one rank and of two on this machine, against torch's DistributedDataParallel."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from .harness import ROOT, Failed, epoch_times, interpreter, make_parser, print_table
from .workloads import WORKLOADS, Workload, initial_params, make_data

EPOCHS = 8
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def shard(work: Workload, rank: int, ranks: int) -> list[np.ndarray]:
    whole = make_data(replace(work, batch=work.batch * ranks))
    return [np.ascontiguousarray(array[rank::ranks]) for array in whole]


def report(epochs: Iterator[float], rank: int) -> None:
    """All ranks run the same number of epochs, so none decides by its own clock."""
    seconds, losses = zip(*itertools.islice(epoch_times(epochs), EPOCHS))
    if rank == 0:
        print("\n" + json.dumps({"seconds": min(seconds[1:]), "loss": losses[1]}))


def ours(work: Workload) -> None:
    from mpi4py import MPI

    import downhill

    from .runners.interface import NEVER, dataset, rule_options
    from .runners.symbolic import Graph

    comm, graph = MPI.COMM_WORLD, Graph(work, "pytensor")
    opt = downhill.build(work.algo, graph.loss, graph.params, graph.inputs, comm=comm)
    data = dataset(work, shard(work, comm.rank, comm.size))
    epochs = opt.iterate(data, validate_every=NEVER, progress=False, **rule_options(work))
    report((monitors["loss"] for monitors, _ in epochs), comm.rank)
    epochs.close()


def with_torch(work: Workload, rank: int, ranks: int, store: str) -> None:
    import torch
    from torch import distributed, nn

    from .runners.with_torch import RULES, mlp

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.params = nn.ParameterList(map(torch.from_numpy, initial_params(work)))

        def forward(self, x, y):
            return mlp(work, list(self.params), x, y)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    model = Model()
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = RULES[work.algo](model.parameters(), work.rate)
    x, y = map(torch.from_numpy, shard(work, rank, ranks))

    def epoch() -> float:
        total = torch.zeros(())
        for batch in zip(x.split(work.batch), y.long().split(work.batch)):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        distributed.all_reduce(total)
        return total.item() / (ranks * work.steps)

    report(iter(epoch, None), rank)
    distributed.destroy_process_group()


def run_together(commands: list[list[str]]) -> dict:
    """Start all `commands`, and return what the first one reports."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, **ONE_THREAD, "GLOO_SOCKET_IFNAME": loopback}
    options = {"cwd": ROOT, "env": env, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **options) for command in commands]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise Failed(" ".join(commands[0]))
    return json.loads(outputs[0].splitlines()[-1])


def time_ours(python: str, batch: int, ranks: int) -> dict:
    mpiexec = shutil.which("mpiexec", path=str(Path(python).parent)) or "mpiexec"
    worker = [python, "-m", "benchmarks.mpi", f"--batch={batch}", "--worker", "ours"]
    return run_together([[mpiexec, "-n", str(ranks), *worker]])


def time_torch(python: str, batch: int, ranks: int) -> dict:
    worker = [python, "-m", "benchmarks.mpi", f"--batch={batch}", "--worker", "torch"]
    with tempfile.TemporaryDirectory() as folder:
        return run_together(
            [[*worker, str(rank), str(ranks), f"{folder}/store"] for rank in range(ranks)]
        )


def main() -> None:
    parser = make_parser(__doc__, ("pytensor", "torch"))
    parser.add_argument("--batch", type=int, default=512, help="rows a rank (default: 512)")
    parser.add_argument("--worker", nargs="+", help="used by the processes that this one starts")
    args = parser.parse_args()
    work = replace(WORKLOADS["large"], batch=args.batch)
    if args.worker == ["ours"]:
        return ours(work)
    if args.worker:
        _, rank, ranks, store = args.worker
        return with_torch(work, int(rank), int(ranks), store)

    rows, losses = [["", "rows/s, 1 rank", "rows/s, 2 ranks", "gain"]], []
    for name, timer, python in (
        ("downhill", time_ours, interpreter(args, "pytensor")),
        ("torch DDP", time_torch, interpreter(args, "torch")),
    ):
        found = {ranks: timer(python, work.batch, ranks) for ranks in (1, 2)}
        one, two = (n * work.batch * work.steps / found[n]["seconds"] for n in found)
        rows.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}x"])
        losses.append([result["loss"] for result in found.values()])
    print_table(rows)
    if not np.allclose(*losses, rtol=1e-3):
        sys.exit(f"the losses of the second epoch disagree: {losses}")


if __name__ == "__main__":
    main()
