"""Checkpoints: the format (`archive`), an optimizer's part (`files`), a run's (`checkpoint`)."""
