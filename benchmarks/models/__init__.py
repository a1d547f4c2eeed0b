"""Kinds of model that the main table lacks."""
