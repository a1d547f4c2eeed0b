"""How many cores the process may use, and holding BLAS to them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Any

#: The elements in a call's arguments from which BLAS's threads are worth having. They wait for each
#: other by spinning, so on a busy machine a smaller call takes many times as long with them.
WORTH_BLAS_THREADS = 1 << 20

_libraries: dict[str, Any] = {}
#: Each library's threads outside the outermost `blas_limit`.
_usual: ContextVar[Mapping[Any, int]] = ContextVar("blas_threads", default=MappingProxyType({}))


def core_count() -> int:
    """The cores that the process may run on, or its CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas(Path("/"))])


@cache
def _quotas(root: Path) -> list[int]:
    """Those of Linux's control groups that hold the process, rounded up to whole cores."""
    groups, quotas = {PurePosixPath("/")}, []
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.update([PurePosixPath(name), *PurePosixPath(name).parents])
    for group in groups:
        for mount, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            folder = root / f"sys/fs/cgroup/{mount}{group}"
            with suppress(OSError, ValueError):  # no such version of them, or a quota of "max"
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    quotas.append(-(-quota // period))
    return quotas


def blas_threads_for(elements: int) -> int:
    """How many threads BLAS should have, for calls whose arguments have this many elements.

    Sizes decide this and not timing, since BLAS rounds differently with another number of threads.
    """
    return 1 if elements < WORTH_BLAS_THREADS else core_count()


@contextmanager
def blas_limit(threads: int) -> Iterator[None]:
    """A block in which BLAS has no more than this many threads. An inner one lifts an outer one."""
    counts = {library: library.get_num_threads() for library in _blas(len(sys.modules))}
    usual = {**counts, **_usual.get()}
    # A library that is as wanted isn't touched, so blocks in several threads can overlap.
    changed = [x for x, count in counts.items() if count and count != min(threads, usual[x])]
    outer = _usual.set(usual)
    try:
        for library in changed:
            library.set_num_threads(min(threads, usual[library]))
        yield
    finally:
        for library in changed:
            library.set_num_threads(counts[library])
        _usual.reset(outer)


@lru_cache(maxsize=1)
def _blas(modules: int) -> list[Any]:
    """The libraries that are loaded. Any import may bring one, as SciPy's and Theano's do."""
    from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_libraries.setdefault(library.filepath, library) for library in found]
