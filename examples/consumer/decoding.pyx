# cython: language_level=3, boundscheck=False, wraparound=False
"""Greedy decoding with a recurrent network: the whole loop runs in C, without the GIL."""

cimport mklpack.cython_api as mp

import threading

import numpy as np


cdef int check(int status) except -1 nogil:
    if status != mp.STATUS_OK:
        with gil:
            raise ValueError(mp.status_message(status).decode())
    return 0


cdef class Decoder:
    """Feeds a float32 RNN, LSTM or GRU its own likeliest token, until that is `end`.

    For V tokens, `embeddings` is (V, I), and the output layer has `weight` (V, H) and `bias` (V,).
    Threads take turns at one Decoder, so give each its own.
    """

    cdef mp.Stream* stream
    cdef mp.Weight* scorer
    cdef Py_ssize_t layers, inputs, outputs, cells, vocabulary
    cdef const float[:, ::1] embeddings
    cdef const float[::1] bias
    cdef float[::1] hidden, scores
    cdef object lock

    def __cinit__(self, layer, const float[:, ::1] embeddings not None, const float[:, ::1] weight not None,
                  const float[::1] bias not None):
        self.stream = mp.stream_new(layer, 1)
        check(mp.stream_shape(self.stream, &self.layers, NULL, &self.inputs, &self.outputs, &self.cells))
        self.vocabulary = bias.shape[0]
        # mklpack is given pointers, so the arrays' shapes are ours to check.
        expect("embeddings", embeddings, (self.vocabulary, self.inputs))
        expect("weight", weight, (self.vocabulary, self.outputs))
        self.scorer = mp.weight_pack_f32(&weight[0, 0], self.outputs, self.vocabulary, self.outputs, True,
                                         mp.BACKEND_DEFAULT)
        if not self.scorer:
            raise MemoryError("the output layer could not be packed")
        self.embeddings, self.bias = embeddings, bias
        self.hidden, self.scores = np.empty(self.outputs, np.float32), np.empty(self.vocabulary, np.float32)
        self.lock = threading.Lock()

    def __dealloc__(self):
        mp.stream_free(self.stream)
        mp.weight_free(self.scorer)

    def decode(self, const float[:, ::1] h not None, const float[:, ::1] c=None, *, Py_ssize_t start,
               Py_ssize_t end, Py_ssize_t limit):
        """At most `limit` tokens that follow `start`, and the log probability of all choices, that of `end` too.

        The initial state is h, (L, H), and for an LSTM also c.
        """
        expect("h", h, (self.layers, self.outputs))
        if c is not None:
            expect("c", c, (self.layers, self.cells))
        if not 0 <= start < self.vocabulary:
            raise ValueError(f"start must be a token below {self.vocabulary}, got {start}")
        cdef Py_ssize_t[::1] tokens = np.empty(limit, np.intp)
        cdef Py_ssize_t count = 0, token = start
        cdef double log_probability = 0
        with self.lock, nogil:
            check(mp.stream_set_state_f32(self.stream, &h[0, 0], NULL if c is None else &c[0, 0]))
            while count < limit:
                token = self.follow(token)
                log_probability += self.scores[token]
                if token == end:
                    break
                tokens[count] = token
                count += 1
        return list(tokens[:count]), log_probability

    cdef Py_ssize_t follow(self, Py_ssize_t token) except -1 nogil:
        """One step. Leaves each token's log probability in `scores`, and returns the likeliest."""
        cdef float* hidden = &self.hidden[0]
        cdef float* scores = &self.scores[0]
        cdef Py_ssize_t i, best = 0
        check(mp.stream_step_f32(self.stream, &self.embeddings[token, 0], self.inputs, hidden, self.outputs))
        for i in range(self.vocabulary):
            scores[i] = self.bias[i]
        check(mp.weight_matmul_f32(self.scorer, hidden, 1, self.outputs, scores, self.vocabulary, True))
        check(mp.softmax_f32(scores, scores, 1, self.vocabulary, 1, True, mp.BACKEND_DEFAULT))
        for i in range(self.vocabulary):
            if scores[i] > scores[best]:
                best = i
        return best


def expect(name, array, shape):
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
