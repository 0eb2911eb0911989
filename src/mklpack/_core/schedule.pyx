"""The order in which a batch's sequences run: longest first, so that the live ones are always the leading rows."""

cimport cython
cimport numpy as cnp

import numpy as np

from .memory cimport data_of

cnp.import_array()


@cython.auto_pickle(False)
cdef class Schedule:
    @staticmethod
    def regular(Size steps, Size count, bint batch_first):
        """Sequences of one length, in a (T, N) or (N, T) array."""
        cdef cnp.npy_intp[2] shape = [count, 3]
        cdef Schedule self = Schedule.__new__(Schedule)
        self.storage = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INTP, False)
        cdef Sequence* sequences = <Sequence*>data_of(self.storage)
        cdef Size n
        for n in range(count):
            sequences[n] = Sequence(n * steps if batch_first else n, steps, n)
        self.order = Order(sequences, count, 1 if batch_first else count)
        return self

    @staticmethod
    def ragged(first, lengths, Size stride):
        """Sequence n has lengths[n] steps, from row first[n] on."""
        cdef Schedule self = Schedule.__new__(Schedule)
        ranks = np.argsort(-lengths, kind="stable")
        self.storage = np.stack([first[ranks], lengths[ranks], ranks], axis=1, dtype=np.intp)
        self.order = Order(<Sequence*>data_of(self.storage), len(ranks), stride)
        return self
