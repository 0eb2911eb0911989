"""The compiled doors onto the engine. They translate arrays, names and errors, and compute nothing."""

from .._base import system

system.load_engine()
