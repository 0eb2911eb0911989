"""The recurrent layers."""

from .layers import GRU, LSTM, RNN
from .stream import Stream

__all__ = ["GRU", "LSTM", "RNN", "Stream"]
