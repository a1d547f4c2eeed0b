"""PyMC models: how soon they are fitted, and which run natively."""
