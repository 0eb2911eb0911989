"""What the rewriter needs to know about the values of one optimised graph."""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator

import onnx
from onnx import TensorProto
from onnx.helper import get_node_attr_value

from ._protos import nested, subgraphs

# Features are raw, and of any range, until they pass one of these.
_TAMING = frozenset({
    "RNN", "LSTM", "GRU", "DynamicQuantizeLSTM", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Tanh",
    "Sigmoid", "HardSigmoid", "Softmax", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "FusedConv",
    "FusedGemm", "BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization",
    "RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization", "Shape", "Size",
})  # fmt: skip
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_MADE_UP = "unk__"  # ONNX's names for unknown lengths, which would show in the session's outputs

Shape = list[int | None]


def _reads(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node and its subgraphs take, once for each use."""
    nodes = list(nested([node]))
    results = [value.name for each in nodes for graph in subgraphs(each) for value in graph.output]
    return [name for each in nodes for name in each.input] + results


class Graph:
    """A graph, as it was before any node was swapped. Names that it lacks belong to the graphs around it."""

    def __init__(
        self,
        proto: onnx.GraphProto,
        inferred: onnx.GraphProto,
        outer: Graph | None,
        raw: set[str],
        fixed: bool,
    ) -> None:
        """`inferred` is a copy with shapes. `raw` names inputs. With `fixed`, no initializer can be fed."""
        self.proto, self._inferred = proto, inferred
        self.nodes = list(proto.node)
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        stored = {tensor.name: tensor for tensor in proto.initializer}
        inputs = {value.name for value in proto.input}
        self.overridable = set() if fixed else stored.keys() & inputs
        own = dict.fromkeys([*inputs, *self._producers]) | {
            k: stored[k] for k in stored.keys() - self.overridable
        }
        typed = dict.fromkeys(own) | {
            v.name: v for v in (*inferred.input, *inferred.value_info, *inferred.output)
        }

        self._constants: ChainMap[str, TensorProto | None] = ChainMap(own)
        self._typed: ChainMap[str, onnx.ValueInfoProto | None] = ChainMap(typed)
        self._declared = {value.name: value for value in (*proto.value_info, *proto.output)}
        self._raw: set[str] = raw - stored.keys()
        self.in_shapeless_scan: bool = bool(outer and outer.in_shapeless_scan)
        if outer:
            self._constants.maps += outer._constants.maps
            self._typed.maps += outer._typed.maps
            self.overridable |= outer.overridable
            self._raw |= outer._raw - own.keys()

        self._uses = Counter(value.name for value in proto.output)
        self._readers = defaultdict(list)
        for node in self.nodes:
            reads = _reads(node)
            self._uses.update(reads)
            for name in node.input:
                self._readers[name].append(node)
            if (node.domain, node.op_type) == ("", "Cast") and (source := self.constant(node.input[0])):
                # ONNX Runtime widens float16 weights after it has folded constants.
                own[node.output[0]] = TensorProto(dims=source.dims, data_type=get_node_attr_value(node, "to"))
            if node.op_type not in _TAMING and not self._raw.isdisjoint(reads):
                self._raw.update(filter(None, node.output))

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Graph:
        """Return the main graph. Before version 4 of the format, every initializer had to be an input."""
        try:
            inferred = onnx.shape_inference.infer_shapes(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = model
        raw = {value.name for value in model.graph.input if value.type.tensor_type.elem_type in _FLOATS}
        return cls(model.graph, inferred.graph, None, raw, fixed=model.ir_version < 4)

    def inner(self) -> Iterator[Graph]:
        """Yield the subgraphs of its nodes. What a loop carries counts as a state, and so not as raw."""
        for node, twin in zip(self.nodes, self._inferred.node, strict=True):
            scanned = next((a.i for a in node.attribute if a.name == "num_scan_inputs"), 0)
            for body, inferred in zip(subgraphs(node), subgraphs(twin), strict=True):
                pairs = list(zip(reversed(node.input), reversed(body.input), strict=False))[:scanned]
                raw = {value.name for name, value in pairs if self.is_raw(name)}
                graph = Graph(body, inferred, self, raw, fixed=False)
                # ONNX Runtime can infer shapes through its own operators, where we cannot.
                if scanned and not all(value.type.tensor_type.HasField("shape") for value in inferred.output):
                    graph.in_shapeless_scan = True
                yield graph

    def constant(self, name: str) -> TensorProto | None:
        """Return the stored tensor of that name, unless its value may be another at run time."""
        return self._constants.get(name)

    def shape(self, name: str) -> Shape | None:
        """Return a value's lengths as far as they are known, or None if even their number is not."""
        if tensor := self.constant(name):
            return list(tensor.dims)
        value = self._typed.get(name)
        if not value or not value.type.tensor_type.HasField("shape"):
            return None
        return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]

    def keep_shape(self, name: str, otherwise: Shape | None = None) -> None:
        """Write down the shape of one of our outputs, which ONNX Runtime needs to plan what follows."""
        value = self._typed.get(name)
        if otherwise and self.shape(name) is None:
            value = self._typed[name] = onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, otherwise)
        if not value:
            return
        if name not in self._declared:
            self._declared[name] = self.proto.value_info.add(name=name)
        declared = self._declared[name].type
        if not declared.tensor_type.HasField("shape"):  # a Scan cannot run without those of its body
            declared.CopyFrom(value.type)
            for dim in declared.tensor_type.shape.dim:
                if dim.dim_param.startswith(_MADE_UP):
                    dim.ClearField("dim_param")

    def remove(self, ids: set[int]) -> None:
        """Take out the nodes with these ids, and unused constants, of which ONNX Runtime would warn."""
        for index, node in reversed(list(enumerate(self.nodes))):
            if id(node) in ids:
                del self.proto.node[index]
        needed = {name for node in self.proto.node for name in _reads(node)}
        needed |= {value.name for value in (*self.proto.input, *self.proto.output)}
        for index, tensor in reversed(list(enumerate(self.proto.initializer))):
            if tensor.name not in needed:
                del self.proto.initializer[index]

    def is_raw(self, name: str) -> bool:
        """Tell whether a value comes from the model's inputs through no activation or normalisation."""
        return name in self._raw

    def uses(self, name: str) -> int:
        """Return how often the nodes, subgraphs and outputs take a value."""
        return self._uses[name] if name else 0

    def producer(self, name: str) -> onnx.NodeProto | None:
        """Return the standard node of this graph that makes a value."""
        node = self._producers.get(name)
        return node if node and not node.domain else None

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        """Return the standard node of this graph that takes a value, if nothing else does."""
        readers = self._readers[name]
        return readers[0] if self.uses(name) == len(readers) == 1 and not readers[0].domain else None
