"""The native engine: a step's graph as machine code, specialised to the batch's shapes.

Each layer imports only those above it:

* `tensor`: the small typed form that everything is put in.
* `calls`, `loops`, `windows`, `correlation`: larger things that are built from that form.
* `frontend`: from either library's graph to that form.
* `planning`: from that form to a list of kernels, with their loops and buffers.
* `codegen`: from a kernel to LLVM assembly.
* `runtime`: compiling the assembly, and running it on the user's arrays.
"""

from .runtime.program import NativeProgram

__all__ = ["NativeProgram"]
