"""The parts of `load_layers`, which trusts nothing in a file and runs no graph."""
