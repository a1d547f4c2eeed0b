"""From a user's loss to the symbolic graph of one training step."""
