"""Finds which of a model's products meet raw features, from its first call or from a compiled graph."""
