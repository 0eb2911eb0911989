# One step of a scan or of its convolution, straight from the arguments of mamba-ssm and causal-conv1d.
#
# Checking those in Python and viewing them in the operators' layout takes several times as long as a small step. So
# the usual calls are read here. Any other, a wrong one included, gives None, and Python takes it the long way.

from libc.math cimport INFINITY


@cython.final
@cython.auto_pickle(False)
cdef class StepReader(ScanReader):
    """Its methods raise ValueError for what is not usual."""

    cdef char* aligned(self, tensor, tuple shape) except NULL:
        cdef char* data = self.in_place("a tensor", tensor, shape)
        if not data:
            raise ValueError
        return data

    cdef scan.ScanArray signal(self, tensor, tuple shape) except *:
        """Of (N, D), or of (N, H, P) whose channels are evenly spaced."""
        if tensor is None:
            return scan.ScanArray(NULL, 0, 0, 0, 0)
        cdef char* data = self.aligned(tensor, shape)
        cdef tuple strides = tensor.stride()
        cdef Size channel = strides[len(strides) - 1]
        if len(shape) == 3 and <Size>strides[1] != channel * <Size>shape[2]:
            raise ValueError
        return scan.ScanArray(data, <Size>strides[0] * self.itemsize, 0, 0, channel * self.itemsize)

    cdef scan.ScanArray across(self, tensor, tuple shape) except *:
        """Of (N, S), or (N, G, S) whose middle axis is the groups."""
        cdef char* data = self.aligned(tensor, shape)
        cdef tuple strides = tensor.stride()
        cdef Size size = self.itemsize, group = strides[1] if len(shape) == 3 else 0
        return scan.ScanArray(data, <Size>strides[0] * size, 0, group * size, <Size>strides[len(shape) - 1] * size)

    cdef char* per_head(self, tensor, tuple shape) except? NULL:
        """Of one value for each head, expanded to this shape."""
        if tensor is None:
            return NULL
        if tensor.stride() != (1, 0, 0)[:len(shape)]:
            raise ValueError
        return self.aligned(tensor, shape)

    cdef read_scan(self, scan.ScanDescription* d, scan.ScanCall* call, state, x, dt, A, B, C, D, z, dt_bias):
        self.begin(x, 0)
        cdef tuple shape = <tuple>state.shape, side = <tuple>B.shape
        if not 3 <= len(shape) <= 4 or not 2 <= len(side) <= 3 or not state.is_contiguous():
            raise ValueError
        cdef tuple signal = shape[:-1], channels = shape[1:-1]
        cdef Size heads = shape[1] if len(shape) == 4 else 1, size = shape[len(shape) - 2]
        d.sequences, d.steps, d.states = shape[0], 1, shape[len(shape) - 1]
        d.groups = side[1] if len(side) == 3 else 1
        side = shape[:1] + side[1:-1] + shape[-1:]
        call.initial = call.final = self.aligned(state, shape)
        call.x, call.gate = self.signal(x, signal), self.signal(z, signal)
        call.b, call.c = self.across(B, side), self.across(C, side)
        if heads % d.groups:
            raise ValueError
        d.rate_per_state = len(shape) == 3 or A.is_contiguous()
        if d.rate_per_state:
            d.heads, d.head_size = heads * size, 1
            call.rates, call.step_bias = self.needed("A", A, shape[1:]), self.dense("dt_bias", dt_bias, channels)
            call.step_size = self.signal(dt, signal)
        else:
            d.heads, d.head_size = heads, size
            call.rates, call.step_bias = self.per_head(A, shape[1:]), self.per_head(dt_bias, channels)
            call.step_size = self.across(dt, signal)
            if call.step_size.channel:
                raise ValueError
            call.step_size.channel = call.step_size.group
        d.skip_per_head = not (d.rate_per_state or D is None or D.is_contiguous())
        call.skip = self.per_head(D, channels) if d.skip_per_head else self.dense("D", D, channels)


cdef bint is_usual_step(tuple tensors, Size required) except -1:
    """The first is the state. After `required` of them, any may be None."""
    for tensor in tensors[:required]:
        if not is_plain(tensor):
            return False
    return scan_needs(tensors) is None and (is_inference_mode_enabled() or not tensors[0].is_inference())


def usual_scan_step(state, x, dt, A, B, C, D, z, dt_bias, bint softplus):
    """As ssm.selective_state_update."""
    if not is_usual_step((state, x, dt, A, B, C, D, z, dt_bias), 6):
        return None
    cdef scan.ScanDescription description
    cdef scan.ScanCall call
    cdef StepReader reader = StepReader()
    try:
        reader.read_scan(&description, &call, state, x, dt, A, B, C, D, z, dt_bias)
    except (ValueError, RuntimeError):  # a sparse or nested tensor has no strides
        return None
    description.log_rates, description.softplus = False, softplus
    description.least_step, description.most_step = -INFINITY, INFINITY
    y = same_shape(x)
    call.y = scan.ScanArray(fresh_address(y), description.heads * description.head_size * reader.itemsize, 0, 0,
                            reader.itemsize)
    call.segments = NULL
    note_change(state)
    cdef c.Threads threads = threads_for_call(False)
    cdef int status
    with nogil:
        status = scan.mp_scan_forward(reader.kernels, &description, &call, &threads)
    check_status(status, "for a scan")
    return y


def usual_convolution_step(x, state, weight, bias, bint silu):
    """As ssm.causal_conv1d_update."""
    if not is_usual_step((state, x, weight, bias), 3):
        return None
    try:
        if x.dim() != 2 or weight.dim() != 2 or not (state.is_contiguous() or state.mT.is_contiguous()):
            return None
        convolution = CausalConvolution(x.unsqueeze(1), weight, bias, state, None, silu)
    except (ValueError, IndexError, RuntimeError):
        return None
    return convolution.advance().squeeze(1)
