"""Compiling kernels, and running them on the arrays of the user."""
