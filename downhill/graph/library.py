"""What downhill needs from a graph library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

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


class Library(ABC):
    name: str
    module: Any
    tensor: Any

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
    def simplify(self, outputs: Sequence[Variable]) -> tuple[list[Variable], Subgraph]:
        """The leaves of `outputs`, and a canonical, numerically stable copy of the graph."""

    @abstractmethod
    def user_setting(self) -> str | None:
        """The device or mode that the user configured, if it isn't the default."""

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

    def operation(self, node: Node) -> str:
        """The name of a node's operation. Those that others define are fully qualified."""
        op = node.op
        op = op.scalar_op if type(op).__name__ == "Elemwise" else op
        kind = type(op)
        ours = kind.__module__.startswith(self.name + ".") and ".sparse" not in kind.__module__
        return kind.__name__ if ours else f"{kind.__module__}.{kind.__name__}"

    def is_sparse(self, variable: Variable) -> bool:
        return hasattr(variable.type, "format")

    def is_dense(self, variable: Variable) -> bool:
        return isinstance(variable.type, self.tensor.TensorType) and not self.is_sparse(variable)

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
        cells = {variable: [value] for variable, value in zip(node.inputs, values)}
        cells.update({variable: [None] for variable in node.outputs})  # type: ignore[list-item]
        done = {variable: [variable in node.inputs] for variable in cells}
        node.op.make_thunk(node, cells, done, [], impl="py")()
        return [np.asarray(cells[variable][0]) for variable in node.outputs]

    def generator_steps(self, node: Node) -> Iterable[tuple[Variable, Variable]]:
        """Each random state that `node` takes, with the state that it leaves."""
        before = [v for v in node.inputs if self.is_generator(v)]
        after = [v for v in node.outputs if self.is_generator(v)]
        return zip(before, after) if len(before) == len(after) else ()

    def implicit_updates(self, outputs: Sequence[Variable]) -> dict[Variable, Variable]:
        """Each generator's state after its last draw, and the other default updates.

        A generator's own default update comes second: after a `scan` it points inside the loop.
        """
        updates: dict[Variable, Variable] = {}
        pending = list(outputs)
        while pending:
            successor = dict(step for node in nodes(pending) for step in self.generator_steps(node))
            found = {}
            for leaf in leaves(pending):
                state = leaf
                while state in successor:
                    state = successor[state]
                new = getattr(leaf, "default_update", None) if state is leaf else state
                if new is not None and hasattr(leaf, "container") and leaf not in updates:
                    found[leaf] = new
            updates.update(found)
            pending = list(found.values())
        return updates

    def stabilize_softmax(self, outputs: Sequence[Variable]) -> list[Variable]:
        return self.stabilize(outputs)

    def stabilize(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Take logarithms of a softmax from its logits, before anything is differentiated.

        The libraries repair only some spellings of this, and some only in some modes.
        """
        return rebuild(outputs, {}, self._stable_form)

    def _stable_form(self, node: Node) -> Variable | None:
        name = self.operation(node)
        if name not in ("Log", "CrossentropyCategorical1Hot"):
            return None
        logarithm = self._log_of(node.inputs[0])
        if logarithm is None or name == "Log":
            return logarithm
        labels = node.inputs[1]
        return self.conform(
            -logarithm[self.tensor.arange(labels.shape[0]), labels], node.outputs[0]
        )

    def _log_of(self, probabilities: Variable) -> Variable | None:
        node = probabilities.owner
        name = self.operation(node) if node else None
        if name == "Softmax":
            return self.conform(self.log_of_softmax(node), probabilities)
        if name in _REARRANGEMENTS:
            logarithm = self._log_of(node.inputs[0])
            return None if logarithm is None else node.op(logarithm, *node.inputs[1:])
        return None
