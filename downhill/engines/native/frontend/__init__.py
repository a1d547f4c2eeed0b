"""From the graph of either library to tensors of known shapes."""
