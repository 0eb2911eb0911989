# Pooling over the last axis, or the last two.

cdef extern from "_engine/engine.h" nogil:
    ctypedef struct PoolingAxis:
        Size inputs, outputs, taps, stride, padding, dilation

    enum:
        POOL_MAX, POOL_MEAN, POOL_PADDED_MEAN

    ctypedef struct PoolingDescription:
        int kind
        Size images, depth
        PoolingAxis height, width

    int mp_pooling_forward(const c.Backend*, const PoolingDescription*, const void* x, void* y, const c.Threads*)

cdef dict POOLS = {"max": POOL_MAX, "mean": POOL_MEAN, "padded mean": POOL_PADDED_MEAN}


cdef PoolingAxis pooling_axis(Size inputs, tuple window, bint round_up) except *:
    """`window` is (taps, stride, padding, dilation). With `round_up`, a last window may overhang."""
    for size in window:
        if type(size) is not int or not 0 <= size < 1 << 24:
            raise Unfit
    cdef PoolingAxis axis = PoolingAxis(inputs, 0, window[0], window[1], window[2], window[3])
    if min(axis.taps, axis.stride, axis.dilation) < 1 or 2 * axis.padding > axis.taps:
        raise Unfit
    cdef Size room = inputs + 2 * axis.padding - (axis.taps - 1) * axis.dilation - 1
    if room < 0:
        raise Unfit
    axis.outputs = (room + (axis.stride - 1 if round_up else 0)) // axis.stride + 1
    if round_up and (axis.outputs - 1) * axis.stride >= inputs + axis.padding:
        axis.outputs -= 1
    return axis


def pool(x, str kind, list windows, bint round_up):
    """There is a window for each of one or two axes. Before those x has its channels, and perhaps a batch."""
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    cdef Size leading = len(shape) - len(windows)
    if leading not in (1, 2):
        raise Unfit
    cdef bint channels_last = has_channels_last(x)
    if not (channels_last or x.is_contiguous()):
        raise Unfit
    cdef char* source = address_as_is(x, dtype)
    cdef PoolingDescription pooling
    pooling.kind, pooling.depth = POOLS[kind], shape[1] if channels_last else 1
    pooling.images = product_of(shape[:leading]) // pooling.depth
    pooling.width = pooling_axis(shape[-1], windows[-1], round_up)
    pooling.height = PoolingAxis(1, 1, 1, 1, 0, 1)
    cdef tuple outputs = (pooling.width.outputs,)
    if len(windows) == 2:
        pooling.height = pooling_axis(shape[-2], windows[0], round_up)
        outputs = (pooling.height.outputs,) + outputs

    cdef c.WorthQuestion question = question_about(c.MP_POOLING, product_of(shape), pooling.width.outputs)
    question.stride, question.transposed = pooling.width.stride, channels_last
    # PyTorch is quick at the greatest along one axis, and at a mean with channels last.
    question.saves_more = len(windows) == 2 if pooling.kind == POOL_MAX else not channels_last
    need_gain(question)

    y = new_laid_out(x, shape[:leading] + outputs, channels_last)
    cdef char* target = address(y)
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    cdef int status
    with nogil:
        status = mp_pooling_forward(&backend, &pooling, source, target, &threads)
    check_status(status, "for pooling's scratch")
    return y
