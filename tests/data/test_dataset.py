"""`Dataset` by itself."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import shared

from downhill import Dataset

ROWS = np.arange(10)


def epoch(batches):
    return [batch[0].tolist() for batch in batches]


def test_attributes():
    dataset = Dataset([np.zeros(100)])
    assert re.fullmatch(r"dataset\d+", dataset.name) and dataset.name != Dataset(ROWS).name
    assert (dataset.batch_size, dataset.iteration_size) == (32, 4)
    assert isinstance(dataset.rng, np.random.RandomState)
    rng = np.random.RandomState()
    dataset = Dataset(ROWS, "mine", 3, 7, 0, rng)
    assert (dataset.name, dataset.batch_size, dataset.iteration_size) == ("mine", 3, 7)
    assert dataset.rng is rng


@given(st.integers(1, 40), st.integers(-1, 45), st.sampled_from(["auto", "rows", "batches", False]))
def test_an_epoch_holds_every_row_once_and_keeps_arrays_aligned(length, size, shuffle):
    rows = np.arange(length)
    dataset = Dataset([rows, -rows], batch_size=size, shuffle=shuffle, rng=0)
    for _ in range(2):
        batches = list(dataset)
        assert len(batches) == (-(-length // size) if size > 0 else 1)
        assert all(type(batch) is list and (batch[0] == -batch[1]).all() for batch in batches)
        assert sorted(sum(epoch(batches), [])) == rows.tolist()


@given(st.integers(1, 12))
def test_iteration_size_wraps_around_and_keeps_its_place(count):
    dataset = Dataset(ROWS, batch_size=3, iteration_size=count, shuffle=False)
    windows = itertools.cycle([[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]])
    for _ in range(3):
        assert epoch(dataset) == list(itertools.islice(windows, count))


@pytest.mark.parametrize("shuffle", ["auto", "batches", "rows"])
def test_only_dealing_rows_breaks_up_the_windows(shuffle):
    dataset = Dataset(np.arange(60), batch_size=3, shuffle=shuffle, rng=0)
    first, second = epoch(dataset), epoch(dataset)
    assert first != second
    assert (sorted(first) == np.arange(60).reshape(20, 3).tolist()) == (shuffle != "rows")


def test_iterate_without_shuffling_repeats_the_order_until_shuffle():
    dataset = Dataset(np.arange(60), batch_size=3, rng=0)
    first = epoch(dataset.iterate(shuffle=False))
    assert epoch(dataset.iterate(shuffle=False)) == first
    dataset.shuffle()
    assert epoch(dataset.iterate(shuffle=False)) != first


@pytest.mark.parametrize("rng", [int, np.random.RandomState, np.random.default_rng])
def test_the_seed_decides_the_order(rng):
    a, b, c = (epoch(Dataset(np.arange(60), batch_size=3, rng=rng(seed))) for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize("shuffle", ["rows", "batches"])
@pytest.mark.parametrize(
    "kind", [np.array, pd.DataFrame, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix]
)
def test_slices_are_of_the_same_kind(kind, shuffle):
    whole = kind(np.arange(20).reshape(10, 2))
    labels = pd.Series(ROWS, index=100 - ROWS)
    for part, rows in Dataset([whole, labels], batch_size=4, shuffle=shuffle):
        assert type(part) is type(whole) and type(rows) is pd.Series
        values = part.toarray() if scipy.sparse.issparse(part) else np.asarray(part)
        assert values[:, 0].tolist() == (2 * rows).tolist()


def test_a_shared_variable_is_read_as_it_is_now():
    data = shared(ROWS)
    dataset = Dataset([data], batch_size=4, shuffle=False)
    data.set_value(np.ones(5))
    assert epoch(dataset) == [[1] * 4, [1]]


def test_each_array_may_have_its_own_axis():
    dataset = Dataset([np.zeros((7, 10, 2)), ROWS], batch_size=6, axis=(1, 0), shuffle=False)
    assert [(x.shape, y.shape) for x, y in dataset] == [((7, 6, 2), (6,)), ((7, 4, 2), (4,))]


def test_a_callable_gives_its_length_or_a_hundred_batches():
    class Sized:
        def __call__(self):
            return [ROWS]

        def __len__(self):
            return 7

    assert len(list(Dataset(lambda: [ROWS]))) == 100
    assert len(list(Dataset(Sized()))) == Dataset(Sized()).iteration_size == 7
    assert len(list(Dataset(Sized(), iteration_size=3))) == 3


def test_an_iterable_of_batches_wraps_around():
    dataset = Dataset(range(3), iteration_size=2)
    assert [list(dataset) for _ in range(3)] == [[0, 1], [2, 0], [1, 2]]


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ([], {}, "mine is empty"),
        ([np.zeros((0, 3))], {}, "mine is empty"),
        ([ROWS, ROWS[1:]], {}, r"mine: the arrays have \[10, 9\] rows"),
        ([ROWS], {"axis": 1}, r"array 0 of mine has shape \(10,\), so no axis 1"),
        ([ROWS], {"axis": (0, 0)}, "axis has 2 entries for 1 arrays"),
        ([ROWS], {"batch_size": 2.5}, "batch_size must be a whole number"),
        ([ROWS], {"iteration_size": -1}, "iteration_size"),
        ([ROWS], {"shuffle": "yes"}, "shuffle must be"),
        ([ROWS], {"rng": "seed"}, "rng must be"),
        ([[[1, 2], [3]]], {}, "array 0 of mine .* rows differ in length"),
        ([["a", "b"]], {}, "array 0 of mine is not an array of numbers"),
        ("data.csv", {}, "mine is a str"),
    ],
)
def test_bad_arguments_are_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(inputs, "mine", **options)
