"""Pickles of `Gradients` name this module."""

from ._base.layer import Gradients

__all__ = ["Gradients"]
