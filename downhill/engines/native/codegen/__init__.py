"""From kernels to LLVM assembly, vectorised by hand so that no optimiser has to run."""
