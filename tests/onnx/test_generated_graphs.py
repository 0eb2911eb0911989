"""Random graphs with nested control flow. Each layer must be swapped, and give ONNX Runtime's numbers."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_sessions import floats
from onnx_texts import agreeing

N, H = 3, 128
LEFT_BEHIND = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "FusedConv", "ConvTranspose", "GRU"}


def rows(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [N, H])


class Scope:
    """One graph as it is being written. Its values are all (N, H), and the graphs within it may read any."""

    def __init__(self, random, outer=None, values=()):
        self.random, self.outer = random, outer
        self.numbers = outer.numbers if outer else itertools.count()
        self.values = [*(outer.values if outer else ()), *values]
        self.matrices = list(outer.matrices if outer else ())  # (H, H), which later products may share
        self.depth = outer.depth + 1 if outer else 0
        self.nodes, self.stored = [], []

    def name(self):
        return f"v{next(self.numbers)}"

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def add(self, operator, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(
            helper.make_node(operator, inputs, names, self.pick(["", self.name()]), **attributes)
        )
        return names[0] if outputs == 1 else names

    def constant(self, array):
        """An initializer or a Constant node, in this graph or in any around it."""
        if self.outer and self.random.random() < 0.4:
            return self.outer.constant(array)
        if self.random.random() < 0.5:
            return self.add("Constant", value=numpy_helper.from_array(np.asarray(array)))
        self.stored.append(numpy_helper.from_array(np.asarray(array), name := self.name()))
        return name

    def weights(self, *shape):
        return self.constant(floats(*shape, seed=next(self.numbers), scale=0.08))

    def grow(self, count):
        """Adds layers, each of which reads the one before, and returns the last one's result."""
        for _ in range(count):
            layers = [self.dense, self.cell, self.recurrent, self.convolution]
            layers += [self.branch, self.loop, self.scan] * (self.depth < 3) * (2 if self.depth < 2 else 1)
            self.values.append(self.pick(layers)(self.values[-1]))
        return self.values[-1]

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, self.name(), inputs, outputs, self.stored)

    def dense(self, x):
        if not self.matrices or self.random.random() < 0.5:
            self.matrices.append(self.weights(H, H))
        product = self.add("MatMul", x, self.pick(self.matrices))
        return self.add("Tanh", self.add("Add", product, self.weights(H)))

    def cell(self, x):
        h, c = self.pick(self.values), self.pick(self.values)
        sides = [
            self.add("Gemm", each, self.weights(4 * H, H), self.weights(4 * H), transB=1) for each in (x, h)
        ]
        i, f, g, o = self.add("Split", self.add("Add", *sides), outputs=4, axis=1)
        added = self.add("Mul", self.add("Sigmoid", i), self.add("Tanh", g))
        c = self.add("Add", self.add("Mul", self.add("Sigmoid", f), c), added)
        masked = self.add("Mul", c, self.weights(H))  # before h is made
        return self.add("Sub", self.add("Mul", self.add("Sigmoid", o), self.add("Tanh", c)), masked)

    def recurrent(self, x):
        steps, size = self.add("Unsqueeze", x, self.constant(np.int64([1]))), {"hidden_size": H}
        y = self.add("GRU", steps, self.weights(1, 3 * H, H), self.weights(1, 3 * H, H), **size)
        return self.add("Reshape", y, self.constant(np.int64([N, H])))

    def convolution(self, x):
        signal = self.add("Reshape", x, self.constant(np.int64([N, 8, H // 8])))
        operator, activated = self.pick(["Conv", "ConvTranspose"]), self.add("LeakyRelu", signal)
        y = self.add("Add", self.add(operator, activated, self.weights(8, 8, 3), pads=[1, 1]), signal)
        y = self.add("Tanh", self.add("Mul", y, self.weights(8, 1)))
        return self.add("Reshape", y, self.constant(np.int64([N, H])))

    def branch(self, x):
        branches = {}
        for key in "then_branch", "else_branch":
            inner = Scope(self.random, self, [x])
            branches[key] = inner.graph([], [rows(inner.grow(self.pick([1, 2])))])
        return self.add("If", self.pick(["p", "q", "p", self.constant(np.array(True))]), **branches)

    def loop(self, x):
        """It carries a state, and a matrix that it does not change."""
        count, go, state, matrix = (self.name() for _ in range(4))
        inner = Scope(self.random, self, [state])
        inner.matrices = [matrix]
        inner.values.append(inner.dense(state))
        result = inner.grow(1)
        handed_on = inner.add("Identity", matrix) if self.random.random() < 0.5 else matrix
        typed = helper.make_tensor_value_info
        condition, square = typed(go, TensorProto.BOOL, []), (TensorProto.FLOAT, [H, H])
        inputs = [typed(count, TensorProto.INT64, []), condition, rows(state), typed(matrix, *square)]
        body = inner.graph(inputs, [condition, rows(result), typed(handed_on, *square)])
        times = self.pick(["times", self.constant(np.int64(2))])
        return self.add("Loop", times, "", x, self.weights(H, H), outputs=2, body=body)[0]

    def scan(self, x):
        state, each, first = self.name(), self.name(), self.constant(np.int64([0]))
        inner = Scope(self.random, self, [each, state])
        body = inner.graph([rows(state), rows(each)], [rows(inner.grow(1))])
        return self.add(
            "Scan", x, self.add("Unsqueeze", self.pick(self.values), first), body=body, num_scan_inputs=1
        )


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_graph(seed, small_products_are_taken):
    scope, typed = Scope(np.random.default_rng(seed), values=["x"]), helper.make_tensor_value_info
    inputs = [
        rows("x"),
        *(typed(name, TensorProto.BOOL, []) for name in "pq"),
        typed("times", TensorProto.INT64, []),
    ]
    graph = scope.graph(inputs, [rows(scope.grow(2))])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.checker.check_model(model)
    cases = [(True, True, 2), (False, True, 1), (True, False, 0), (False, False, 2)]
    feeds = [
        {"x": floats(N, H), "p": np.array(p), "q": np.array(q), "times": np.array(n)} for p, q, n in cases
    ]
    assert LEFT_BEHIND.isdisjoint(agreeing(model, *feeds))
