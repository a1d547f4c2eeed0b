"""CPU quotas, and BLAS's threads."""

import os
from contextvars import copy_context

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from downhill import cores

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b", {"a/cpu.max": "200000 50000", "a/b/cpu.max": "max 1", "c/cpu.max": "1 1"}, 4),
        ("2:cpu,cpuacct:/docker/1f\n1:pids:/", {**V1, "cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("1:cpu:/", {**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        ("", {}, 64),
    ],
)
def test_a_quota_lowers_the_number_of_cores(groups, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quotas = cores._quotas
    monkeypatch.setattr(cores, "_quotas", lambda root: quotas(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cores.core_count() == expected


def blas_threads():
    return {found["num_threads"] for found in threadpool_info() if found["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("this BLAS has no threads to set")
        yield
        assert blas_threads() == {2}


def test_an_inner_limit_lifts_an_outer_one_but_not_the_users(two_blas_threads):
    with cores.blas_limit(1):
        with cores.blas_limit(5):
            assert blas_threads() == {2}
        assert blas_threads() == {1}


def test_limits_in_two_threads_may_overlap(two_blas_threads):
    blocks = [(copy_context(), cores.blas_limit(1)) for _ in range(2)]
    for context, block in blocks:
        context.run(block.__enter__)
    assert blas_threads() == {1}
    for context, block in blocks:
        context.run(block.__exit__, None, None, None)
