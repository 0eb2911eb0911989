"""Turns the convolution of an image of one row into one along one axis. tf2onnx writes Keras's Conv1D so."""

from __future__ import annotations

import onnx_ir as ir

from .._graphs.constants import constant, integers
from .._graphs.editing import remove_unused
from .._graphs.values import attributes_of, inputs_of, is_standard, made_by

_ROWS = 2  # their axis in an image
# The attributes that have values for each axis, and the value that leaves the row alone.
_BY_AXIS = {
    "dilations": 1,
    "kernel_shape": 1,
    "output_padding": 0,
    "output_shape": 1,
    "pads": 0,
    "strides": 1,
}


def flatten_convolution(node: ir.Node) -> None:
    """Replace `node`, if a Squeeze takes the axis of rows from its result.

    After a ConvTranspose, tf2onnx first cuts and pads the image. There the Unsqueeze before it must tell.
    """
    graph, given, (image, filters, *bias) = node.graph, attributes_of(node), inputs_of(node)
    result, stored = node.outputs[0], constant(filters)
    if graph is None or stored is None or len(stored.shape) != 4 or stored.shape[2] != 1 or len(bias) > 1:
        return
    if any(value != usual for name, usual in _BY_AXIS.items() for value in given.get(name, ())[::2]):
        return
    if len(given.get("output_shape", ())) > 2:
        return
    is_read_once = len(result.uses()) == 1 and not result.is_graph_output()
    squeeze = result.consumers()[0] if is_read_once else None
    if squeeze and (squeeze.graph is not graph or _axis_of(squeeze, "Squeeze") != _ROWS):
        squeeze = None
    unsqueeze = _maker_of_row(image)
    example = squeeze or (unsqueeze if node.op_type == "ConvTranspose" else None)
    if example is None:
        return

    nodes = []
    if unsqueeze and unsqueeze is image.producer() and unsqueeze.graph is graph:
        signal = inputs_of(unsqueeze)[0]
    else:
        nodes.append(_on_rows("Squeeze", image, example, graph))
        signal = nodes[-1].outputs[0]
        signal.name = f"mklpack/row_before/{result.name}"
    given.update({name: given[name][1::2] for name in _BY_AXIS if name in given})
    inputs = [signal, _without_rows(filters, stored), *bias]
    nodes.append(ir.node(node.op_type, inputs, given, domain=node.domain, name=node.name))
    if not squeeze:
        nodes[-1].outputs[0].name = f"mklpack/row_of/{result.name}"
        nodes.append(_on_rows("Unsqueeze", nodes[-1].outputs[0], example, graph))

    old = [node, squeeze] if squeeze else [node]
    read = [value for each in old for value in inputs_of(each)]
    ir.convenience.replace_nodes_and_values(graph, old[-1], old, nodes, old[-1].outputs, nodes[-1].outputs)
    remove_unused(read)


def _on_rows(operator: str, operand: ir.Value, example: ir.Node, graph: ir.Graph) -> ir.Node:
    """Return a Squeeze or an Unsqueeze of the rows, with its axes where another of the model has them."""
    if "axes" in example.attributes:
        return ir.node(operator, [operand], {"axes": [_ROWS]}, name="")
    name = "mklpack/axis_of_rows"
    if name not in graph.initializers:
        graph.register_initializer(ir.val(name, const_value=ir.tensor([_ROWS], ir.DataType.INT64, name)))
    return ir.node(operator, [operand, graph.initializers[name]], name="")


def _maker_of_row(image: ir.Value) -> ir.Node | None:
    """Return the Unsqueeze that gives an image its one row, perhaps by way of a Transpose."""
    axis = _ROWS
    if transpose := made_by(image, "Transpose"):
        image, axis = inputs_of(transpose)[0], attributes_of(transpose).get("perm", (3, 2, 1, 0))[_ROWS]
    return image.producer() if _axis_of(image.producer(), "Unsqueeze") == axis else None


def _axis_of(node: ir.Node | None, operator: str) -> int | None:
    """Return which of an image's four axes `node` has, if it is such a Squeeze or Unsqueeze of just one."""
    if node is None or not is_standard(node, operator):
        return None
    axes = integers(node, "axes", 1) or []
    return int(axes[0]) % 4 if len(axes) == 1 else None


def _without_rows(filters: ir.Value, stored: ir.TensorProtocol) -> ir.Value:
    """Return an initializer with the same values, which are not read now."""
    name, graph = f"mklpack/row_of/{filters.name}", filters.graph
    first, second, _, taps = stored.shape.numpy()
    assert graph is not None
    if name not in graph.initializers:
        shape = ir.Shape([first, second, taps])
        tensor = ir.LazyTensor(lambda: ir.Tensor(stored.numpy()[:, :, 0]), stored.dtype, shape, name=name)
        graph.register_initializer(ir.val(name, stored.dtype, shape, const_value=tensor))
    return graph.initializers[name]
