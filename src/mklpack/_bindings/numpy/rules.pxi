# The engine's two rules, by name. _engine/rules/rules.h explains the arguments.

PRECISIONS = {c.mp_precision_name(code).decode(): code for code in range(c.MP_PRECISIONS)}

cdef dict KINDS = {
    "recurrent": c.MP_RECURRENT, "dense": c.MP_DENSE, "convolution": c.MP_CONVOLUTION, "norm": c.MP_NORM,
    "pointwise": c.MP_POINTWISE, "pooling": c.MP_POOLING,
}
cdef dict HOSTS = {"pytorch": c.MP_PYTORCH, "onnxruntime": c.MP_ONNX_RUNTIME}


cdef text_or_none(const char* text):
    return text.decode() if text else None


def choose_precision(kind, asked, Size inputs, Size outputs, *, bint raw=False, bint even_if_slower=False,
                     window=None):
    """A product's precision, and the reason if that is wider than the one asked for.

    A convolution also gives its `window`: (taps, stride, dilation, transposed).
    """
    cdef c.ConvolutionDescription group
    cdef c.PrecisionQuestion question = c.PrecisionQuestion(
        KINDS[kind], PRECISIONS[asked], inputs, outputs, raw, even_if_slower, NULL)
    if window is not None:
        group.taps, group.stride, group.dilation, group.transposed = window
        if min(group.taps, group.stride, group.dilation, inputs, outputs) > 0:
            group.channels, group.units, group.groups = inputs // group.taps, outputs, 1
            question.convolution = &group
    cdef c.PrecisionAnswer answer = c.mp_choose_precision(&question)
    return text_or_none(c.mp_precision_name(answer.precision)), text_or_none(answer.reason)


def reason_to_leave(host, kind, *, precision="float32", bint live=False, bint training=False, bint saves_more=False,
                    Size rows=0, Size inputs=0, Size outputs=0, Size taps=1, Size stride=1, Size dilation=1,
                    Size groups=1, bint transposed=False):
    """Why such a call is not worth taking from that runtime, or None if it is."""
    cdef c.WorthQuestion question = c.WorthQuestion(
        HOSTS[host], KINDS[kind], PRECISIONS[precision], live, training, saves_more, rows, inputs, outputs, taps,
        stride, dilation, groups, transposed)
    return text_or_none(c.mp_reason_to_leave(&question))


def set_host_products_are_tuned(bint tuned):
    """Returns what it was before."""
    cdef bint before = c.mp_host_products_are_tuned()
    c.mp_set_host_products_are_tuned(tuned)
    return before


def host_products_are_tuned():
    return c.mp_host_products_are_tuned()
