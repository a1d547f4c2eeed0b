import csv
import json
import pickle
import struct
import sys

import numpy as np
import pytest
from support import ENGINES, bowl, shared

import downhill
from downhill.callbacks import CSVLog, ReduceOnPlateau, TensorBoard

OPTIONS = {"algo": "sgd", "progress": False, "patience": None, "validate_every": 1}


def descend(*callbacks, **options):
    options = {**OPTIONS, **ENGINES["library"], "learning_rate": 0.1, "max_updates": 6, **options}
    return downhill.minimize(bowl()[1], callbacks=callbacks, **options)


def rates_when_validation_gives(losses, plateau, engine, **options):
    """The rate of each epoch. `losses` follow each epoch, up to the last but one."""
    w, score = shared(0.0, "w"), shared(1e9, "score")
    optimizer = downhill.build("sgd", w, valid_loss=score, **engine)
    options = {"learning_rate": 1, "patience": None, "validate_every": 1, **options}
    epochs = optimizer.iterate(progress=False, callbacks=[plateau], **options)
    positions = [0]
    for loss, _ in zip([*losses, 0], epochs):
        score.set_value(np.float64(loss))
        positions.append(float(w.get_value()))
    return -np.diff(positions)


def test_plateau_cuts_after_its_patience_and_down_to_its_floor(engine):
    plateau = ReduceOnPlateau(0.5, patience=1, min_rate=0.2)
    rates = rates_when_validation_gives([3, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1], plateau, engine)
    np.testing.assert_allclose(rates, [1] * 4 + [0.5] * 3 + [0.25] * 2 + [0.2] * 3)


def test_plateau_matches_torch():
    torch = pytest.importorskip("torch")
    losses = 10 + np.random.RandomState(0).randn(80).cumsum() * 0.3
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.7, patience=2, threshold=0.01, cooldown=3
    )
    expected = [1]
    for loss in losses:
        theirs.step(loss)
        expected.append(optimizer.param_groups[0]["lr"])
    ours = ReduceOnPlateau(0.7, patience=2, min_improvement=0.01, cooldown=3)
    assert expected[-1] < 0.5
    np.testing.assert_allclose(
        rates_when_validation_gives(losses, ours, ENGINES["library"]), expected
    )


def test_plateau_scales_groups_and_schedules_once(engine):
    a, b, c = (shared(0.0, name) for name in "abc")
    rate = shared(8.0)
    downhill.minimize(
        a + b + c,
        valid_loss=0 * a,
        learning_rate=downhill.schedules.linear(1, 4, 3),
        groups=[{"params": p, "learning_rate": rate} for p in (b, c)],
        callbacks=[ReduceOnPlateau(0.5, patience=0)],
        max_updates=4,
        restore_best=False,
        **OPTIONS,
        **engine,
    )
    assert a.get_value() == pytest.approx(-(1 + 2 + 3 / 2 + 4 / 4))
    assert b.get_value() == c.get_value() == -(8 + 8 + 4 + 2)


def test_plateau_starts_afresh_with_each_run():
    plateau = ReduceOnPlateau(patience=0)
    descend(plateau)
    assert {row["learning_rate"] for row in descend(plateau).history} == {0.1}


def test_plateau_names_what_is_wrong():
    with pytest.raises(ValueError, match="factor"):
        ReduceOnPlateau(2)
    with pytest.raises(ValueError, match="cooldown"):
        ReduceOnPlateau(cooldown=-1)
    with pytest.raises(ValueError, match="no monitor 'error'; choose from loss"):
        descend(ReduceOnPlateau(monitor="error"))
    with pytest.warns(UserWarning, match="patience=1 may stop"):
        descend(ReduceOnPlateau(), patience=1)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_holds_the_history(tmp_path):
    path, name = tmp_path / "new" / "log.csv", '=1+1,"é"\nx'
    w, loss = bowl()
    result = downhill.minimize(
        loss,
        monitors={name: w},
        callbacks=[CSVLog(path)],
        max_updates=5,
        **{**OPTIONS, "validate_every": 2},
        **ENGINES["library"],
    )
    rows = read(path)
    assert f"train_{name}" in rows[0]
    assert (rows[0]["epoch"], rows[0]["valid_loss"]) == ("1", "")
    parsed = [{key: float(text or "nan") for key, text in row.items()} for row in rows]
    np.testing.assert_equal(parsed, result.history)


def test_csv_replaces_unless_it_appends(tmp_path):
    path = tmp_path / "log.csv"
    descend(CSVLog(path))
    log = CSVLog(path)
    descend(log, max_updates=2)
    descend(pickle.loads(pickle.dumps(log)), max_updates=1)
    descend(CSVLog(path, append=True), max_updates=3)
    assert [row["epoch"] for row in read(path)] == list("121123")
    with pytest.raises(ValueError, match="other columns"):
        descend(CSVLog(path, append=True), monitor_gradients=True)
    assert len(read(path)) == 6


def test_a_resumed_run_logs_and_cuts_as_an_unbroken_one(tmp_path):
    def run(name, epochs):
        callbacks = [ReduceOnPlateau(0.5, 4), CSVLog(tmp_path / f"{name}.csv")]
        descend(*callbacks, learning_rate=1, max_updates=epochs, checkpoint=tmp_path / name)
        json.dumps([callback.state_dict() for callback in callbacks], allow_nan=False)
        return read(tmp_path / f"{name}.csv")

    first = run("broken", 4)
    saved = (tmp_path / "broken").read_bytes()
    # What a kill leaves: an old checkpoint, rows after it, and half a row.
    run("broken", 7)
    (tmp_path / "broken").write_bytes(saved)
    with open(tmp_path / "broken.csv", "a") as file:
        file.write("8,8,0.")
    resumed, whole = run("broken", 12), run("whole", 12)
    assert resumed[:4] == first
    assert [{**r, "seconds": 0} for r in resumed] == [{**r, "seconds": 0} for r in whole]
    assert [row["learning_rate"] for row in resumed] == ["1.0"] * 6 + ["0.5"] * 6


def test_csv_warns_of_rows_lost_since_the_checkpoint(tmp_path):
    log = CSVLog(tmp_path / "log.csv")
    log.load_state_dict({"bytes": 500})
    with pytest.warns(UserWarning, match="lost rows"):
        descend(log)
    assert len(read(log.path)) == 6


def test_tensorboard_events_hold_the_history(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    history = descend(TensorBoard(tmp_path), validate_every=3).history
    (path,) = tmp_path.iterdir()
    data, logged = path.read_bytes(), {}
    while data:  # a record is its length, a checksum, the event and another checksum
        (length,) = struct.unpack_from("<Q", data)
        event, data = events.Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            logged[value.tag.replace("/", "_"), event.step] = value.simple_value
    columns = ("learning_rate", "train_loss", "valid_loss")
    expected = {(k, row["epoch"]): row[k] for row in history for k in columns if row[k] >= 0}
    assert logged == pytest.approx(expected)


def test_a_missing_extra_gives_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        TensorBoard(tmp_path)


@pytest.mark.parametrize("name", ["a\rb", "a\nb", 'a,"b'])
def test_any_monitors_name_is_one_column(tmp_path, name):
    w, loss = bowl()
    log = CSVLog(tmp_path / "log.csv")
    downhill.minimize(loss, algo="sgd", monitors={name: w}, max_updates=2, callbacks=[log])
    with open(log.path, newline="") as file:
        header, *rows = csv.reader(file)
    assert (header[5], len(rows)) == (f"train_{name}", 2)
