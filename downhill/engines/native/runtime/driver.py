"""The one routine that runs a list of kernels step after step, and its worker threads.

A kernel in several parts is offered to the workers, one part in each mailbox. The caller does the
first part, then takes back any part that no worker has started. So a busy machine costs little, and
since a part is the same work whoever does it, the results never depend on the threads.

Arm reorders loads and stores, so only mailboxes pass data between threads. Each change of hands is
a release that an acquire reads: the offer and the worker's claim, then the worker's 0 and the
caller's wait. A worker reads the entry only after its claim, so it doesn't matter if the offer that
it first saw was taken back and made again. The number of threads wanted is only a hint.
"""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache

from .compiler import Compiler, Processor
from .threads import MOST_THREADS

_WORDS_PER_MAILBOX = 16  # two cache lines, which processors fetch together

# An entry is a kernel, its cells and its number of parts. With no parts it is a pause, and its
# first cell is the flag. With fewer it is a jump, with its destination in place of a kernel: JUMP
# plus its step. A mailbox holds 0, the entry on offer, or 1 while the worker is at it. The first
# mailbox belongs to no worker: it holds the number of threads that are wanted now.
JUMP = -2
_ASSEMBLY = """
%entry = type {{ void (i8***, i64)*, i8***, i64 }}
%control = type {{ %entry*, %entry*, %entry*, i64, i64, i64* }}

declare i32 @{give_way}()
{declarations}

define internal void @perform(%entry* %e, i64 %part) {{
  %fields = load %entry, %entry* %e
  %kernel = extractvalue %entry %fields, 0
  %cells = extractvalue %entry %fields, 1
  call void %kernel(i8*** %cells, i64 %part)
  ret void
}}

define internal void @relax(i64 %spins) {{
  %brief = icmp ult i64 %spins, 512
  br i1 %brief, label %pause, label %yield
pause:
  {pause}
  ret void
yield:
  call i32 @{give_way}()
  ret void
}}

define internal void @share(%entry* %e, i64 %parts, i64* %mail) {{
start:
  %job = ptrtoint %entry* %e to i64
  %boxes = bitcast i64* %mail to [{words} x i64]*
  br label %offer
offer:
  %i = phi i64 [1, %start], [%i.next, %offer]
  %i.box = getelementptr [{words} x i64], [{words} x i64]* %boxes, i64 %i, i64 0
  store atomic i64 %job, i64* %i.box release, align 8
  %i.next = add i64 %i, 1
  %i.more = icmp ult i64 %i.next, %parts
  br i1 %i.more, label %offer, label %own
own:
  call void @perform(%entry* %e, i64 0)
  br label %collect
collect:
  %j = phi i64 [1, %own], [%j.next, %collected]
  %j.box = getelementptr [{words} x i64], [{words} x i64]* %boxes, i64 %j, i64 0
  br label %wait
wait:
  %spins = phi i64 [0, %collect], [%spins.next, %waiting]
  %state = load atomic i64, i64* %j.box acquire, align 8
  switch i64 %state, label %retract [i64 0, label %collected  i64 1, label %waiting]
retract:
  %swap = cmpxchg i64* %j.box, i64 %job, i64 0 acquire acquire
  %mine = extractvalue {{i64, i1}} %swap, 1
  br i1 %mine, label %instead, label %waiting
waiting:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
instead:
  call void @perform(%entry* %e, i64 %j)
  br label %collected
collected:
  %j.next = add i64 %j, 1
  %j.more = icmp ult i64 %j.next, %parts
  br i1 %j.more, label %collect, label %done
done:
  ret void
}}

define void @downhill_work(i64* %running, i64* %box, i64 %part) {{
start:
  {flush_subnormals}
  br label %look
look:
  %spins = phi i64 [0, %start], [0, %work], [%spins.next, %idle]
  %job = load atomic i64, i64* %box monotonic, align 8
  %offered = icmp ne i64 %job, 0
  br i1 %offered, label %claim, label %idle
claim:
  %swap = cmpxchg i64* %box, i64 %job, i64 1 acquire monotonic
  %mine = extractvalue {{i64, i1}} %swap, 1
  br i1 %mine, label %work, label %idle
work:
  %e = inttoptr i64 %job to %entry*
  call void @perform(%entry* %e, i64 %part)
  store atomic i64 0, i64* %box release, align 8
  br label %look
idle:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %active = load atomic i64, i64* %running monotonic, align 8
  %wanted = icmp ugt i64 %active, %part
  %recent = icmp ult i64 %spins, 2048
  %stay = or i1 %wanted, %recent
  br i1 %stay, label %look, label %done
done:
  ret void
}}

define %entry* @downhill_run(%control* %control) {{
start:
  {flush_subnormals}
  %fields = load %control, %control* %control
  %resume = extractvalue %control %fields, 0
  %first = extractvalue %control %fields, 1
  %end = extractvalue %control %fields, 2
  %steps = extractvalue %control %fields, 4
  %mail = extractvalue %control %fields, 5
  %counter = getelementptr %control, %control* %control, i64 0, i32 3
  br label %stage
stage:
  %e = phi %entry* [%resume, %start], [%e.next, %arrive], [%first, %step]
  %stage.fields = load %entry, %entry* %e
  %cells = extractvalue %entry %stage.fields, 1
  %parts = extractvalue %entry %stage.fields, 2
  %kernel = extractvalue %entry %stage.fields, 0
  switch i64 %parts, label %shared [i64 0, label %check  i64 1, label %alone
    i64 -1, label %jump  i64 -2, label %jump  i64 -3, label %jump]
alone:
  call void %kernel(i8*** %cells, i64 0)
  br label %next
shared:
  call void @share(%entry* %e, i64 %parts, i64* %mail)
  br label %next
check:
  %cell = load i8**, i8*** %cells
  %address = load i8*, i8** %cell
  %flag = load i8, i8* %address
  %set = icmp ne i8 %flag, 0
  br i1 %set, label %done, label %next
jump:
  %words = bitcast i8*** %cells to i64***
  %position.cell = load i64**, i64*** %words
  %position.address = load i64*, i64** %position.cell
  %stop.slot = getelementptr i64**, i64*** %words, i64 1
  %stop.cell = load i64**, i64*** %stop.slot
  %stop.address = load i64*, i64** %stop.cell
  %stop = load i64, i64* %stop.address
  %old.position = load i64, i64* %position.address
  %stride = add i64 %parts, 2
  %position = add i64 %old.position, %stride
  store i64 %position, i64* %position.address
  %over = icmp eq i64 %position, %stop
  %moving = icmp ne i64 %stride, 0
  %taken = xor i1 %over, %moving
  %destination = bitcast void (i8***, i64)* %kernel to %entry*
  br i1 %taken, label %arrive, label %next
next:
  %following = getelementptr %entry, %entry* %e, i64 1
  br label %arrive
arrive:
  %e.next = phi %entry* [%following, %next], [%destination, %jump]
  %finished = icmp eq %entry* %e.next, %end
  br i1 %finished, label %step, label %stage
step:
  %count = load i64, i64* %counter
  %count.next = add i64 %count, 1
  store i64 %count.next, i64* %counter
  %more = icmp ult i64 %count.next, %steps
  br i1 %more, label %stage, label %done
done:
  %paused = phi %entry* [%e, %check], [null, %step]
  {restore_subnormals}
  ret %entry* %paused
}}
"""

# Decaying optimizer state drifts into subnormal numbers, which x86 processors are slow at.
_X86 = {
    "pause": "call void @llvm.x86.sse2.pause()",
    "flush_subnormals": """
  %modes = alloca i32, i32 2
  %old = bitcast i32* %modes to i8*
  call void @llvm.x86.sse.stmxcsr(i8* %old)
  %mode = load i32, i32* %modes
  %flushing = or i32 %mode, 32768
  %slot = getelementptr i32, i32* %modes, i64 1
  store i32 %flushing, i32* %slot
  %new = bitcast i32* %slot to i8*
  call void @llvm.x86.sse.ldmxcsr(i8* %new)""",
    "restore_subnormals": "call void @llvm.x86.sse.ldmxcsr(i8* %old)",
    "declarations": """
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(i8*)
declare void @llvm.x86.sse.ldmxcsr(i8*)""",
}
# Arm's own hint for spinning takes no time on most cores, so a barrier serves as the pause.
_ARM = {
    "pause": "call void @llvm.aarch64.isb(i32 15)",
    "declarations": "declare void @llvm.aarch64.isb(i32)",
}


def assembly_for(processor: Processor) -> str:
    pieces = dict.fromkeys(_X86, "")
    pieces.update(_X86 if processor.is_x86 else _ARM if processor.is_arm else {})
    give_way = "SwitchToThread" if "windows" in processor.triple else "sched_yield"
    return _ASSEMBLY.format(words=_WORDS_PER_MAILBOX, give_way=give_way, **pieces)


_Mail = ctypes.c_int64 * (_WORDS_PER_MAILBOX * MOST_THREADS)


class Control(ctypes.Structure):
    """Run from the entry `resume`, and go from `end` back to `first` until `step` is `steps`.

    `mail` is the address of the mailboxes. No worker attends to those that it starts with.
    """

    _fields_ = [(n, ctypes.c_int64) for n in ("resume", "first", "end", "step", "steps", "mail")]

    def __init__(self) -> None:
        self._boxes = _Mail()
        self.mail = self.unattended = ctypes.addressof(self._boxes)
        self.argument = ctypes.c_void_p(ctypes.addressof(self))


class Driver:
    def __init__(self, compiler: Compiler) -> None:
        assembly = assembly_for(compiler.processor)
        run, work = compiler.load(assembly, ["downhill_run", "downhill_work"])
        word = ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(word)(run)  # with no argument types to convert to, for speed
        self._work = ctypes.CFUNCTYPE(None, word, word, word)(work)
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def run(self, control: Control, threads: int) -> int:
        """Return the address of the entry that the run paused at, or 0 if it finished."""
        if threads == 1 or not self._in_use.acquire(blocking=False):  # by another Python thread
            return self._run(control.argument)
        try:
            while len(self._alarms) < threads - 1:
                self._add_worker()
            self._mail[0] = threads
            for alarm in self._alarms[: threads - 1]:
                if alarm.locked():
                    alarm.release()
            control.mail = ctypes.addressof(self._mail)
            return self._run(control.argument)
        finally:
            control.mail = control.unattended
            self._mail[0] = 0
            self._in_use.release()

    def _forget_workers(self) -> None:
        self._mail = _Mail()
        self._alarms: list[threading.Lock] = []
        self._in_use = threading.Lock()

    def _add_worker(self) -> None:
        alarm, mail, work = threading.Lock(), self._mail, self._work
        self._alarms.append(alarm)
        part = len(self._alarms)

        def serve() -> None:
            while alarm.acquire():
                address = ctypes.addressof(mail)
                work(address, address + 8 * _WORDS_PER_MAILBOX * part, part)

        with suppress(RuntimeError):  # with no thread to be had, the caller does this part too
            threading.Thread(target=serve, name=f"downhill-{part}", daemon=True).start()


driver_for = cache(Driver)
