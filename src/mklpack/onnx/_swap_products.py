"""Which MatMul, Gemm and Conv nodes we take, and as what."""

from __future__ import annotations

import math
from typing import Any

import onnx
from onnx import TensorProto

from .._base.activation_spec import ActivationLike
from .._bindings.numpy.engine import FULL
from ._graph import Graph
from ._protos import attributes_of, input_of
from ._swap import Left, Settings, Swap, activation_attributes, precisions, weight

# ONNX's name -> ours, and its parameters with their defaults.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "": ("identity", {}),
    "Relu": ("relu", {}),
    "Tanh": ("tanh", {}),
    "Sigmoid": ("sigmoid", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
}
_PADDINGS = {b"NOTSET": 0, b"VALID": 0, b"SAME_UPPER": 1, b"SAME_LOWER": 2}
_LONGEST_STEP = 2**24  # as in _bindings/onnxruntime/convolution.cpp

# Where we win. The rule is fixed, so that a file always gives the same numbers. In float32, ONNX Runtime's
# product is as quick as ours until its weights outgrow the cache, so a smaller one must save something else:
# a node, or a copy of the weights for each step of a loop that was unrolled.
_LEAST_UNITS = 16
_LEAST_WEIGHTS = 2**14
_LEAST_LONE_WEIGHTS = 2**19
_LEAST_NARROW_FILTERS = 2**12  # with fewer weights, rounding the input costs what it saves
# A convolution's window is its channels times taps. With a small one, transposing the result costs too much,
# unless a stride or a narrow precision favours us, or the input is short.
_LEAST_WINDOW, _LEAST_FAVOURED_WINDOW, _LEAST_SHORT_WINDOW = 192, 128, 48
_MOST_SHORT_STEPS = 64
_MOST_POINTWISE_STEPS = 16  # ONNX Runtime gathers nothing for one tap, and is slow only on short sequences


def swap_dense(node: onnx.NodeProto, graph: Graph, settings: Settings) -> Swap:
    """Return our node for a MatMul or Gemm, with any bias and activation after it, or raise `Left`."""
    given = attributes_of(node)
    matrix = weight(graph, node.input[1])
    if len(matrix.dims) != 2:
        raise Left("the weights are not a matrix")
    if any(given.get(name) for name in ("transA", "transBatchA", "transBatchB")):
        raise Left("its first operand is transposed")
    transposed = bool(given.get("transB"))
    k, units = reversed(matrix.dims) if transposed else matrix.dims
    precision = precisions(settings.precision, graph.is_raw(node.input[0]), longest_sum=k)[1]

    addend, beta, absorbed = input_of(node, 2), given.get("beta", 1.0), []
    fused = given.get("activation", b"").decode()
    if not addend and not fused and (add := graph.only_reader(node.output[0])) and add.op_type == "Add":
        other = add.input[add.input[0] == node.output[0]]
        bias = graph.constant(other)
        if bias and bias.data_type == TensorProto.FLOAT and bias.dims == [units]:
            addend, beta, absorbed = other, 1.0, [add]
    parameters = {
        key: given[f"activation_{key}"] for key in ("alpha", "beta") if f"activation_{key}" in given
    }
    activation = _activation(fused, parameters) if fused else _absorb_activation(node, graph, absorbed)
    saves = precision != FULL or absorbed or graph.uses(node.input[1]) > 1
    if units < _LEAST_UNITS or k * units < (_LEAST_WEIGHTS if saves else _LEAST_LONE_WEIGHTS):
        raise Left("it is too small to gain")

    alpha = given.get("alpha", 1.0)
    attributes = {
        "gemm": node.op_type.endswith("Gemm"),
        "transposed": transposed,
        "alpha": alpha,
        "beta": beta,
        "precision": precision,
        **activation_attributes("activation", activation),
    }
    shared = id(matrix), transposed, alpha, precision
    return Swap(
        "Dense", [*node.input[:2], addend], [node, *absorbed][-1].output, attributes, shared, absorbed
    )


def swap_convolution(node: onnx.NodeProto, graph: Graph, settings: Settings) -> Swap:
    """Return our node for a Conv or FusedConv, or raise `Left`."""
    given = attributes_of(node)
    filters = weight(graph, node.input[1])
    if len(filters.dims) != 3:
        raise Left("it is not along one axis")
    if given.get("group", 1) != 1:
        raise Left("it has groups")
    if input_of(node, 3):
        raise Left("ONNX Runtime has fused a sum into it")
    units, channels, taps = filters.dims
    steps = [*given.get("strides", [1]), *given.get("dilations", [1])]
    auto_pad = given.get("auto_pad", b"NOTSET")
    pads = given.get("pads", [0, 0]) if auto_pad == b"NOTSET" else [0, 0]
    if (
        (len(steps), len(pads), given.get("kernel_shape", [taps])) != (2, 2, [taps])
        or not all(0 <= number <= _LONGEST_STEP for number in (steps[0] - 1, steps[1] - 1, *steps, *pads))
        or auto_pad not in _PADDINGS
        or (_PADDINGS[auto_pad] and (steps[1] > 1 or steps[0] > taps))
    ):
        raise Left("its strides, dilations or pads are unusual")
    wanted = settings.precision if units * channels * taps >= _LEAST_NARROW_FILTERS else "float32"
    precision = precisions(wanted, graph.is_raw(node.input[0]), longest_sum=channels * taps)[1]
    length = (graph.shape(node.input[0]) or [None])[-1] or math.inf
    narrow = precision != FULL and units * channels >= _LEAST_WEIGHTS
    if length <= _MOST_SHORT_STEPS:
        least_window = _LEAST_SHORT_WINDOW
    elif steps[0] != 1 or narrow:
        least_window = _LEAST_FAVOURED_WINDOW
    else:
        least_window = _LEAST_WINDOW
    if units < _LEAST_UNITS or channels * taps < least_window:
        raise Left("it is too small to gain")
    if steps[0] > 2 * (taps if steps[1] == 1 else 1):
        raise Left("its stride skips most of its input")
    short = length <= _MOST_POINTWISE_STEPS
    if taps == steps[0] == 1 and not (short or narrow):
        raise Left("it has one tap, and its input may be long")

    absorbed: list[onnx.NodeProto] = []
    fused = given.get("activation", b"").decode()
    parameters = dict(zip(("alpha", "beta"), given.get("activation_params", ()), strict=False))
    activation = _activation(fused, parameters) if fused else _absorb_activation(node, graph, absorbed)
    attributes = {
        "stride": steps[0],
        "dilation": steps[1],
        "padding": _PADDINGS[auto_pad],
        "pad_before": pads[0],
        "pad_after": pads[1],
        "precision": precision,
        **activation_attributes("activation", activation),
    }
    shared = id(filters), precision
    return Swap("Convolution", node.input[:3], [node, *absorbed][-1].output, attributes, shared, absorbed)


def _activation(name: str, parameters: dict[str, Any]) -> ActivationLike:
    if name not in _ACTIVATIONS:
        raise Left(f"ONNX Runtime has fused {name} into it")
    ours, defaults = _ACTIVATIONS[name]
    return ours, {key: parameters.get(key, default) for key, default in defaults.items()}


def _absorb_activation(node: onnx.NodeProto, graph: Graph, absorbed: list[onnx.NodeProto]) -> ActivationLike:
    """Return the activation that alone reads the result so far, and add its node to `absorbed`."""
    reader = graph.only_reader([node, *absorbed][-1].output[0])
    if reader is None or reader.op_type not in _ACTIVATIONS:
        return "identity"
    absorbed.append(reader)
    return _activation(reader.op_type, attributes_of(reader))
