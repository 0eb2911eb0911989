# The operators of state-space layers. torch/ssm/_operators.py gives their shapes.
#
# Each class reads and checks one call, and can then run it either way. `backward` returns a gradient, or None, for each
# tensor of floats that the call has.

cimport mklpack._bindings.torch.scan as scan

cdef object empty_like = torch.empty_like, note_change = torch.autograd.graph.increment_version


def scan_needs(tuple tensors):
    """What stands between these and the engine: "conversion", "gradient" or nothing. All but the first may be None."""
    cdef bint recording = is_grad_enabled() and not is_inference_mode_enabled(), gradient = False
    dtype = tensors[0].dtype
    if dtype is not float32 and dtype is not float64:
        return "conversion"
    for tensor in tensors:
        if tensor is not None:
            if not is_plain(tensor) or tensor.dtype is not dtype or not tensor.is_cpu:
                return "conversion"
            gradient = gradient or (recording and tensor.requires_grad)
    return "gradient" if gradient else None


@cython.auto_pickle(False)
cdef class ScanReader:
    """Finds the addresses of one call's tensors, and keeps those that it reads alive."""

    cdef object dtype
    cdef Size itemsize
    cdef const c.Kernels* kernels
    cdef list kept

    cdef tuple begin(self, x, Size axes):
        """Returns the shape of x, which has that many axes, or with 0 at least one."""
        if not is_plain(x) or (x.dtype is not float32 and x.dtype is not float64):
            raise TypeError("x must be a plain tensor of float32 or float64")
        self.dtype, self.kept = x.dtype, []
        self.itemsize, self.kernels = itemsize_of(self.dtype), own_kernels(self.dtype).kernels
        cdef tuple shape = <tuple>x.shape
        if len(shape) == 0 or (axes and len(shape) != axes):
            raise ValueError(f"x must have {axes or 'some'} axes, got shape {tuple(shape)}")
        return shape

    cdef char* find(self, str name, tensor, tuple shape, dtype) except? NULL:
        """Checks a tensor. An empty one has no address."""
        if not is_plain(tensor) or tensor.dtype is not dtype or not tensor.is_cpu:
            raise TypeError(f"{name} must be a plain {dtype} tensor on the CPU")
        if not has_shape(tensor, shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
        if 0 in shape:
            return NULL
        self.kept.append(tensor)
        try:
            return address(tensor)
        except Unfit:
            raise NotInMemory(f"{name} must be a dense tensor whose values are in memory") from None

    cdef char* dense(self, str name, tensor, tuple shape, dtype=None) except? NULL:
        """Of the values, or of a contiguous copy. None is NULL."""
        if tensor is None:
            return NULL
        cdef char* data = self.find(name, tensor, shape, self.dtype if dtype is None else dtype)
        if data and (not tensor.is_contiguous() or <size_t>data % self.itemsize or tensor.is_neg()):
            self.kept.append(contiguous(tensor))
            return address(self.kept[-1])
        return data

    cdef char* needed(self, str name, tensor, tuple shape) except? NULL:
        if tensor is None:
            raise TypeError(f"{name} must be a tensor, got None")
        return self.dense(name, tensor, shape)

    cdef const int64_t* segments(self, tensor, Size sequences, Size steps) except? NULL:
        return <const int64_t*>self.dense("seq_idx", tensor, (sequences, steps), torch.int64)

    cdef scan.ScanArray strided(self, str name, tensor, tuple shape, bint optional=False) except *:
        """Of three axes or four."""
        cdef scan.ScanArray array = scan.ScanArray(NULL, 0, 0, 0, 0)
        if tensor is None and optional:
            return array
        array.data = self.find(name, tensor, shape, self.dtype)
        if <size_t>array.data % self.itemsize or tensor.is_neg():
            return self.strided(name, contiguous(tensor), shape)
        return self.with_strides(array.data, tensor.stride())

    cdef scan.ScanArray with_strides(self, char* data, tuple strides) except *:
        cdef Size size = self.itemsize, group = strides[2] if len(strides) == 4 else 0
        return scan.ScanArray(data, <Size>strides[0] * size, <Size>strides[1] * size, group * size,
                              <Size>strides[len(strides) - 1] * size)

    cdef scan.ScanArray fresh(self, tensor) except *:
        """Of a result of three axes, or None."""
        if tensor is None:
            return scan.ScanArray(NULL, 0, 0, 0, 0)
        return self.with_strides(fresh_address(tensor), tensor.stride())

    cdef char* in_place(self, str name, tensor, tuple shape) except? NULL:
        cdef char* data = self.find(name, tensor, shape, self.dtype)
        if <size_t>data % self.itemsize or tensor.is_neg():
            raise ValueError(f"{name} must be aligned, and not a negated view, to be changed in place")
        return data


cdef inline char* fresh_address(tensor) except? NULL:
    return NULL if tensor is None else <char*><size_t>tensor.data_ptr()


cdef inline same_layout(tensor):
    return None if tensor is None else with_few_faults(empty_like(tensor))


cdef inline same_shape(tensor):
    return None if tensor is None else new_output(tensor, <tuple>tensor.shape)


@cython.final
@cython.auto_pickle(False)
cdef class StateSpaceScan(ScanReader):
    cdef scan.ScanDescription description
    cdef scan.ScanCall call
    cdef tuple tensors, state_shape
    cdef bint final

    def __cinit__(self, x, dt, A, B, C, D, z, dt_bias, initial, seq_idx, bint log_rates, bint softplus, double least,
                  double most, bint final):
        cdef tuple shape = self.begin(x, 3), step_shape = <tuple>dt.shape, b_shape = <tuple>B.shape
        if len(step_shape) != 3 or len(b_shape) != 4:
            raise ValueError("dt must have 3 axes, and B 4")
        sequences, steps, channels = shape
        heads, groups, states = step_shape[2], b_shape[2], b_shape[3]
        cdef bint selective = A.dim() == 2
        if not (channels and heads and groups and states) or channels % heads or heads % groups:
            raise ValueError(f"x's {channels} channels, dt's {heads} heads and B's {groups} groups of {states} states "
                             "must all be positive, with whole heads in each group and whole channels in each head")
        if selective:
            heads = channels
        cdef bint skip_per_head = D is not None and not selective and has_shape(D, (heads,))
        self.description = scan.ScanDescription(sequences, steps, heads, channels // heads, groups, states, selective,
                                                log_rates, skip_per_head, softplus, least, most)
        self.tensors, self.final = (x, dt, A, B, C, D, z, dt_bias, initial), final
        self.state_shape = (sequences, channels, states)
        b_shape = (sequences, steps, groups, states)
        self.call.x = self.strided("x", x, shape)
        self.call.step_size = self.strided("dt", dt, (sequences, steps, heads))
        self.call.rates = self.needed("A", A, (channels, states) if selective else (heads,))
        self.call.b = self.strided("B", B, b_shape)
        self.call.c = self.strided("C", C, b_shape)
        self.call.skip = self.dense("D", D, (heads if skip_per_head else channels,))
        self.call.gate = self.strided("z", z, shape, True)
        self.call.step_bias = self.dense("dt_bias", dt_bias, (heads,))
        self.call.initial = self.dense("the state", initial, self.state_shape)
        self.call.segments = self.segments(seq_idx, sequences, steps)

    cdef run(self, char* final):
        cdef scan.ScanCall call = self.call
        y = same_layout(self.tensors[0])
        call.y, call.final = self.fresh(y), final
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_scan_forward(self.kernels, &self.description, &call, &threads)
        check_status(status, "for a scan")
        return y

    def forward(self):
        if not self.final:
            return [self.run(NULL)]
        final = self.tensors[0].new_empty(self.state_shape)
        return [self.run(fresh_address(final)), final]

    def advance(self):
        """Returns y, and leaves the last state where the first was, which must be contiguous."""
        state = self.tensors[8]
        cdef char* data = self.in_place("the state", state, self.state_shape)
        if data != <char*>self.call.initial:
            raise ValueError("the state must be contiguous")
        note_change(state)
        return self.run(data)

    def backward(self, dy, dfinal=None):
        x, dt, A, B, C, D, z, dt_bias, initial = self.tensors
        cdef scan.ScanGradients g
        g.y = self.strided("the gradient of y", dy, <tuple>x.shape)
        g.final = self.dense("the gradient of the last state", dfinal, self.state_shape)
        dx, ddt, dz = same_layout(x), same_layout(dt), same_layout(z)
        dA, dB, dC, dinitial = same_shape(A), same_shape(B), same_shape(C), same_shape(initial)
        dD, dbias = x.new_empty(self.state_shape[1]), x.new_empty(self.description.heads)
        g.x, g.step_size, g.gate = self.fresh(dx), self.fresh(ddt), self.fresh(dz)
        g.rates, g.b, g.c = fresh_address(dA), fresh_address(dB), fresh_address(dC)
        g.skip, g.step_bias, g.initial = fresh_address(dD), fresh_address(dbias), fresh_address(dinitial)
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_scan_backward(self.kernels, &self.description, &self.call, &g, &threads)
        check_status(status, "for a scan's gradients")
        if self.description.skip_per_head:
            dD = dD.view(self.description.heads, -1).sum(1)
        return [dx, ddt, dA, dB, dC, None if D is None else dD, dz, None if dt_bias is None else dbias, dinitial]


@cython.final
@cython.auto_pickle(False)
cdef class CausalConvolution(ScanReader):
    cdef scan.CausalConvolutionDescription description
    cdef scan.CausalConvolutionCall call
    cdef tuple tensors

    def __cinit__(self, x, weight, bias, past, seq_idx, bint silu):
        cdef tuple shape = self.begin(x, 3), weight_shape = <tuple>weight.shape
        sequences, steps, channels = shape
        taps = weight_shape[len(weight_shape) - 1] if weight_shape else 0
        if not taps:
            raise ValueError(f"weight must have at least one tap, got shape {tuple(weight_shape)}")
        self.description = scan.CausalConvolutionDescription(sequences, steps, channels, taps, silu)
        self.tensors = x, weight, bias, past
        self.call.x = self.strided("x", x, shape)
        self.call.weight = self.needed("weight", weight,
                                       (channels, 1, taps) if len(weight_shape) == 3 else (channels, taps))
        self.call.bias = self.dense("bias", bias, (channels,))
        self.call.segments = self.segments(seq_idx, sequences, steps)
        self.call.past_steps = taps - 1
        if past is not None:
            self.call.past_steps = max(taps - 1, past.shape[-1])
            self.call.past = steps_last(self.strided("the state", past, (sequences, channels, self.call.past_steps)))

    cdef run(self, bint advance):
        cdef scan.CausalConvolutionCall call = self.call
        y = same_layout(self.tensors[0])
        call.y, call.advance = self.fresh(y), advance
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_causal_convolution_forward(self.kernels, &self.description, &call, &threads)
        check_status(status, "for a convolution")
        return y

    def forward(self):
        return [self.run(False)]

    def advance(self):
        """Returns y for one step, and moves the past along. No two of its values may share their memory."""
        past = self.tensors[3]
        if self.description.steps != 1 or self.call.segments:
            raise ValueError("x must have one step, and no seq_idx")
        self.in_place("the state", past, (self.description.sequences, self.description.channels, self.call.past_steps))
        note_change(past)
        return self.run(True)

    def backward(self, dy):
        x, weight, bias, past = self.tensors
        cdef scan.CausalConvolutionGradients g
        g.y = self.strided("the gradient of y", dy, <tuple>x.shape)
        dx, dweight, dbias = same_layout(x), same_shape(weight), x.new_empty(self.description.channels)
        dpast = None if past is None else past.new_zeros(past.shape)
        g.x, g.weight, g.bias = self.fresh(dx), fresh_address(dweight), fresh_address(dbias)
        g.past = steps_last(self.fresh(dpast))
        if g.past.data:
            g.past.data += (self.call.past_steps - self.description.taps + 1) * g.past.step
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_causal_convolution_backward(self.kernels, &self.description, &self.call, &g, &threads)
        check_status(status, "for a convolution's gradients")
        return [dx, dweight, None if bias is None else dbias, dpast]


cdef inline scan.ScanArray steps_last(scan.ScanArray array) noexcept:
    """Of a tensor that is (N, D, T)."""
    array.step, array.channel = array.channel, array.step
    return array


@cython.final
@cython.auto_pickle(False)
cdef class LinearScan(ScanReader):
    cdef scan.LinearScanDescription description
    cdef scan.LinearScanCall call
    cdef tuple tensors

    def __cinit__(self, a, b, initial):
        cdef tuple shape = self.begin(b, 3)
        self.description = scan.LinearScanDescription(shape[0], shape[1], shape[2])
        self.tensors = a, b, initial
        self.call.a, self.call.b = self.strided("a", a, shape), self.strided("b", b, shape)
        self.call.initial = self.dense("initial", initial, (shape[0], shape[2]))

    def forward(self):
        cdef scan.LinearScanCall call = self.call
        h = same_layout(self.tensors[1])
        call.h = self.fresh(h)
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_linear_scan_forward(self.kernels, &self.description, &call, &threads)
        check_status(status, "for a scan")
        return [h]

    def backward(self, dh, h):
        a, b, initial = self.tensors
        cdef scan.LinearScanCall call = self.call
        cdef scan.LinearScanGradients g
        call.h, g.h = self.strided("h", h, <tuple>b.shape), self.strided("the gradient of h", dh, <tuple>b.shape)
        da, db, dinitial = same_layout(a), same_layout(b), same_shape(initial)
        g.a, g.b, g.initial = self.fresh(da), self.fresh(db), fresh_address(dinitial)
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_linear_scan_backward(self.kernels, &self.description, &call, &g, &threads)
        check_status(status, "for a scan's gradients")
        return [da, db, dinitial]


@cython.final
@cython.auto_pickle(False)
cdef class GatedNorm(ScanReader):
    cdef scan.GatedNormDescription description
    cdef scan.GatedNormCall call
    cdef tuple tensors, shape
    cdef Size width

    def __cinit__(self, x, weight, z, Size group_size, double epsilon, bint norm_before_gate):
        self.shape = self.begin(x, 0)
        self.width = self.shape[len(self.shape) - 1]
        if group_size < 1 or self.width < 1 or self.width % group_size:
            raise ValueError(f"the last axis of x must be whole groups of {group_size}, got {self.width}")
        self.description = scan.GatedNormDescription(<Size>x.numel() // self.width, self.width // group_size,
                                                     group_size, norm_before_gate, epsilon)
        self.tensors = x, weight, z
        self.call.x = self.rows("x", x)
        self.call.weight = self.needed("weight", weight, (self.width,))
        if z is not None:
            self.call.gate = self.rows("z", z)

    cdef c.Rows rows(self, str name, tensor) except *:
        """A slice of wider rows is read where it lies."""
        cdef char* data = self.find(name, tensor, self.shape, self.dtype)
        if not tensor.is_contiguous():
            tensor = tensor.reshape(-1, self.width)
            if tensor.stride(1) == 1 and not (<size_t>data % self.itemsize or tensor.is_neg()):
                self.kept.append(tensor)
                return c.dense(address(tensor), <Size>tensor.stride(0) * self.itemsize)
        return c.dense(self.dense(name, tensor, <tuple>tensor.shape), self.width * self.itemsize)

    cdef c.Rows fresh_rows(self, tensor) except *:
        return c.dense(fresh_address(tensor), self.width * self.itemsize)

    def forward(self):
        cdef scan.GatedNormCall call = self.call
        y = same_shape(self.tensors[0])
        call.y = self.fresh_rows(y)
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_gated_norm_forward(self.kernels, &self.description, &call, &threads)
        check_status(status, "for a norm")
        return [y]

    def backward(self, dy):
        x, weight, z = self.tensors
        cdef scan.GatedNormGradients g
        dx, dweight, dz = same_shape(x), same_shape(weight), same_shape(z)
        g.y, g.weight = self.rows("the gradient of y", dy), fresh_address(dweight)
        g.x, g.gate = self.fresh_rows(dx), self.fresh_rows(dz)
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = scan.mp_gated_norm_backward(self.kernels, &self.description, &self.call, &g, &threads)
        check_status(status, "for a norm's gradients")
        return [dx, dweight, dz]
