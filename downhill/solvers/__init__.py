"""Full-batch solvers, on flat NumPy vectors. They know nothing of graphs, data or the loop."""
