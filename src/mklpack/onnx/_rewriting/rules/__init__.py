"""Which of a model's nodes we take, and as what: one file for each of our operators.

A rule looks at one node. It returns a `Swap`, or None if the node is none of its business, or raises `Left`.
It does not change the graph. _bindings/onnxruntime/ has the other side of each attribute.
"""
