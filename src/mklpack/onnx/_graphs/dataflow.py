"""Says what each of ONNX's operators does to features, for the rule in _base/dataflow.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ..._base.dataflow import Features, Product, Role, Shape, follow
from .constants import integers, scalar
from .operators import CONVOLUTIONS, MATRIX_PRODUCTS
from .values import attributes_of, input_of, inputs_of, made_by, nested, subgraphs

_OPERATORS = {
    Role.FIX: """Shape Size Constant ConstantOfShape Range EyeLike NonZero ArgMax ArgMin Equal Less Greater
        LessOrEqual GreaterOrEqual IsNaN IsInf""",
    Role.LOOK_UP: "Gather GatherND GatherElements GatherBlockQuantized",
    Role.BOUND: """RNN LSTM GRU DynamicQuantizeLSTM Tanh Sigmoid HardSigmoid Softmax LogSoftmax Softsign Erf
        Sin Cos Atan Sign OneHot RandomNormal RandomNormalLike RandomUniform RandomUniformLike Attention
        MultiHeadAttention GroupQueryAttention""",
    Role.RECTIFY: """Relu LeakyRelu PRelu Elu Selu Celu Softplus HardSwish Swish Mish ThresholdedRelu Gelu
        FastGelu BiasGelu QuickGelu""",
    Role.NORMALISE: """BatchNormalization InstanceNormalization GroupNormalization LayerNormalization
        RMSNormalization LpNormalization MeanVarianceNormalization SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization""",
    Role.ADD: "Add Sub Sum",
    Role.MULTIPLY: "Mul Div",
    Role.FOURIER: "DFT STFT",
    Role.SQUARE: "Pow Abs",
    Role.LOGARITHM: "Log Exp",
    Role.MEAN: "ReduceMean",
    Role.LENGTH: "ReduceL2",
    Role.ROOT: "Sqrt",
}
_ROLES = {operator: role for role, operators in _OPERATORS.items() for operator in operators.split()}

# Where the operands are, among inputs that also have indices, sizes or conditions.
_OF_FIRST_ALONE = """Reshape Expand Slice Pad Tile Split Squeeze Unsqueeze Resize ReverseSequence CastLike
    TopK Trilu CumSum Compress Dropout SplitToSequence SequenceAt ReduceSum ReduceMean ReduceMax ReduceMin"""
_OPERANDS = {
    **dict.fromkeys(_OF_FIRST_ALONE.split(), (0,)),
    **dict.fromkeys(["ScatterND", "ScatterElements"], (0, 2)),
    "SequenceInsert": (0, 1),
    "Where": (1, 2),
}
_MATRIX_PRODUCTS = *MATRIX_PRODUCTS, "Einsum"
_QUANTISED_PRODUCTS = (
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "MatMulNBits",
    "ConvInteger",
)


class Dataflow:
    """The features of each value of a model, in every graph."""

    def __init__(
        self,
        model: ir.Model,
        shape_of: Callable[[ir.Value], Shape],
        note_fault: Callable[[ir.Node, Exception], None],
    ) -> None:
        """`note_fault` is told of an error of ours at one node, all of whose values then count as raw."""
        self._features: dict[ir.Value, Features] = {}
        self._shape_of, self._note_fault = shape_of, note_fault
        inputs = [Features.FIXED if each.is_initializer() else Features.RAW for each in model.graph.inputs]
        self._through(model.graph, inputs)

    def is_raw(self, value: ir.Value) -> bool:
        """Tell whether a value is raw features to the products that read it."""
        readers = [node for node, place in value.uses() if place == 0 and node.op_type in CONVOLUTIONS]
        met = [self._product(node).meets(self.of(value)) for node in readers]
        return max(met, default=self.of(value)).are_raw

    def of(self, value: ir.Value | None) -> Features:
        return Features.FIXED if value is None else self._features.get(value, Features.FIXED)

    def _through(self, graph: ir.Graph, inputs: Sequence[Features]) -> list[Features]:
        """Follow a graph, and return the features of its outputs."""
        self._features.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            try:
                self._features.update(zip(node.outputs, self._of_outputs(node), strict=False))
            except Exception as error:
                self._note_fault(node, error)
                made = [value for each in nested(node) for value in each.outputs]
                given = [value for each in nested(node) for body in subgraphs(each) for value in body.inputs]
                self._features.update(dict.fromkeys(made + given, Features.RAW))
        return [self.of(value) for value in graph.outputs]

    def _of_outputs(self, node: ir.Node) -> list[Features]:
        if list(subgraphs(node)):
            return self._of_subgraphs(node)
        results = [self._of_node(node)] * len(node.outputs)
        if node.op_type.startswith("Skip"):  # its last output is the sum before the norm
            results[3:] = [self._follow(Role.ADD, inputs_of(node)[:2])] * len(results[3:])
        return results

    def _of_subgraphs(self, node: ir.Node) -> list[Features]:
        given, graphs = [self.of(value) for value in node.inputs], list(subgraphs(node))
        if node.op_type == "If":
            return list(map(max, *(self._through(branch, []) for branch in graphs)))
        if node.op_type == "Loop":  # its body has a count and a condition first, and gives a condition first
            return self._of_loop(graphs[0], [Features.FIXED] * 2, given[2:], [])
        if node.op_type == "Scan":
            given = given[-len(graphs[0].inputs) :]
            carried = len(given) - attributes_of(node)["num_scan_inputs"]
            return self._of_loop(graphs[0], [], given[:carried], given[carried:])
        rawest = max(given, default=Features.FIXED)
        results = [each for graph in graphs for each in self._through(graph, [rawest] * len(graph.inputs))]
        return [max([rawest, *results])] * len(node.outputs)

    def _of_loop(
        self, body: ir.Graph, leading: list[Features], carried: list[Features], scanned: list[Features]
    ) -> list[Features]:
        """What a loop carries is of the kind that its body makes, even if the first comes from an input."""

        def step(values: list[Features]) -> list[Features]:
            return self._through(body, [*leading, *values, *scanned])[bool(leading) :]

        carried = [made or first for first, made in zip(carried, step(carried), strict=False)]
        while True:
            results = step(carried)
            if (grown := list(map(max, carried, results))) == carried:
                return results
            carried = grown

    def _of_node(self, node: ir.Node) -> Features:
        if node.op_type in (*CONVOLUTIONS, *_MATRIX_PRODUCTS, *_QUANTISED_PRODUCTS):
            return self._of_product(node)
        places = _OPERANDS.get(node.op_type, range(len(node.inputs)))
        operands = [value for place in places if (value := input_of(node, place))]
        if (biased := self._product_before_bias(node)) is not None:
            return follow(Product(has_bias=True), [self.of(biased)])
        return self._follow(self._role(node), operands)

    def _follow(self, role: Role, operands: Sequence[ir.Value]) -> Features:
        features = [self.of(value) for value in operands]
        # Shapes take long to infer, so they are asked for only where they can matter.
        matter = role in (Role.ADD, Role.MULTIPLY) and sum(map(bool, features)) > 1 and max(features).are_raw
        return follow(role, features, [self._shape_of(value) for value in operands] if matter else ())

    def _role(self, node: ir.Node) -> Role:
        role, given = _ROLES.get(node.op_type, Role.KEEP), attributes_of(node)
        if node.op_type == "Concat" and given["axis"] in (-1, 2):  # the last, to a convolution
            return Role.APPEND
        if node.op_type == "Clip" and (input_of(node, 2) or "max" in given):
            return Role.RECTIFY
        if node.op_type == "Pow" and scalar(node.inputs[1]) in (0.5, -0.5):
            return Role.ROOT
        if role in (Role.MEAN, Role.LENGTH):
            axes = integers(node, "axes", 1) or []
            return role if len(axes) == 1 and given.get("keepdims", 1) else Role.KEEP
        return Role.BOUND if _is_gru_update(node) else role

    def _of_product(self, node: ir.Node) -> Features:
        factors = [self.of(value) for value in node.inputs[: None if node.op_type == "Einsum" else 2]]
        if node.op_type in _MATRIX_PRODUCTS and all(factors):
            result = follow(Role.MULTIPLY, factors)
        else:
            result = self._product(node).gives(factors[0] or max(factors))
        addend = self.of(input_of(node, 3 if node.op_type in CONVOLUTIONS else 2))
        if addend and node.op_type in ("Gemm", "FusedGemm", "FusedConv"):
            result = follow(Role.ADD, [result, addend])
        activation = attributes_of(node).get("activation")
        return follow(_ROLES.get(activation, Role.RECTIFY), [result]) if activation else result

    def _product(self, node: ir.Node) -> Product:
        bias, filters = input_of(node, 2), input_of(node, 1)
        has_bias = bias is not None and not self.of(bias) and node.op_type not in _QUANTISED_PRODUCTS
        shape = filters.shape if filters and node.op_type in CONVOLUTIONS else None
        if shape is None or len(shape) < 3 or not shape.is_static():
            return Product(has_bias)
        first, second, *rows, _ = shape.numpy()
        if any(count > 1 for count in rows):  # Keras exports a signal as an image of one row
            return Product(has_bias)
        groups = attributes_of(node).get("group", 1)
        return Product(has_bias, first if node.op_type == "ConvTranspose" else second * groups)

    def _product_before_bias(self, node: ir.Node) -> ir.Value | None:
        """Return the result of a MatMul, if `node` adds a bias to it."""
        if node.op_type == "Add":
            for product, bias in node.inputs, node.inputs[::-1]:
                stored = bias.const_value if bias else None
                if made_by(product, "MatMul") and stored is not None and stored.size > 1:
                    return product
        return None


def _is_gru_update(node: ir.Node) -> bool:
    """Tell whether a node ends a GRU that is spelled out: n + z (h - n), or z h + (1 - z) n."""
    terms = [made_by(value, "Mul", "Tanh") for value in node.inputs] if node.op_type == "Add" else [None]
    if not all(terms):
        return False
    near = [value for term in terms if term for value in (*term.inputs, *term.outputs)]
    return all(any(made_by(value, operator) for value in near) for operator in ("Sigmoid", "Tanh", "Sub"))
