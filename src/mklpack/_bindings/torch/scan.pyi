# What scan.pxi gives to Python.
