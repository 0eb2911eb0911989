"""The engine on NumPy arrays, for the public classes, which check the arguments."""
