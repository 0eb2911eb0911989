# What norm.pxi gives to Python.
