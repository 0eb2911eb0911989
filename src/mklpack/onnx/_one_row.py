"""Turns the convolution of an image of one row into one along one axis. tf2onnx writes Keras's Conv1D so."""

from __future__ import annotations

import onnx_ir as ir

from ._values import attributes_of, input_of, inputs_of, is_standard, made_by, remove_unused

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
    """Replace `node` and the Squeeze after it, if that takes the axis of rows from its result."""
    graph, given, (image, filters, *bias) = node.graph, attributes_of(node), inputs_of(node)
    readers, stored = node.outputs[0].consumers(), _stored(filters)
    if graph is None or stored is None or len(stored.shape) != 4 or stored.shape[2] != 1 or len(bias) > 1:
        return
    if len(readers) != 1 or node.outputs[0].is_graph_output() or len(given.get("output_shape", ())) > 2:
        return
    (squeeze,) = readers
    if not (is_standard(squeeze, "Squeeze") and squeeze.graph is graph and _is_of_rows(squeeze)):
        return
    if any(value != usual for name, usual in _BY_AXIS.items() for value in given.get(name, ())[::2]):
        return

    nodes = []
    if (unsqueeze := made_by(image, "Unsqueeze")) and unsqueeze.graph is graph and _is_of_rows(unsqueeze):
        signal = inputs_of(unsqueeze)[0]
    else:
        signal = ir.Value(name=f"mklpack/row_of/{node.outputs[0].name}")
        inputs = [image, *squeeze.inputs[1:]]
        nodes.append(ir.Node("", "Squeeze", inputs, squeeze.attributes.values(), outputs=[signal], name=""))
    given.update({name: given[name][1::2] for name in _BY_AXIS if name in given})
    inputs = [signal, _without_rows(filters, stored), *bias]
    nodes.append(ir.node(node.op_type, inputs, given, domain=node.domain, name=node.name))
    read = [image, filters, *inputs_of(squeeze)[1:]]
    ir.convenience.replace_nodes_and_values(
        graph, squeeze, [node, squeeze], nodes, squeeze.outputs, nodes[-1].outputs
    )
    remove_unused(read)


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    return None if value.is_graph_input() else value.const_value


def _is_of_rows(node: ir.Node) -> bool:
    """Tell whether a Squeeze or an Unsqueeze has the third of four axes, and no other."""
    axes = attributes_of(node).get("axes", ())
    if (listed := input_of(node, 1)) and (stored := _stored(listed)) is not None:
        axes = stored.numpy().ravel()
    return list(axes) in ([2], [-2])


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
