"""How soon PyMC models are fitted."""
