/* Activations and softmax, on contiguous arrays. Part of engine.h.
 *
 * A result may be one of the call's other arrays, but may not overlap one in any other way. */
#pragma once

/* y = f(x). */
int mp_activation_forward(const Backend* backend, const Activation* f, const void* x, void* y, ptrdiff_t count,
                          const Threads* threads);
/* The same on `rows` runs of `length` values, which need not touch. */
int mp_activation_forward_rows(const Backend* backend, const Activation* f, Rows x, Rows y, ptrdiff_t rows,
                               ptrdiff_t length, const Threads* threads);
/* dx = dy f'(x). y is f(x) or NULL. With it, tanh and sigmoid are quicker, and do not read x. */
int mp_activation_backward(const Backend* backend, const Activation* f, const void* x, const void* y, const void* dy,
                           void* dx, ptrdiff_t count, const Threads* threads);

/* Over the middle axis of (outer, length, inner). kernels/pointwise/softmax.h has the forms. */
typedef struct {
    ptrdiff_t outer, length, inner;
    int form;
} SoftmaxDescription;

/* With NULL for dy, out is the softmax of x. Otherwise it is the gradient of x. */
int mp_softmax(const Backend* backend, const SoftmaxDescription* description, const void* x, const void* dy, void* out,
               const Threads* threads);
