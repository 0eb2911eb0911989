# What pooling.pxi gives to Python.
