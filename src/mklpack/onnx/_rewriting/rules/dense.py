"""MatMul and Gemm with a constant matrix, and the bias and activation after them."""

from __future__ import annotations

import onnx_ir as ir

from ...._bindings.numpy import engine
from ..._graphs.constants import constant
from ..._graphs.values import attributes_of, input_of, inputs_of
from ..swap import Left, Precision, Swap
from .activations import activation_attributes, activation_of, fused_activation
from .context import Context


def swap_dense(node: ir.Node, context: Context) -> Swap:
    """Return our Dense."""
    given = attributes_of(node)
    operand, stored = inputs_of(node)[:2]
    matrix, dims = context.weight(stored), context.dims(stored)
    if len(dims) != 2:
        raise Left("the weights are not a matrix")
    rank = (2 if node.op_type.endswith("Gemm") else context.rank(operand)) if given.get("transA") else None
    if given.get("transBatchA") or given.get("transBatchB") or (given.get("transA") and (rank or 0) < 2):
        raise Left("its first operand is transposed")
    transposed = bool(given.get("transB"))
    k, units = reversed(dims) if transposed else dims

    result, absorbed = node.outputs[0], []
    addend, beta, activation = input_of(node, 2), given.get("beta", 1.0), fused_activation(node)
    if not addend and not activation and (add := context.only_reader(result, "Add")):
        other = add.inputs[add.inputs[0] is result]
        bias = constant(other)
        if bias is not None and bias.shape == (units,):
            addend, beta, result = other, 1.0, add.outputs[0]
            absorbed.append(add)
    if not activation and (reader := context.only_reader(result)) and (activation := activation_of(reader)):
        result = reader.outputs[0]
        absorbed.append(reader)

    raw = context.is_raw(operand)
    precision = Precision(*engine.choose_precision("dense", context.wanted(node), k, units, raw=raw))
    saves_more = (bool(absorbed) and not rank) or len(stored.uses()) > 1
    if reason := engine.reason_to_leave(
        "onnxruntime", "dense", precision=precision.name, saves_more=saves_more, inputs=k, outputs=units
    ):
        raise Left(reason)
    attributes = {
        "gemm": node.op_type.endswith("Gemm"),
        "transposed": transposed,
        "alpha": given.get("alpha", 1.0),
        "beta": beta,
        **activation_attributes("activation", activation),
    }
    if rank:  # ONNX Runtime's product reads its operand transposed. Ours needs that done first.
        turned = ir.Value(name=f"mklpack/operand_of/{result.name}")
        order = {"perm": [*range(rank - 2), rank - 1, rank - 2]}
        operand = ir.node("Transpose", [operand], order, outputs=[turned], name=turned.name).outputs[0]
    return Swap("Dense", [operand, matrix, addend], [result], attributes, precision, absorbed)
