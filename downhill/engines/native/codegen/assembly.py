"""Writing one function of LLVM assembly: values, loops, and access to memory.

Pointers are written with types, which every supported version of LLVM reads.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Union

import numpy as np

Integer = Union[int, str]  # a 64-bit constant, or the name of a register
_SCALARS = {"float32": "float", "float64": "double", "bool": "i1"}


@cache
def type_of(dtype: np.dtype, lanes: int) -> str:
    scalar = _SCALARS.get(dtype.name) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    lanes: int

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def literal(values: Sequence[Any], dtype: np.dtype) -> Value:
    """A constant with one lane for each value."""
    if dtype.kind == "f":
        texts = ["0x" + struct.pack(">d", value).hex() for value in values]
    else:
        texts = [str(int(value) % 2 ** (8 * dtype.itemsize)) for value in values]
    if len(texts) == 1:
        return Value(texts[0], dtype, 1)
    scalar = type_of(dtype, 1)
    return Value("<" + ", ".join(f"{scalar} {text}" for text in texts) + ">", dtype, len(texts))


class Function:
    """The body of ``void (i8*** cells, i64 part)``. Each cell holds the address of an array."""

    def __init__(self, cells: int) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._count = 0
        self._enter("entry")
        self.pointers = []
        for i in range(cells):
            slot = self.emit(f"getelementptr i8**, i8*** %cells, i64 {i}")
            self.pointers.append(
                self.emit(f"load i8*, i8** {self.emit(f'load i8**, i8*** {slot}')}")
            )

    def definition(self, name: str) -> list[str]:
        head = f"define void @{name}(i8*** %cells, i64 %part) nounwind {{"
        return [head, *self.lines, "ret void", "}"]

    def emit(self, instruction: str) -> str:
        name = "%" + self._name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, like: Value, dtype: Any = None) -> Value:
        return Value(
            self.emit(instruction), like.dtype if dtype is None else np.dtype(dtype), like.lanes
        )

    def call(self, name: str, args: Sequence[Value]) -> Value:
        """Call a function whose result is of its arguments' type."""
        kind = args[0].type
        self.declarations.add(f"declare {kind} @{name}({', '.join([kind] * len(args))})")
        return self.value(f"call {kind} @{name}({', '.join(map(str, args))})", args[0])

    def call_address(self, address: int, result: str, args: Sequence[str]) -> str:
        """Call a C function of another library. Each of `args` is a type, a space and a value."""
        kinds = ", ".join(arg.partition(" ")[0] for arg in args)
        function = self.emit(f"inttoptr i64 {address} to {result} ({kinds})*")
        instruction = f"call {result} {function}({', '.join(args)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(instruction)
        return ""

    def intrinsic(self, name: str, args: Sequence[Value]) -> Value:
        lanes, bits = args[0].lanes, 8 * args[0].dtype.itemsize
        return self.call(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f{bits}", args)

    # Counting.

    def linear(self, offset: Integer, *terms: tuple[Integer, int]) -> Integer:
        """`offset` plus each term's product."""
        parts = [
            offset,
            *(
                x * k if isinstance(x, int) else x if k == 1 else self.emit(f"mul i64 {x}, {k}")
                for x, k in terms
                if k
            ),
        ]
        constant = sum(x for x in parts if isinstance(x, int))
        names = [x for x in parts if isinstance(x, str)]
        if not names:
            return constant
        total = names[0]
        for x in [*names[1:], *([constant] if constant else [])]:
            total = self.emit(f"add i64 {total}, {x}")
        return total

    def smaller(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.emit(f"select i1 {self.emit(f'icmp slt i64 {a}, {b}')}, i64 {a}, i64 {b}")

    def larger(self, a: Integer, b: Integer) -> Integer:
        return self.linear(a, (b, 1), (self.smaller(a, b), -1))

    def divide(self, a: Integer, b: int) -> tuple[Integer, Integer]:
        """The quotient and the remainder of what isn't negative."""
        if isinstance(a, int) or b == 1:
            return divmod(a, b) if isinstance(a, int) else (a, 0)
        return self.emit(f"udiv i64 {a}, {b}"), self.emit(f"urem i64 {a}, {b}")

    def share(self, count: int, parts: int, part: Integer = "%part") -> tuple[Integer, Integer]:
        """The range of `count` units that falls to a part, by default this call's."""
        if parts == 1:
            return 0, count
        start, stop = (self.linear(extra, (part, count)) for extra in (0, count))
        return self.emit(f"udiv i64 {start}, {parts}"), self.emit(f"udiv i64 {stop}, {parts}")

    # Control.

    def loop(
        self,
        start: Integer,
        stop: Integer,
        body: Callable[[Integer, list[Value]], Any],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """Run ``carried = body(i, carried)`` for i in a range that isn't empty."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            return body(start, list(carried)) or []
        before, head, after = self.block, self._name(), self._name()
        self.lines.append(f"br label %{head}")
        self._enter(head)
        first_phi = len(self.lines)
        inside = [self.value("", value) for value in [Value("", np.dtype("int64"), 1), *carried]]
        results = body(inside[0].name, inside[1:]) or []
        following = self.emit(f"add nsw i64 {inside[0].name}, {step}")
        incoming = zip([start, *(v.name for v in carried)], [following, *(v.name for v in results)])
        for i, (initial, again) in enumerate(incoming):
            self.lines[first_phi + i] += (
                f"phi {inside[i].type} [{initial}, %{before}], [{again}, %{self.block}]"
            )
        self.lines.append(
            f"br i1 {self.emit(f'icmp slt i64 {following}, {stop}')}, label %{head}, label %{after}"
        )
        self._enter(after)
        return results

    def loop_if_any(
        self, start: Integer, stop: Integer, body: Callable, carried: Sequence[Value]
    ) -> list[Value]:
        """`loop`, for a range that may be empty."""
        if isinstance(start, int) and isinstance(stop, int):
            return self.loop(start, stop, body, carried) if start < stop else list(carried)
        before, inside, after = self.block, self._name(), self._name()
        some = self.emit(f"icmp slt i64 {start}, {stop}")
        self.lines.append(f"br i1 {some}, label %{inside}, label %{after}")
        self._enter(inside)
        results, last = self.loop(start, stop, body, carried), self.block
        self.lines.append(f"br label %{after}")
        self._enter(after)
        return [
            self.value(f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]", old)
            for old, new in zip(carried, results)
        ]

    def if_less(
        self, a: Integer, b: Integer, then: Callable[[], Any], otherwise: Callable[[], Any] = list
    ) -> None:
        if isinstance(a, int) and isinstance(b, int):
            (then if a < b else otherwise)()
            return
        labels, after = (self._name(), self._name()), self._name()
        self.lines.append(
            f"br i1 {self.emit(f'icmp slt i64 {a}, {b}')}, label %{labels[0]}, label %{labels[1]}"
        )
        for label, branch in zip(labels, (then, otherwise)):
            self._enter(label)
            branch()
            self.lines.append(f"br label %{after}")
        self._enter(after)

    def unless_all(self, holds: Value, value: Value, otherwise: Callable[[], Value]) -> Value:
        """`value` if every lane `holds`. Only if not is `otherwise` computed."""
        bits, before, rare, after = f"i{holds.lanes}", self.block, self._name(), self._name()
        every = self.emit(f"icmp eq {bits} {self.emit(f'bitcast {holds} to {bits}')}, -1")
        self.lines.append(f"br i1 {every}, label %{after}, label %{rare}")
        self._enter(rare)
        other, last = otherwise(), self.block
        self.lines.append(f"br label %{after}")
        self._enter(after)
        return self.value(
            f"phi {value.type} [{value.name}, %{before}], [{other.name}, %{last}]", value
        )

    # Lanes.

    def shuffle(self, a: Value, lanes: Iterable[int], b: Value | None = None) -> Value:
        """Choose lanes from `a` followed by `b`, which is all zeros by default."""
        lanes = list(lanes)
        if len(lanes) == 1:
            return self.lane(a, lanes[0])
        mask = literal(lanes, np.dtype("int32"))
        other = b or f"{a.type} zeroinitializer"
        return Value(self.emit(f"shufflevector {a}, {other}, {mask}"), a.dtype, len(lanes))

    def lane(self, x: Value, i: int) -> Value:
        return x if x.lanes == 1 else Value(self.emit(f"extractelement {x}, i32 {i}"), x.dtype, 1)

    def from_lanes(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with `scalars`, and is zero after them."""
        if lanes == 1:
            return scalars[0]
        vector = Value("zeroinitializer", scalars[0].dtype, lanes)
        for i, scalar in enumerate(scalars):
            vector = self.value(f"insertelement {vector}, {scalar}, i32 {i}", vector)
        return vector

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if x.is_constant:
            return Value("<" + ", ".join([str(x)] * lanes) + ">", x.dtype, lanes)
        return self.shuffle(self.from_lanes([x], lanes), [0] * lanes)

    # Memory. Only the `valid` lanes are ever touched.

    def offset(self, pointer: str, distance: Integer, *terms: tuple[Integer, int]) -> str:
        total = self.linear(distance, *terms)
        return self.emit(f"getelementptr i8, i8* {pointer}, i64 {total}") if total else pointer

    def load(
        self, pointer: str, dtype: np.dtype, lanes: int = 1, valid: int | None = None
    ) -> Value:
        valid = valid or lanes
        stored = np.dtype("int8") if dtype.kind == "b" else dtype
        kind = type_of(stored, valid)
        typed = self.emit(f"bitcast i8* {pointer} to {kind}*")
        x = Value(self.emit(f"load {kind}, {kind}* {typed}, align 1"), stored, valid)
        if valid < lanes:
            x = (
                self.from_lanes([x], lanes)
                if valid == 1
                else self.shuffle(x, [min(i, valid) for i in range(lanes)])
            )
        return self.value(f"icmp ne {x}, zeroinitializer", x, bool) if dtype.kind == "b" else x

    def store(self, pointer: str, x: Value, valid: int | None = None) -> None:
        if x.dtype.kind == "b":
            x = self.value(f"zext {x} to {type_of(np.dtype('int8'), x.lanes)}", x, "int8")
        if valid and valid < x.lanes:
            x = self.shuffle(x, range(valid))
        typed = self.emit(f"bitcast i8* {pointer} to {x.type}*")
        self.lines.append(f"store {x}, {x.type}* {typed}, align 1")

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label
