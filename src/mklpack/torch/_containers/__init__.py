"""The swaps of modules that hold layers. They reach what no swap of a single layer can."""
