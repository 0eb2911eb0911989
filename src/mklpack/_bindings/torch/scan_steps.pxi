# One step of a scan or of its convolution, straight from the arguments of mamba-ssm and causal-conv1d.
#
# Checking those in Python and viewing them in the operators' layout takes several times as long as a small step. So
# the usual calls are read here. Any other, a wrong one included, gives None, and Python takes it the long way.

from libc.math cimport INFINITY

# Those that may be None come last, and then have no data.
cdef struct ScanStep:
    Placement state, x, dt, A, B, C, D, z, dt_bias

cdef struct ConvolutionStep:
    Placement state, x, weight, bias


cdef Size locate_step(tuple tensors, Size required, Placement* places) except -1:
    """Returns their item size, or 0 unless the engine can use each where it lies, and may change the first."""
    state = tensors[0]
    if not is_plain(state) or (state.dtype is not float32 and state.dtype is not float64):
        return 0
    cdef bint inferring = is_inference_mode_enabled(), recording = not inferring and is_grad_enabled()
    if not inferring and state.is_inference():
        return 0
    cdef Size i, axis, itemsize = itemsize_of(state.dtype)
    for i, tensor in enumerate(tensors):
        if tensor is None and i >= required:
            memset(&places[i], 0, sizeof(Placement))
            continue
        if not locate(tensor, &places[i]) or places[i].dtype != places[0].dtype or may_be_freed(tensor, places[i].data):
            return 0
        if <size_t>places[i].data % itemsize or tensor.is_neg() or (recording and tensor.requires_grad):
            return 0
        for axis in range(places[i].axes):
            if not places[i].shape[axis]:
                return 0
    return itemsize


cdef bint is_shaped(const Placement* place, const Size* shape, Size axes) noexcept:
    """True of an absent tensor, as are the next three."""
    return not place.data or (place.axes == axes and memcmp(place.shape, shape, axes * sizeof(Size)) == 0)


cdef bint is_dense_in(const Placement* place, const Size* shape, Size axes) noexcept:
    return is_shaped(place, shape, axes) and is_dense(place)


cdef bint is_per_head(const Placement* place, const Size* shape, Size axes) noexcept:
    """Whether it is one value for each head, expanded to this shape."""
    cdef const Size* strides = place.strides
    return not place.data or (is_shaped(place, shape, axes) and strides[0] == 1 and strides[1] == strides[2] == 0)


cdef bint is_signal(const Placement* place, const Size* shape, Size axes) noexcept:
    """Whether it is (N, D), or (N, H, P) with evenly spaced channels."""
    return is_shaped(place, shape, axes) and (axes == 2 or place.strides[1] == place.strides[2] * shape[2])


cdef scan.ScanArray one_step_of(const Placement* place, Size itemsize) noexcept:
    """Of two axes, or of three with groups in the middle."""
    if not place.data:
        return scan.ScanArray(NULL, 0, 0, 0, 0)
    return scan.ScanArray(place.data, place.strides[0] * itemsize, 0,
                          place.strides[1] * itemsize if place.axes == 3 else 0,
                          place.strides[place.axes - 1] * itemsize)


cdef bint read_scan_step(const ScanStep* step, Size itemsize, scan.ScanDescription* d, scan.ScanCall* call) noexcept:
    """Fills in all that the tensors decide, if they are usual."""
    cdef const Size* shape = step.state.shape
    cdef Size axes = step.state.axes
    if not (3 <= axes <= 4 and 2 <= step.B.axes <= 3 and is_dense(&step.state)):
        return False
    cdef Size heads = shape[1] if axes == 4 else 1, size = shape[axes - 2]
    d.sequences, d.steps, d.states = shape[0], 1, shape[axes - 1]
    d.groups = step.B.shape[1] if step.B.axes == 3 else 1
    if heads % d.groups or step.B.shape[0] != d.sequences or step.B.shape[step.B.axes - 1] != d.states:
        return False
    if not (is_shaped(&step.C, step.B.shape, step.B.axes)
            and is_signal(&step.x, shape, axes - 1) and is_signal(&step.z, shape, axes - 1)):
        return False

    call.initial = call.final = step.state.data
    call.x, call.gate = one_step_of(&step.x, itemsize), one_step_of(&step.z, itemsize)
    call.b, call.c = one_step_of(&step.B, itemsize), one_step_of(&step.C, itemsize)
    call.step_size = one_step_of(&step.dt, itemsize)
    call.rates, call.step_bias, call.skip, call.segments = step.A.data, step.dt_bias.data, step.D.data, NULL
    d.rate_per_state = is_dense_in(&step.A, shape + 1, axes - 1)
    d.skip_per_head = not is_dense_in(&step.D, shape + 1, axes - 2)
    if d.rate_per_state:
        d.heads, d.head_size = heads * size, 1
        return (is_signal(&step.dt, shape, axes - 1) and is_dense_in(&step.dt_bias, shape + 1, axes - 2)
                and not d.skip_per_head)
    d.heads, d.head_size = heads, size
    call.step_size.channel = call.step_size.group
    return (axes == 4 and is_shaped(&step.dt, shape, 3) and step.dt.strides[2] == 0
            and is_per_head(&step.A, shape + 1, 3) and is_per_head(&step.dt_bias, shape + 1, 2)
            and (not d.skip_per_head or is_per_head(&step.D, shape + 1, 2)))


def usual_scan_step(state, x, dt, A, B, C, D, z, dt_bias, bint softplus):
    """As ssm.selective_state_update."""
    cdef ScanStep step
    cdef scan.ScanDescription description
    cdef scan.ScanCall call
    cdef Size itemsize = locate_step((state, x, dt, A, B, C, D, z, dt_bias), 6, <Placement*>&step)
    if not itemsize or not read_scan_step(&step, itemsize, &description, &call):
        return None
    description.log_rates, description.softplus = False, softplus
    description.least_step, description.most_step = -INFINITY, INFINITY
    y = new_like(x, <tuple>x.shape)
    call.y = scan.ScanArray(fresh_address(y), description.heads * description.head_size * itemsize, 0, 0, itemsize)
    note_change(state)
    cdef const c.Kernels* kernels = own_kernels(state.dtype).kernels
    cdef c.Threads threads = threads_for_call(False)
    cdef int status
    with nogil:
        status = scan.mp_scan_forward(kernels, &description, &call, &threads)
    check_status(status, "for a scan")
    return y


cdef bint is_usual_convolution(const ConvolutionStep* step) noexcept:
    cdef const Size* shape = step.state.shape
    cdef Placement turned = step.state
    turned.shape[1], turned.shape[2] = shape[2], shape[1]
    turned.strides[1], turned.strides[2] = step.state.strides[2], step.state.strides[1]
    return (step.state.axes == 3 and (is_dense(&step.state) or is_dense(&turned))
            and is_shaped(&step.x, shape, 2) and is_dense_in(&step.bias, shape + 1, 1)
            and step.weight.axes == 2 and is_dense(&step.weight)
            and step.weight.shape[0] == shape[1] and step.weight.shape[1] - 1 <= shape[2])


def usual_convolution_step(x, state, weight, bias, bint silu):
    """As ssm.causal_conv1d_update."""
    cdef ConvolutionStep step
    cdef Size itemsize = locate_step((state, x, weight, bias), 3, <Placement*>&step)
    if not itemsize or not is_usual_convolution(&step):
        return None
    cdef const Size* shape = step.state.shape
    cdef const Size* strides = step.state.strides
    cdef scan.CausalConvolutionDescription description
    description = scan.CausalConvolutionDescription(shape[0], 1, shape[1], step.weight.shape[1], silu)
    y = new_like(x, (shape[0], shape[1]))
    cdef scan.CausalConvolutionCall call
    call.x = one_step_of(&step.x, itemsize)
    call.y = scan.ScanArray(fresh_address(y), shape[1] * itemsize, 0, 0, itemsize)
    call.past = scan.ScanArray(step.state.data, strides[0] * itemsize, strides[2] * itemsize, 0, strides[1] * itemsize)
    call.weight, call.bias, call.segments = step.weight.data, step.bias.data, NULL
    call.past_steps, call.advance = shape[2], True
    note_change(state)
    cdef const c.Kernels* kernels = own_kernels(state.dtype).kernels
    cdef c.Threads threads = threads_for_call(False)
    cdef int status
    with nogil:
        status = scan.mp_causal_convolution_forward(kernels, &description, &call, &threads)
    check_status(status, "for a convolution")
    return y
