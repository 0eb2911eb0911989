"""Turns the convolution of an image of one row into one along one axis. tf2onnx writes Keras's Conv1D so."""

from __future__ import annotations

import onnx_ir as ir

from ._values import attributes_of, input_of, inputs_of, is_standard, remove_unused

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
    result, stored = node.outputs[0], _stored(filters)
    if graph is None or stored is None or len(stored.shape) != 4 or stored.shape[2] != 1 or len(bias) > 1:
        return
    if any(value != usual for name, usual in _BY_AXIS.items() for value in given.get(name, ())[::2]):
        return
    if len(given.get("output_shape", ())) > 2:
        return
    is_read_once = len(result.uses()) == 1 and not result.is_graph_output()
    squeeze = _of_rows(result.consumers()[0], "Squeeze", graph) if is_read_once else None
    unsqueeze = _of_rows(image.producer(), "Unsqueeze", graph)

    given.update({name: given[name][1::2] for name in _BY_AXIS if name in given})
    if squeeze and not unsqueeze:
        nodes = [_like(squeeze, image)]
        signal = nodes[0].outputs[0]
        signal.name = f"mklpack/row_before/{result.name}"
    elif unsqueeze and (squeeze or node.op_type == "ConvTranspose"):
        nodes, signal = [], inputs_of(unsqueeze)[0]
    else:
        return
    inputs = [signal, _without_rows(filters, stored), *bias]
    nodes.append(ir.node(node.op_type, inputs, given, domain=node.domain, name=node.name))
    if unsqueeze and not squeeze:
        nodes[-1].outputs[0].name = f"mklpack/row_of/{result.name}"
        nodes.append(_like(unsqueeze, nodes[-1].outputs[0]))

    old = [node, squeeze] if squeeze else [node]
    read = [value for each in old for value in inputs_of(each)]
    ir.convenience.replace_nodes_and_values(graph, old[-1], old, nodes, old[-1].outputs, nodes[-1].outputs)
    remove_unused(read)


def _like(node: ir.Node, operand: ir.Value) -> ir.Node:
    """Return a Squeeze or an Unsqueeze with the same axes, of another value."""
    return ir.Node("", node.op_type, [operand, *node.inputs[1:]], node.attributes.values(), name="")


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    return None if value.is_graph_input() else value.const_value


def _of_rows(node: ir.Node | None, operator: str, graph: ir.Graph) -> ir.Node | None:
    """Return `node` if it is a Squeeze or an Unsqueeze in `graph` of the third of four axes, and no other."""
    if node is None or not is_standard(node, operator) or node.graph is not graph:
        return None
    axes = attributes_of(node).get("axes", ())
    if (listed := input_of(node, 1)) and (stored := _stored(listed)) is not None:
        axes = stored.numpy().ravel()
    return node if list(axes) in ([2], [-2]) else None


def _without_rows(filters: ir.Value, stored: ir.TensorProtocol) -> ir.Value:
    """Return an initializer with the same values, which are not read now."""
    name, graph, (first, second, _, taps) = (
        f"mklpack/row_of/{filters.name}",
        filters.graph,
        stored.shape.numpy(),
    )
    assert graph is not None
    if name not in graph.initializers:
        shape = ir.Shape([first, second, taps])
        tensor = ir.LazyTensor(lambda: ir.Tensor(stored.numpy()[:, :, 0]), stored.dtype, shape, name=name)
        graph.register_initializer(ir.val(name, stored.dtype, shape, const_value=tensor))
    return graph.initializers[name]
