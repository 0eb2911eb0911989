# Convolution along one axis, from live weights or packed ones.

cdef extern from "_engine/engine.h" nogil:
    ctypedef struct ConvolutionWeights:
        c.ConvolutionDescription description
        int backend
        Size itemsize
        const void* values
        const void* gains
        Size most_transformed_bytes

    ctypedef struct Signal:
        char* data
        Size sequence, channel, frame

    enum:
        MP_PAD_ZEROS, MP_PAD_REFLECT, MP_PAD_REPLICATE, MP_PAD_CIRCULAR

    ctypedef struct ConvolutionCall:
        Size count, length, outputs, before
        int padding
        Signal x, y, addend
        const void* bias
        c.Activation input_activation, activation

    int mp_convolution_pack(ConvolutionWeights*, int precision, const c.Threads*)
    void mp_convolution_free(ConvolutionWeights*)
    Size mp_convolution_outputs(const c.ConvolutionDescription*, Size length, Size before, Size after)
    int mp_convolution_forward(const ConvolutionWeights*, const ConvolutionCall*, const c.Threads*)

cdef enum:
    LONGEST_STEP = 1 << 24  # of a stride, dilation or padding, so that no size overflows

cdef dict PADDING_MODES = {
    "zeros": MP_PAD_ZEROS, "reflect": MP_PAD_REFLECT, "replicate": MP_PAD_REPLICATE, "circular": MP_PAD_CIRCULAR}


cdef Size single_size(value, Size least) except -1:
    """A size for one axis, which PyTorch takes alone or in a sequence."""
    if type(value) in (tuple, list) and len(value) == 1:
        value = value[0]
    if type(value) is not int or not least <= value <= LONGEST_STEP:
        raise Unfit
    return value


@cython.final
@cython.auto_pickle(False)
cdef class ConvolutionOptions:
    """The arguments of `conv1d`, or with an `output_padding` those of `conv_transpose1d`.

    `edges` is (left, right, mode), and stands for `padding`.
    """

    cdef bint transposed
    cdef Size stride, dilation, groups, before, after
    cdef int mode
    cdef bint same  # the padding keeps the length, and so depends on the weights

    def __cinit__(self, stride, padding, dilation, groups, output_padding=None, edges=None):
        self.transposed = output_padding is not None
        self.stride, self.dilation = single_size(stride, 1), single_size(dilation, 1)
        self.groups = single_size((groups,), 1)
        if edges is not None:
            if self.transposed or len(edges) != 3 or edges[2] not in PADDING_MODES:
                raise Unfit
            self.before, self.after = single_size(edges[0], 0), single_size(edges[1], 0)
            self.mode = PADDING_MODES[edges[2]]
        elif type(padding) is str:
            self.same = padding == "same" and self.stride == 1
            if self.transposed or not (self.same or padding == "valid"):
                raise Unfit
        else:
            self.before = self.after = single_size(padding, 0)
        if self.transposed:
            if single_size(output_padding, 0) >= max(self.stride, self.dilation):
                raise Unfit
            self.after -= single_size(output_padding, 0)

    @property
    def layer(self):
        """What a pack depends on: (transposed, stride, dilation, groups)."""
        return self.transposed, self.stride, self.dilation, self.groups

    def rows_of(self, x):
        """About how many rows of a product each weight meets in a call on x. Toom-Cook halves them."""
        cdef tuple shape = shape_of(x)
        if len(shape) not in (2, 3):
            raise Unfit
        cdef Size steps = <Size>shape[-1] // (1 if self.transposed else self.stride)
        return (<Size>shape[0] if len(shape) == 3 else 1) * steps // 2

    cdef describe(self, weight, ConvolutionWeights* weights, list copies):
        """Fills in live weights, and returns their dtype."""
        cdef tuple shape = shape_of(weight)
        dtype = dtype_of(weight)
        if len(shape) != 3 or <Size>shape[0] % self.groups or not 0 < <Size>shape[2] <= LONGEST_STEP:
            raise Unfit
        cdef Size first = shape[0], second = <Size>shape[1] * self.groups
        memset(weights, 0, sizeof(ConvolutionWeights))
        weights.description = c.ConvolutionDescription(
            first if self.transposed else second, second if self.transposed else first, shape[2], self.stride,
            self.dilation, self.groups, self.transposed)
        weights.backend, weights.itemsize = default_backend(), itemsize_of(dtype)
        weights.values = dense_address(weight, dtype, None, copies)
        if weight.stride(2) != 1 and shape[2] > 1:
            raise Unfit("its weights are not contiguous, and PyTorch lays its result out to match")
        return dtype

    cdef size_call(self, const c.ConvolutionDescription* layer, ConvolutionCall* call):
        """From the call's length, its padding and its outputs."""
        cdef Size before = self.before, after = self.after, more = (layer.taps - 1) * layer.dilation
        if self.same:
            before, after = more // 2, more - more // 2
        if self.mode in (MP_PAD_REFLECT, MP_PAD_CIRCULAR):
            if max(before, after) + (self.mode == MP_PAD_REFLECT) > call.length:
                raise Unfit
        call.before, call.padding = before, self.mode
        call.outputs = mp_convolution_outputs(layer, call.length, before, after) if call.length < 1LL << 38 else 0
        if call.outputs < 1:
            raise Unfit


@cython.final
@cython.auto_pickle(False)
cdef class PackedConvolution:
    """Weights for calls with the stride, dilation and groups of these options. The tensor is not read again."""

    cdef ConvolutionWeights weights
    cdef object dtype
    cdef int precision

    def __cinit__(self, weight, ConvolutionOptions options not None, precision, Size most_transformed_bytes=0):
        cdef list copies = []
        self.dtype = options.describe(weight, &self.weights, copies)
        self.weights.most_transformed_bytes = most_transformed_bytes
        self.precision = PRECISIONS[precision] if self.dtype is float32 else c.MP_FULL
        cdef int status
        cdef c.Threads threads = threads_for_call(False)
        with nogil:
            status = mp_convolution_pack(&self.weights, self.precision, &threads)
        check_status(status, f"to pack a {tuple(weight.shape)} weight")

    def __dealloc__(self):
        mp_convolution_free(&self.weights)


cdef Signal signal_of(tensor, dtype, Size itemsize, list copies) except *:
    """Of a tensor (N, C, T) or (C, T), with any strides."""
    cdef Placement placement
    if not locate(tensor, &placement) or tensor.dtype is not dtype or not stored_bytes(tensor, &placement, itemsize):
        raise unfit(tensor)
    if <size_t>placement.data % itemsize or tensor.is_neg():
        copies.append(contiguous(tensor))
        return signal_of(copies[-1], dtype, itemsize, copies)
    cdef Size last = placement.axes - 1
    return Signal(placement.data, placement.strides[0] * itemsize, placement.strides[last - 1] * itemsize,
                  placement.strides[last] * itemsize)


cdef c.WorthQuestion convolution_question(const c.ConvolutionDescription* layer, Size length) noexcept:
    cdef c.WorthQuestion question = question_about(c.MP_CONVOLUTION, length, layer.units)
    question.inputs, question.taps, question.transposed = layer.channels, layer.taps, layer.transposed
    question.stride, question.dilation, question.groups = layer.stride, layer.dilation, layer.groups
    return question


def convolve(x, weight, gains, bias, ConvolutionOptions options not None, before=None, after=None,
             bint saves_more=False):
    """`after(convolution(before(x)))`, for activations as (kind, alpha, beta).

    `weight` is a tensor or a PackedConvolution. With `gains`, each weight[i] is first scaled to the length gains[i].
    `saves_more` says that PyTorch would have more to do, such as a norm that has been folded in.
    """
    cdef list copies = []
    cdef ConvolutionWeights live
    cdef ConvolutionWeights* weights = &live
    cdef int precision = c.MP_FULL
    if type(weight) is PackedConvolution:
        precision = (<PackedConvolution>weight).precision
        weights, dtype = &(<PackedConvolution>weight).weights, (<PackedConvolution>weight).dtype
    else:
        dtype = options.describe(weight, &live, copies)
        live.gains = optional_address(gains, dtype, (weight.shape[0], 1, 1), copies)
    cdef c.ConvolutionDescription* layer = &weights.description
    cdef Size itemsize = weights.itemsize
    cdef tuple shape = shape_of(x)
    if len(shape) not in (2, 3) or shape[-2] != layer.channels or layer.transposed != options.transposed:
        raise Unfit

    cdef ConvolutionCall call
    memset(&call, 0, sizeof(call))
    call.count, call.length = shape[0] if len(shape) == 3 else 1, shape[-1]
    options.size_call(layer, &call)
    call.x = signal_of(x, dtype, itemsize, copies)
    call.bias = optional_address(bias, dtype, (layer.units,), copies)
    call.input_activation, call.activation = activation_of(before), activation_of(after)
    saves_more |= gains is not None or before is not None or after is not None
    cdef c.WorthQuestion question = convolution_question(layer, call.length)
    question.precision = precision
    question.saves_more = saves_more or call.padding != MP_PAD_ZEROS or call.x.frame != itemsize
    need_gain(question)
    y = new_output(x, shape[:-2] + (layer.units, call.outputs))
    call.y = Signal(address(y), layer.units * call.outputs * itemsize, call.outputs * itemsize, itemsize)

    cdef c.Threads threads = threads_for_call(True)
    cdef int status
    with nogil:
        status = mp_convolution_forward(weights, &call, &threads)
    check_status(status, "for a convolution")
    return y
