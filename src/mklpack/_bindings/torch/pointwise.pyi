# What pointwise.pxi gives to Python.
