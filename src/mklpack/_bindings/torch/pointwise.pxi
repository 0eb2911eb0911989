# Activations, the gated linear unit, padding and cross entropy. A result has the strides that PyTorch would give it.

cdef extern from "_engine/engine.h" nogil:
    int mp_gating_forward(const c.Backend*, Size rows, Size length, c.Rows values, c.Rows gates, c.Rows y,
                          const c.Threads*)

    enum:
        MARGIN_REFLECT, MARGIN_REPLICATE

    ctypedef struct PaddingDescription:
        int margin
        Size itemsize, rows, length, left, right

    int mp_padding_forward(const PaddingDescription*, c.Rows x, c.Rows y, const c.Threads*)

    ctypedef struct CrossEntropyDescription:
        Size rows, classes
        const int64_t* targets
        int64_t ignored

    int mp_cross_entropy_forward(const c.Backend*, const CrossEntropyDescription*, c.Rows scores, void* losses,
                                 c.Rows log_softmax, const c.Threads*)
    int mp_cross_entropy_backward(const c.Backend*, const CrossEntropyDescription*, c.Rows log_softmax,
                                  const void* dlosses, c.Rows dscores, const c.Threads*)


def activate(x, activation, bint in_place):
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    cdef char* source = address_as_is(x, dtype)
    cdef Size itemsize = itemsize_of(dtype), count = product_of(shape), length = count, stride = count
    if not shape:
        raise Unfit
    if x.is_contiguous():
        y = x if in_place else new_output(x, shape)
    elif fills_its_memory(x):
        y = x if in_place else with_few_faults(x.new_empty_strided(shape, x.stride()))
    else:
        stride = leading_stride(x, &length)
        if not stride:
            raise Unfit
        need_long_rows(c.MP_POINTWISE, length)
        y = x if in_place else new_output(x, shape)
    cdef c.Rows target = c.dense(address(y), (stride if in_place else length) * itemsize)
    cdef c.Activation function = activation_of(activation)
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    with nogil:
        c.mp_activation_forward_rows(&backend, &function, c.dense(source, stride * itemsize), target, count // length,
                                     length, &threads)
    return y


def gate(x, Size axis):
    """The first half of an axis, times the sigmoid of the second."""
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    if not -len(shape) <= axis < len(shape) or shape[axis] % 2 or not x.is_contiguous():
        raise Unfit
    axis += len(shape) if axis < 0 else 0
    cdef char* source = address_as_is(x, dtype)
    cdef Size rows = product_of(shape[:axis]), length = product_of(shape[axis:]) // 2
    cdef Size half = length * itemsize_of(dtype)
    need_long_rows(c.MP_POINTWISE, length)
    y = new_output(x, shape[:axis] + (shape[axis] // 2,) + shape[axis + 1:])
    cdef c.Rows target = c.dense(address(y), half)
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    with nogil:
        mp_gating_forward(&backend, rows, length, c.dense(source, 2 * half), c.dense(source + half, 2 * half), target,
                          &threads)
    return y


def pad_rows(x, Size left, Size right, bint reflect):
    """Pads the last of two or three axes with a reflection, or else with copies of the value at each end."""
    cdef list copies = []
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    if len(shape) not in (2, 3) or min(left, right) < 0 or max(left, right) >= (shape[-1] if reflect else 1 << 40):
        raise Unfit
    cdef PaddingDescription padding = PaddingDescription(
        MARGIN_REFLECT if reflect else MARGIN_REPLICATE, itemsize_of(dtype), product_of(shape[:-1]), shape[-1], left,
        right)
    cdef c.Rows source = as_rows(x, dtype, padding.length, copies)
    y = new_output(x, shape[:-1] + (left + padding.length + right,))
    cdef c.Rows target = c.dense(address(y), (left + padding.length + right) * padding.itemsize)
    cdef c.Threads threads = threads_for_call(False)
    with nogil:
        mp_padding_forward(&padding, source, target, &threads)
    return y


cdef CrossEntropyDescription describe_loss(scores, targets, int64_t ignored, list copies) except *:
    """The engine reads a copy of the targets, so that none can change after it has been checked."""
    cdef tuple shape = shape_of(scores)
    if len(shape) != 2 or not has_shape(targets, shape[:1]):
        raise Unfit
    typed_address(targets, torch.int64)
    copies.append(contiguous(targets))
    cdef CrossEntropyDescription loss = CrossEntropyDescription(
        shape[0], shape[1], <const int64_t*>address(copies[-1]), ignored)
    cdef Size row
    for row in range(loss.rows):
        if loss.targets[row] != ignored and not 0 <= loss.targets[row] < loss.classes:
            raise Unfit
    return loss


def cross_entropy_forward(scores, targets, int64_t ignored, bint training):
    """Each row's loss; and in training the logarithm of the softmax, else None."""
    cdef list copies = []
    dtype = dtype_of(scores)
    cdef CrossEntropyDescription loss = describe_loss(scores, targets, ignored, copies)
    cdef c.Rows source = as_rows(scores, dtype, loss.classes, copies)
    losses = new_like(scores, (loss.rows,))
    log_softmax = new_output(scores, (loss.rows, loss.classes)) if training else None
    cdef char* target = address(losses)
    cdef c.Rows kept = c.dense(address(log_softmax) if training else NULL, loss.classes * itemsize_of(dtype))
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    with nogil:
        mp_cross_entropy_forward(&backend, &loss, source, target, kept, &threads)
    return losses, log_softmax


def cross_entropy_backward(dlosses, log_softmax, targets, int64_t ignored):
    cdef list copies = []
    dtype = dtype_of(log_softmax)
    cdef CrossEntropyDescription loss = describe_loss(log_softmax, targets, ignored, copies)
    cdef c.Rows kept = as_rows(log_softmax, dtype, loss.classes, copies)
    cdef char* upstream = dense_address(dlosses, dtype, (loss.rows,), copies)
    dscores = new_output(log_softmax, (loss.rows, loss.classes))
    cdef c.Rows target = c.dense(address(dscores), loss.classes * itemsize_of(dtype))
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    with nogil:
        mp_cross_entropy_backward(&backend, &loss, kept, upstream, target, &threads)
    return dscores
