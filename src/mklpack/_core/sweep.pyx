"""Binds a cell's equations to its packed weights."""

cimport cython

from . cimport kernels as k
from .backend cimport activation_of
from .kernels cimport CellKernels
from .memory cimport data_of
from .weight cimport Packed

CELLS = {
    "rnn": k.CELL_RNN, "lstm": k.CELL_LSTM, "lstm_projected": k.CELL_LSTM_PROJECTED,
    "gru": k.CELL_GRU, "gru_reset_first": k.CELL_GRU_RESET_FIRST,
}


@cython.auto_pickle(False)
cdef class Direction:
    """A Sweep, and a reference to everything that it points at."""

    def __cinit__(self, *, str cell, Size hidden, Size outputs, activations, double clip, bint reverse, bint gradient,
                  Packed input, tuple stages, bias, candidate_bias, peephole):
        cdef Sweep* s = &self.sweep
        cdef Packed stage
        cdef int kind = CELLS[cell], i
        self.owners = input, stages, bias, candidate_bias, peephole
        s.input = NULL if input is None else &input.weight
        for i, stage in enumerate(stages):
            s.stages[i] = &stage.weight
        cdef const CellKernels* kernels = &s.stages[0].backend.kernels.cells[kind]
        for i in range(2):
            s.pointwise[i] = kernels.backward[i] if gradient else kernels.forward[i]
        s.outputs, s.itemsize = outputs, s.stages[0].backend.kernels.itemsize
        s.reverse, s.gradient, s.has_c = reverse, gradient, kind in (k.CELL_LSTM, k.CELL_LSTM_PROJECTED)
        s.cell.hidden, s.cell.clip, s.cell.math = hidden, clip, s.stages[0].backend.math
        s.cell.gate = activation_of(activations[0])
        s.cell.candidate = activation_of(activations[1])
        s.cell.output = activation_of(activations[2])
        s.cell.bias, s.cell.candidate_bias, s.cell.peephole = data_of(bias), data_of(candidate_bias), data_of(peephole)
