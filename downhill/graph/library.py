"""What downhill needs from a graph library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from .stability import rewrite_in_parts, stabilize_formulas
from .walk import Node, Variable, leaves, nodes, rebuild

_REARRANGEMENTS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "DimShuffle", "Reshape")


class Subgraph(NamedTuple):
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]


class Draw(NamedTuple):
    """A node that draws random numbers: its inputs are a generator, a shape and parameters."""

    distribution: str
    shape: Variable | None
    parameters: Sequence[Variable]


class Loop(NamedTuple):
    """A `scan`. Both libraries put its parts in the same order:

    * the node takes the number of steps, `sequences`, a buffer for each of `taps`, `states`, a
      length for each of `collected`, and constants. It returns buffers, collected values, states.
    * `body` takes a row of each sequence, the rows that it reads of each buffer, the states and
      the constants. It returns the rows that it writes, collected values, states, and `until`.

    `taps` holds the rows of a buffer that the first step reads, and those that it writes. The
    first few buffers are `rewritten`: they start full, as those of a gradient do.
    """

    body: Subgraph
    sequences: int
    taps: list[tuple[list[int], list[int]]]
    states: int
    collected: int
    until: bool
    rewritten: int

    @staticmethod
    def rows(reads: Sequence[Sequence[int]], writes: Sequence[Sequence[int]]) -> list[tuple]:
        """`taps`, given the libraries' offsets. Buffers that `writes` lacks are written at 0."""
        writes = [*writes, *[[0]] * (len(reads) - len(writes))]
        return [
            ([int(i - min(read)) for i in read], [int(i - min(read)) for i in written])
            for read, written in zip(reads, writes)
        ]


class Library(ABC):
    name: str
    module: Any
    tensor: Any
    node_class: Any

    def __reduce__(self) -> str:
        return "LIBRARY"

    @property
    def floatX(self) -> str:
        return self.module.config.floatX

    @abstractmethod
    def shared(self, value: Any, name: str | None = None, like: Variable = None) -> Variable:
        """A shared variable that owns `value`, and broadcasts as `like` does."""

    @abstractmethod
    def conform(self, value: Variable, like: Variable) -> Variable:
        """`value` with the dtype and the broadcasting pattern of `like`."""

    @abstractmethod
    def sign(self, x: Variable) -> Variable: ...

    @abstractmethod
    def ifelse(self, condition: Variable, then: Variable, otherwise: Variable) -> Variable:
        """A choice by a scalar, which engines may make without computing the other value."""

    @property
    @abstractmethod
    def linalg(self) -> Any:
        """The module with `eigh` and `qr`."""

    @abstractmethod
    def normal(self, like: Variable, seed: int) -> Variable:
        """Standard normal draws of the shape and dtype of `like`."""

    @abstractmethod
    def pushforward(self, outputs: list, wrt: list, vectors: list) -> list[Variable]: ...

    @abstractmethod
    def pullback(self, outputs: list, wrt: list, vectors: list) -> list[Variable]: ...

    @abstractmethod
    def rewritten(self, outputs: Sequence[Variable]) -> Subgraph:
        """A copy after the rewrites of the default mode that matter to values.

        Its inputs stand for ``leaves(outputs)``.
        """

    @abstractmethod
    def configured_back_end(self) -> str | None:
        """The device or linker that the user configured, if it isn't the default."""

    @abstractmethod
    def loop(self, node: Node) -> Loop | None: ...

    @abstractmethod
    def with_body(self, node: Node, body: Subgraph) -> list[Variable]:
        """The outputs of a loop like `node`, but with another body."""

    @abstractmethod
    def needs_compiler(self, node: Node) -> bool:
        """Whether a node's Python code is missing, or far slower than what the library compiles."""

    @abstractmethod
    def compiles_in_loops(self, node: Node) -> bool:
        """Whether the library's own loop would run this node without a return to Python."""

    @abstractmethod
    def generator(self, seed: int) -> Any:
        """A value for a variable that holds a random state."""

    @abstractmethod
    def log_of_softmax(self, node: Node) -> Variable:
        """The logarithm of a softmax node's output, taken from its logits."""

    @abstractmethod
    def draw(self, node: Node) -> Draw | None: ...

    @abstractmethod
    def inner_graph(self, node: Node) -> Subgraph | None:
        """The graph that `node` is shorthand for, if it is."""

    @abstractmethod
    def index(self, node: Node, variables: Sequence[Any]) -> tuple:
        """The NumPy-style index of an indexing node, given its index inputs."""

    def user_setting(self) -> str | None:
        """What the user has configured that only the library's own compiler can honour."""
        config = self.module.config
        if config.mode not in ("Mode", "FAST_RUN"):
            return f"mode={config.mode}"
        if config.warn_float64 != "ignore":
            return f"warn_float64={config.warn_float64}"
        return self._chosen_rewrites() or self.configured_back_end()

    def _chosen_rewrites(self) -> str | None:
        config = self.module.config
        if config.optimizer not in ("o4", "fast_run"):
            return f"optimizer={config.optimizer}"
        names = ("optimizer_excluding", "optimizer_including", "optimizer_requiring")
        return next((f"{n}={getattr(config, n)}" for n in names if getattr(config, n)), None)

    def operation(self, node: Node) -> str:
        """The name of a node's operation. Those that others define are fully qualified."""
        op = node.op
        op = op.scalar_op if type(op).__name__ == "Elemwise" else op
        kind = type(op)
        package, _, module = kind.__module__.partition(".")
        ours = package == self.name and not module.startswith(("sparse", "xtensor", "typed_list"))
        return kind.__name__ if ours else f"{kind.__module__}.{kind.__name__}"

    def core_operation(self, node: Node) -> str:
        """The same, but for a stack of matrices the name of what is done to each."""
        name = self.operation(node)
        if name != "Blockwise":
            return name
        core = type(node.op.core_op)
        return core.__name__ if core.__module__.startswith(self.name + ".") else name

    def is_sparse(self, variable: Variable) -> bool:
        return hasattr(variable.type, "format")

    def is_dense(self, variable: Variable) -> bool:
        return isinstance(variable.type, self.tensor.TensorType) and not self.is_sparse(variable)

    def is_array(self, variable: Variable) -> bool:
        """Whether its value is a dense array or a number, whatever its type calls that."""
        return hasattr(variable.type, "dtype") and not self.is_sparse(variable)

    def is_generator(self, variable: Variable) -> bool:
        """Whether `variable` holds the state of a random number generator."""
        return "Random" in type(variable.type).__name__ or hasattr(variable.tag, "is_rng")

    def constant(self, value: Any, dtype: str) -> Variable:
        return self.tensor.constant(np.asarray(value, dtype), dtype=dtype)

    def gradients(self, loss: Variable, params: Sequence[Variable]) -> list[Variable | None]:
        """The gradient for each parameter; None where the loss doesn't depend on it."""
        return self.module.grad(
            loss,
            list(params),
            disconnected_inputs="ignore",
            return_disconnected="None",
            null_gradients="return",
        )

    def is_undefined(self, gradient: Variable | None) -> bool:
        """Whether the way to this gradient passes an operation that has none, such as a draw."""
        return gradient is not None and type(gradient.type).__name__ == "NullType"

    def with_checked_indices(self, outputs: Sequence[Variable]) -> Sequence[Variable]:
        """The same graph, sure to raise IndexError at an index out of range in any mode."""
        return outputs

    def function(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        updates: Mapping[Variable, Variable],
        mode: Any = None,
    ) -> Any:
        """A compiled function that changes nothing but `updates` and trusts its arguments."""
        used = leaves([*outputs, *updates.values()])
        held = {v: v for v in used if getattr(v, "default_update", None) is not None}
        updates = {**held, **updates}
        checked = self.with_checked_indices([*outputs, *updates.values()])
        compiled = self.module.function(
            list(inputs),
            list(checked[: len(outputs)]),
            updates=list(zip(updates, checked[len(outputs) :])),
            mode=mode,
            on_unused_input="ignore",
        )
        compiled.trust_input = True
        return compiled

    def evaluate(self, expression: Variable) -> np.ndarray:
        """The value of a small expression of shared variables, without running a compiler."""
        mode = self.module.compile.mode.Mode(linker="py", optimizer=None)
        return np.asarray(self.function([], [expression], {}, mode)()[0])

    def perform(self, node: Node, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run one node in Python."""
        return list(map(np.asarray, self._in_python(node)(*values)))

    def function_of(self, node: Node) -> Callable[..., Sequence[Any]]:
        """What runs one node: its Python code, unless the library's compiler does far better."""
        if not self.needs_compiler(node):
            return self._in_python(node)
        inputs = [x.type() for x in node.inputs]
        # The library's rewrites may need to see constants.
        parents = [x if hasattr(x, "data") else new for x, new in zip(node.inputs, inputs)]
        used = [i for i, (x, new) in enumerate(zip(parents, inputs)) if x is new]
        outputs = self._copy(node, parents).outputs
        compiled = self.function([inputs[i] for i in used], outputs, {})
        return lambda *values: compiled(*[values[i] for i in used])

    def _copy(self, node: Node, inputs: list[Variable]) -> Node:
        return self.node_class(node.op, inputs, [x.type() for x in node.outputs])

    def _in_python(self, node: Node) -> Callable[..., list[Any]]:
        node = self._copy(node, [x.type() for x in node.inputs])
        cells: dict[Variable, list] = {x: [None] for x in (*node.inputs, *node.outputs)}
        done = {variable: [variable in node.inputs] for variable in cells}
        thunk = node.op.make_thunk(node, cells, done, [], impl="py")
        inputs, outputs = ([cells[x] for x in xs] for xs in (node.inputs, node.outputs))

        def run(*values: Any) -> list[Any]:
            for cell, value in zip(inputs, values):
                cell[0] = value
            thunk()
            return [cell[0] for cell in outputs]

        return run

    def fixed_shape(self, variable: Variable) -> tuple[int, ...] | None:
        """The shape that a variable's type declares, if it declares all of it."""
        pattern = getattr(variable.type, "broadcastable", ())
        shape = getattr(variable.type, "shape", [1 if flag else None for flag in pattern])
        return None if None in shape else tuple(shape)

    def output_shapes(self, node: Node, shapes: Sequence[Any]) -> list[list[Variable] | None]:
        """Each output's sizes, as expressions of the inputs' values, given the shapes of some.

        None stands for a shape that isn't known.
        """
        known = {x for x, shape in zip(node.inputs, shapes) if shape is not None}
        name, constant = self.operation(node), partial(self.constant, dtype="int64")
        for x, shape in zip(node.inputs, shapes):
            is_base = "IncSubtensor" in name and x is node.inputs[0]
            is_full = type(node.op).__name__ == "Elemwise" and x.type == node.outputs[0].type
            if shape is not None and (is_base or is_full):
                return [list(map(constant, shape))] * len(node.outputs)

        def sizes_of(x: Variable, shape: Any) -> tuple | None:
            if shape is not None:
                return tuple(map(constant, shape))
            return (
                tuple(self.tensor.lscalar() for _ in range(x.ndim)) if hasattr(x, "ndim") else None
            )

        sizes = list(map(sizes_of, node.inputs, shapes))
        try:
            takes_graph = len(signature(node.op.infer_shape).parameters) > 2
            found = node.op.infer_shape(*[None] * takes_graph, node, sizes)
            found = [[self.tensor.as_tensor_variable(n) for n in shape or ()] for shape in found]
        except Exception:  # the method is optional, and the libraries too shrug at its failures
            return [None] * len(node.outputs)
        return [
            shape if not leaves(shape, known) and node not in nodes(shape, known) else None
            for shape in found
        ]

    def generator_steps(self, node: Node) -> Iterable[tuple[Variable, Variable]]:
        """Each random state that `node` takes, with the state that it leaves."""
        before = [v for v in node.inputs if self.is_generator(v)]
        after = [v for v in node.outputs if self.is_generator(v)]
        loop = self.loop(node)
        if loop and len(before) > len(after):
            return [*zip(before, after), *self._steps_of_constants(node, loop)]
        return zip(before, after) if len(before) == len(after) else ()

    def _steps_of_constants(self, node: Node, loop: Loop) -> Iterable[tuple[Variable, Variable]]:
        """Generators that a loop draws from but doesn't carry: it leaves them as they were.

        Their next states are those that its first step would return.
        """
        given = iter(node.inputs[1:])
        first = [next(given)[0] for _ in range(loop.sequences)]
        first += [buffer[i] for (reads, _), buffer in zip(loop.taps, given) for i in reads]
        first += [next(given) for _ in range(loop.states)]
        constants = list(given)[loop.collected :]
        outer = dict(zip(loop.body.inputs, [*first, *constants]))
        successor = self._successors(loop.body.outputs)
        for inner in loop.body.inputs[len(first) :]:
            if inner in successor:
                yield outer[inner], rebuild([_last(inner, successor)], outer)[0]

    def _successors(self, outputs: Sequence[Variable]) -> dict[Variable, Variable]:
        # Of two nodes that take one state, the later may be the gradient of the earlier.
        return dict(step for node in nodes(outputs)[::-1] for step in self.generator_steps(node))

    def implicit_updates(self, outputs: Sequence[Variable]) -> dict[Variable, Variable]:
        """Each generator's state after its last draw, and the other default updates.

        A generator's own default update comes second: after a `scan` it points inside the loop.
        """
        updates: dict[Variable, Variable] = {}
        pending = list(outputs)
        while pending:
            successor = self._successors(pending)
            found = {}
            for leaf in leaves(pending):
                state = _last(leaf, successor)
                new = getattr(leaf, "default_update", None) if state is leaf else state
                if new is not None and hasattr(leaf, "container") and leaf not in updates:
                    found[leaf] = new
            updates.update(found)
            pending = list(found.values())
        return updates

    def stabilize(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Equal values, spelled so that their gradients too stay finite at extreme arguments.

        A failed check of a PyMC distribution's parameters gives a log density of -inf, as it does
        in PyMC's own functions.
        """
        outputs = rebuild(self.as_tensors(outputs), {}, self._stable_form)
        if self._chosen_rewrites():
            return outputs
        return stabilize_formulas(outputs, self.core_operation, self._rewrite)

    def simplify(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Equal values, with the cancellations and stable forms that the library would find."""
        return rewrite_in_parts(self.as_tensors(outputs), self.operation, self._rewrite)

    def as_tensors(self, outputs: Sequence[Variable]) -> Sequence[Variable]:
        """The same graph with no operation on arrays whose axes have names."""
        return outputs

    def _rewrite(self, outputs: Sequence[Variable]) -> list[Variable]:
        copy = self.rewritten(outputs)
        return rebuild(copy.outputs, dict(zip(copy.inputs, leaves(outputs))))

    def _stable_form(self, node: Node) -> Variable | list[Variable] | None:
        name, loop = self.operation(node), self.loop(node)
        if loop:
            stable = list(map(self._apart_from_its_maximum, self.stabilize(loop.body.outputs)))
            same = stable == list(loop.body.outputs)
            return None if same else self.with_body(node, Subgraph(loop.body.inputs, stable))
        if getattr(node.op, "can_be_replaced_by_ninf", False):
            value, *conditions = node.inputs
            holds = self.tensor.all([self.tensor.as_tensor_variable(x) for x in conditions])
            return self.conform(self.tensor.switch(holds, value, -np.inf), node.outputs[0])
        # The libraries repair only some spellings of a softmax's logarithm.
        if name not in ("Log", "CrossentropyCategorical1Hot"):
            return None
        logarithm = self._log_of(node.inputs[0])
        if logarithm is None or name == "Log":
            return logarithm
        labels = node.inputs[1]
        return self.conform(
            -logarithm[self.tensor.arange(labels.shape[0]), labels], node.outputs[0]
        )

    def _apart_from_its_maximum(self, output: Variable) -> Variable:
        """A loop's gradient reads the body's outputs from the forward pass and computes the rest
        anew, with sums in another order. That of a maximum would test the two for equality.
        """
        is_extreme = output.owner and self.operation(output.owner).startswith(("Max", "Min"))
        return output.copy() if is_extreme else output

    def _log_of(self, probabilities: Variable) -> Variable | None:
        node = probabilities.owner
        name = self.operation(node) if node else None
        if name == "Softmax":
            return self.conform(self.log_of_softmax(node), probabilities)
        if name in _REARRANGEMENTS:
            logarithm = self._log_of(node.inputs[0])
            return None if logarithm is None else node.op(logarithm, *node.inputs[1:])
        return None


def _last(state: Variable, successor: Mapping[Variable, Variable]) -> Variable:
    while state in successor:
        state = successor[state]
    return state
