"""Models with loops, linear algebra or convolutions, for `speed`."""
