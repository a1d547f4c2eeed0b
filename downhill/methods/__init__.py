"""The ways to lower a loss that the training loop can drive: a rule's steps, or a solver."""
