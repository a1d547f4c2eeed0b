"""Wall time to a good answer, compiling included."""
