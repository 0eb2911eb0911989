# cython: language_level=3, boundscheck=False, wraparound=False
"""Gradient descent on a recurrent layer: every step runs in C, without the GIL."""

cimport mklpack.cython_api as mp

import numpy as np


def fit(layer, const float[:, :, ::1] x not None, const Py_ssize_t[::1] lengths not None,
        const float[:, :, ::1] target not None, *, Py_ssize_t steps, float rate):
    """Lowers half the squared error of a float32 layer's output, and leaves the layer itself as it is.

    x is (T, N, I). `target` is shaped as the output, and like it is zero beyond each sequence's length.
    Returns the new weights and the last gradients, both by name, and the loss before each step.
    """
    cdef mp.Layer* copy = mp.layer_new(layer)
    cdef Py_ssize_t times = x.shape[0], batch = x.shape[1], directions, inputs, outputs, count, step, i
    cdef float[::1] weights, gradients, errors
    cdef double[::1] losses
    cdef mp.Tape* tape = NULL
    cdef int status = mp.STATUS_OK
    try:
        mp.layer_shape(copy, NULL, &directions, &inputs, &outputs, NULL, &count)
        outputs *= directions
        # mklpack is given pointers, so the arrays' shapes are ours to check.
        if x.shape[2] != inputs or lengths.shape[0] != batch or np.shape(target) != (times, batch, outputs):
            raise ValueError(f"x, lengths and target must be (T, N, {inputs}), (N,) and (T, N, {outputs})")
        weights, gradients = np.zeros((2, count), np.float32)
        errors, losses = np.empty(times * batch * outputs, np.float32), np.zeros(steps)
        with nogil:
            status = mp.layer_get_weights_f32(copy, &weights[0])
            for step in range(steps):
                status = status or mp.layer_forward_f32(copy, &x[0, 0, 0], times, batch, inputs, &lengths[0], NULL,
                                                        &errors[0], outputs, NULL, NULL, step, &tape)
                if status:
                    break
                for i in range(errors.shape[0]):
                    errors[i] -= (&target[0, 0, 0])[i]
                    losses[step] += errors[i] * errors[i] / 2
                status = mp.tape_backward_f32(tape, &errors[0], outputs, NULL, 0, NULL, NULL, &gradients[0])
                mp.tape_free(tape)
                for i in range(count):
                    weights[i] -= rate * gradients[i]
                status = status or mp.layer_set_weights_f32(copy, &weights[0])
    finally:
        mp.layer_free(copy)
    if status:
        raise ValueError(mp.status_message(status).decode())
    return by_name(layer, weights), by_name(layer, gradients), list(losses)


def by_name(layer, values):
    """The parameters lie end to end, in the order of the state dict."""
    named, start = {}, 0
    for name, array in layer.state_dict().items():
        named[name] = np.reshape(values[start:start + array.size], array.shape)
        start += array.size
    return named
