"""Users' arrays and streams, cut into batches and matched to a model's inputs."""
