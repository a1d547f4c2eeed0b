"""The checkpoint file: its format, and what happens when it is wrong or can't be written."""

import io
import json
import os
import pathlib
import shutil
import zipfile

import numpy as np
import pytest
import repeated_names
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PLAIN, T, bowl, dropout, regression, shared

import downhill

OPTIONS = {"algo": "adam", "learning_rate": 0.1, "mode": PLAIN, "progress": False}
VERSION_1 = pathlib.Path(__file__).with_name("checkpoint-1.npz")


def fit(path, loss=None, **options):
    loss = bowl([5.0, 3.0])[1] if loss is None else loss
    return downhill.minimize(loss, checkpoint=path, **{"max_updates": 3, **OPTIONS, **options})


def fit_regression(path, steps):
    """With 6 steps, this wrote `VERSION_1`."""
    w, loss, data = regression(20)
    options = {"batch_size": 6, "shuffle": "rows", "rng": 0, "validate_every": 1, **OPTIONS}
    downhill.minimize(loss, data, max_steps=steps, checkpoint=path, **options)
    return w.get_value()


@pytest.fixture
def path(tmp_path):
    fit(tmp_path / "run.npz")
    return tmp_path / "run.npz"


def replace_member(path, name, data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {info.filename: archive.read(info) for info in archive.infolist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for key, value in {**members, f"{name}.npy": data}.items():
            archive.writestr(key, value)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def assert_refused(path, message, model=None, **options):
    w, loss = model or bowl([1.0, 1.0])
    before, start = path.read_bytes(), w.get_value()
    with pytest.raises(ValueError, match=message) as error:
        fit(path, loss, **options)
    assert str(path) in str(error.value)
    assert path.read_bytes() == before
    assert (w.get_value() == start).all()


def test_numpy_opens_it_without_pickle(path):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    manifest = json.loads(arrays["manifest"].item())
    assert (manifest["format"], manifest["version"]) == ("downhill checkpoint", 2)
    assert manifest["model"] == {"w": {"$array": "model/w"}}
    np.testing.assert_allclose(arrays["model/w"], [4.7, 2.7], atol=0.01)


def test_a_file_of_version_1_resumes(tmp_path):
    path = shutil.copy(VERSION_1, tmp_path)
    w, loss, _ = regression(20)
    downhill.build("adam", loss).load(path)
    np.testing.assert_allclose(w.get_value(), fit_regression(None, 6))
    np.testing.assert_allclose(fit_regression(path, 15), fit_regression(None, 15))


def test_a_newer_format_is_refused(path):
    manifest = {"format": "downhill checkpoint", "version": 3}
    replace_member(path, "manifest", npy(json.dumps(manifest).encode()))
    assert_refused(path, "version 3.*upgrade")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shared(np.ones(3), "w"), r"w is float64 of shape \(2,\).*shape \(3,\)"),
        (lambda: shared(np.ones(2), "w", "float32"), "w is float64 .* is float32"),
        (lambda: shared(np.ones(2), "v"), "it holds w, and this model has v"),
    ],
)
def test_another_models_file_is_refused(path, make, message):
    w = make()
    assert_refused(path, message, (w, (w * w).sum()))


def test_other_draws_rules_and_monitors_are_refused(path):
    w, loss = bowl([1.0, 1.0])
    assert_refused(path, "this model has generator0", (w, dropout(w).sum()))
    assert_refused(path, "of Adam, not of SGD", algo="sgd")
    assert_refused(path, "this run has .*train_size", (w, loss), monitors={"size": w.sum()})


@pytest.mark.parametrize("content", [b"", b"my notes", npy(np.ones(2))])
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    assert_refused(path, "isn't a downhill checkpoint")


def test_pickled_and_oversized_arrays_are_not_read(path):
    replace_member(path, "optimizer/step", npy(np.array(None, object)))
    assert_refused(path, "damaged")
    header = io.BytesIO()
    huge = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(header, huge)
    replace_member(path, "optimizer/step", header.getvalue())
    assert_refused(path, "declares the shape")
    replace_member(path, "optimizer/step", npy(np.zeros(10**6)), zipfile.ZIP_DEFLATED)
    assert_refused(path, "declares the shape")


def test_damage_is_noticed_or_harmless(path):
    whole, expected = path.read_bytes(), np.load(path)["model/w"]
    w, loss = bowl([0.0, 0.0])
    opt = downhill.build("adam", loss)
    places = st.integers(0, len(whole) - 1)

    @settings(max_examples=300)
    @given(places, st.integers(1, 255), st.booleans())
    def check(place, flip, cut):
        damaged = bytearray(whole[:place] if cut else whole)
        if not cut:
            damaged[place] ^= flip
        path.write_bytes(damaged)
        w.set_value(np.zeros(2))
        try:
            opt.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            assert not w.get_value().any()
        else:
            assert not cut
            assert (w.get_value() == expected).all()

    check()


def test_a_full_disk_keeps_the_previous_file_and_the_run(path):
    resource = pytest.importorskip("resource")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    w, loss = bowl([5.0, 3.0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))  # the kernel refuses the rest
    try:
        with pytest.warns(RuntimeWarning, match="run.npz.*previous checkpoint is kept"):
            result = fit(path, loss, max_updates=6)
        with pytest.raises(OSError, match="run.npz"):
            downhill.build("adam", loss).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tuple(result) == tuple(fit(None, max_updates=6))
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_bad_path_fails_before_training(path):
    w, loss = bowl()
    with pytest.raises(OSError, match="run.npz/inner"):
        fit(path / "inner", loss)
    with pytest.raises(ValueError, match="checkpoint: .* isn't a regular file"):
        fit(path.parent, loss)
    with pytest.raises(TypeError, match="checkpoint must be the path of a file, found True"):
        fit(True, loss)
    assert w.get_value() == 5


def test_the_path_is_fixed_at_the_start_and_links_are_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("new/folder/run", "link")
    fit("link", callbacks=[lambda run: os.chdir(tmp_path / "new")])
    assert (tmp_path / "link").is_symlink()
    assert os.listdir(tmp_path / "new") == ["folder"]
    assert np.load(tmp_path / "new/folder/run")["model/w"][0] < 5


def test_a_file_of_version_1_with_repeated_names_resumes(tmp_path):
    path = shutil.copy(VERSION_1.with_name("checkpoint-1-names.npz"), tmp_path)
    (values, history), (right, right_history) = (repeated_names.fit(p, 9) for p in (path, None))
    np.testing.assert_allclose(values, right)
    assert history == [pytest.approx(row) for row in right_history]


def layers(seed, names=("W", "W")):
    x, rng = T.dmatrix("x"), np.random.RandomState(seed)
    first, second = (shared(rng.randn(2, 2), name) for name in names)
    return T.dot(T.tanh(T.dot(x, first)), second).sum(), first, second


@pytest.mark.parametrize("names", [("W", "W"), (None, None), ("a\\b\0", "$array"), ("/", "\ud800")])
@pytest.mark.parametrize("trained", [slice(None, None, -1), slice(1, None)])
def test_variables_are_found_by_their_place_whatever_is_trained(path, names, trained):
    loss, *saved = layers(0, names)
    downhill.build("sgd", loss, params=saved[trained]).save(path)
    loss, *loaded = layers(1, names)
    downhill.build("sgd", loss).load(path)
    assert all((a.get_value() == b.get_value()).all() for a, b in zip(saved, loaded))


def test_load_sets_what_is_left_out_and_resuming_does_not(path):
    os.remove(path)
    loss, first, second = layers(0)
    fit(path, loss, train=[np.ones((2, 2))], params=[second])
    loss, new, second = layers(1)
    start = new.get_value()
    result = fit(path, loss, train=[np.ones((2, 2))], params=[second], max_updates=5)
    assert (new.get_value() == start).all()
    new.set_value(first.get_value())
    result.optimizer.load(path)
    assert (new.get_value() == start).all()


def test_a_datasets_arrays_are_not_saved(path):
    os.remove(path)
    targets, w = shared(np.ones(3), "targets"), shared(0, "w")
    fit(path, ((w - targets) ** 2).sum(), train=downhill.Dataset([targets]))
    assert not [name for name in np.load(path) if "targets" in name]
    targets.set_value(np.zeros(5))
    downhill.build("adam", ((w - targets) ** 2).sum()).load(path)
    assert targets.get_value().tolist() == [0] * 5


def test_load_weights_takes_a_part_from_another_rule(path):
    loss, *saved = layers(0, ("body", "head"))
    downhill.build("adam", loss).save(path)
    loss, body, head = layers(1, ("body", "new head"))
    optimizer, start = downhill.build("sgd", loss), head.get_value()
    with pytest.raises(ValueError, match="has no new head, only body, head; choose with params="):
        optimizer.load_weights(path)
    optimizer.load_weights(path, "b*")
    assert (body.get_value() == saved[0].get_value()).all() and (head.get_value() == start).all()


def test_a_second_job_on_one_path_is_refused(path):
    epochs = downhill.build("adam", bowl([5.0, 3.0])[1], mode=PLAIN).iterate(checkpoint=path)
    next(epochs)
    assert_refused(path, "still running")
    epochs.close()
    assert fit(path, max_updates=9).stop_reason == "max_updates"
