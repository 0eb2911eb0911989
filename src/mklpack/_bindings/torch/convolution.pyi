# What convolution.pxi gives to Python.
