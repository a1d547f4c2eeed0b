"""What planning needs to know about the processor."""

from __future__ import annotations

from typing import NamedTuple

ALIGNMENT = 64
#: Roughly the cycles of work for which handing a part to another thread begins to pay.
WORTH_A_THREAD = 6000


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int
    worth_a_thread: int = WORTH_A_THREAD

    def parts(self, cycles: float, units: int) -> int:
        """Into how many parts to cut work that takes this long and has this many units."""
        return max(1, min(self.threads, units, int(cycles / self.worth_a_thread)))
