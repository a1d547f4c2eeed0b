"""Two real ranks on this machine, against one process on the joined batches."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import ranks
from ranks import CASES, JOINED, batches, fit
from support import ENGINES, bowl

import downhill

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([sys.prefix + "/bin", *os.get_exec_path()]))
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def launch(job, folder):
    command = [MPIEXEC, "-n", "2", sys.executable, ranks.__file__, job, str(folder)]
    limit = {"MPIEXEC_TIMEOUT": "120", "OMP_NUM_THREADS": "1"}  # so a hang leaves no rank behind
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, env={**os.environ, **limit}, **options)
    assert "TIMED OUT" not in done.stdout
    return done.returncode, done.stdout


def assert_close(found, expected):
    assert found["ending"] == expected["ending"]
    for part in ("values", "monitors"):
        np.testing.assert_allclose(found[part], expected[part], rtol=1e-8, atol=1e-12)


@needs_mpi
def test_two_ranks(tmp_path):
    """One launch serves all these checks, because each launch imports the graph library twice."""
    status, output = launch("survey", tmp_path)
    assert status == 0, output
    found, other = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    assert (found.pop("mask") != other.pop("mask")).sum() > 5
    np.testing.assert_equal(found, other)
    assert output.count("SGD trains") == 1

    whole = batches(None, JOINED)
    for name, engine in CASES:
        print(name, engine)
        assert_close(found[name, engine], fit(name, ENGINES[engine], batches(name, JOINED), whole))
    assert found["early stopping", "native"]["ending"][::2] == ("patience", "native")
    assert found["diverging", "native"]["ending"][0] == "diverged"
    assert_close(found["lists"], found["adam", "library"])
    assert_close(found["streams"], fit("adam", ENGINES["library"], iter(whole), whole))

    np.testing.assert_equal(found["resumed"], found["unbroken"])
    np.testing.assert_equal(found["after ctrl-c"], found["unbroken"])
    assert found["ctrl-c"]["ending"][0] == "interrupted"
    assert found["callback"]["ending"][:2] == ("callback", 8)
    assert found["time"]["ending"][0] == "max_seconds"
    assert "max_updates is 0 on rank 0 and 1 on rank 1" in found["mismatch"]
    assert "ranks.py is damaged" in found["damaged"]

    # The mean loss is 1.5 w², and three steps made three all-reduces of the gradient.
    assert found["gradient"] == pytest.approx(100 * 15**2)
    assert found["break"] == (3, pytest.approx(5 * 0.7**3), 3)
    assert np.load(tmp_path / "together.npz")["model/w"] == 2.5
    assert output.count("too far apart to save") == 1


@needs_mpi
def test_a_killed_rank_ends_the_job_and_the_checkpoint_resumes(tmp_path):
    assert launch("kill", tmp_path)[0] != 0
    status, output = launch("resume", tmp_path)
    assert status == 0, output

    train = ranks.shard(None, 0)
    with pytest.raises(ValueError, match="2 ranks, and this run has 1"):
        options = {"noise": ranks.dropout, "checkpoint": tmp_path / "run.npz"}
        fit("adam", ENGINES["library"], train, None, **options)


@needs_mpi
@pytest.mark.parametrize(
    ("job", "message"),
    [("caught_error", "rank 1 has left"), ("error_in_the_loop", "ZeroDivisionError")],
)
def test_an_error_on_one_rank_ends_the_job_with_a_message(tmp_path, job, message):
    status, output = launch(job, tmp_path)
    assert status != 0
    assert message in output


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        downhill.build("sgd", bowl()[1], comm=object())
