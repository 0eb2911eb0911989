"""Runs one case through each way into the engine. tests/doors has the table of cases.

A door's module has `infer(case, precision)`, and perhaps `train(case)`. Both return named arrays.
"""
