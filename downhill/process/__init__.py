"""What surrounds a run: time, signals, and the other processes that share the work."""
