"""From tensors to kernels: what is stored, what shares a loop, and where it all lives."""
