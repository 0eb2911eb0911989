"""`accelerate`: ONNX Runtime's own session, with our operators in place of some nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxruntime import SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ..._base import system
from .._arguments import Model, Precision, checked_precision, source_of
from .._rewriting.user_nodes import BadPlan
from . import forks
from .accelerating import not_accelerating
from .accelerator import install_accelerator


def accelerate(
    path_or_model: Model | None = None,
    sess_options: SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
    provider_options: Sequence[dict[Any, Any]] | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> InferenceSession:
    """Return an ONNX Runtime session in which mklpack runs the nodes that it is faster at.

    It takes the place of `onnxruntime.InferenceSession`, and changes none of its arguments. A model that
    ONNX Runtime runs is never refused: if mklpack can take no node, the session is a plain one, and a warning
    says why.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model. It may also be given as `path_or_bytes`. A file from `convert` is opened as it is.
    sess_options : onnxruntime.SessionOptions, optional
        As for `InferenceSession`. mklpack's nodes run on the session's threads: `mklpack.set_num_threads`
        does not count.
    providers, provider_options : sequence, optional
        As for `InferenceSession`. The nodes that another provider than the CPU's would run are left to it.
    precision : str or dict, optional
        `"float32"`, which is the default, `"int16"`, `"bfloat16"` or `"int8"`, for the products of mklpack's
        nodes. Those that meet raw features stay wider. It may also be a plan, as `tune` gives: a dict from
        the names of nodes to precisions.
    **kwargs
        As for `InferenceSession`.

    Returns
    -------
    onnxruntime.InferenceSession
        It has the model's own inputs, outputs and metadata, and any number of threads may call `run`. It
        keeps the backend that was the default when it was made.

    Raises
    ------
    ValueError
        If a precision is unknown, or a name in a plan covers no node. For a model or options that it
        refuses, ONNX Runtime raises its own errors.

    Notes
    -----
    **Which nodes are taken.** ONNX Runtime optimises the model first, so its folded constants, inlined
    functions and fusions are kept. Then mklpack takes these nodes, in subgraphs too, if their weights are
    constant. The rules are fixed, and nothing is timed.

    - RNN, LSTM and GRU, with all their inputs, outputs and attributes. One is left if it has an activation
      that `load_layers` does not list, or other ones in each direction.
    - ONNX Runtime's DynamicQuantizeLSTM, always in int8.
    - An LSTM or GRU cell in plain operators, as PyTorch's and Keras's are exported, as one node for each
      step. If anything else reads its gates, its products count as below.
    - A Loop that takes one cell through a sequence, as tf2onnx exports Keras's layers, as one node with its
      mask. If it does anything else, its cell and products are taken inside it.
    - MatMul and Gemm with at least 16 outputs and 2¹⁹ weights. 2¹⁴ are enough in a reduced precision, if
      several nodes share them, or if a bias or an activation follows.
    - Conv and ConvTranspose along one axis, and Keras's 1-D convolutions, with the padding, sum and
      activations around them. In float32, a wide one-tap Conv on a long input is left.
    - Each run of gates, sums, norms, Snake and AdaIN between those convolutions, as one node in float32. A
      single node is left, unless it is Elu, Softplus or Sin.

    Should mklpack fail on a node, the others are still taken, and a warning says that the fault is its own.
    These also keep nodes from being taken:

    - Weights that are also inputs of the model, which a caller could feed. Export without
      `keep_initializers_as_inputs`, or remove them from `graph.input`.
    - A Scan whose body has outputs of a shape that is neither declared nor inferred by ONNX. Declare those.
    - A custom operator that two libraries in the process have. Load only one.
    - Other providers, under ONNX Runtime 1.23, which does not say which nodes they run.

    **Plans.** A node is named as in the file, or by its first output if it has no name. A name also covers
    those that go on after a `/` or a `.`, and that of an If or a Loop covers its body. `""` covers all, the
    longest match wins, and what no name covers stays in float32. Nodes that become one have the precision of
    their product; a cell has the widest of its products'.

    **Where results differ.** In float32 each node differs from ONNX Runtime's by rounding. Beyond that:

    - With no sequences or no steps the outputs are empty, where ONNX Runtime's LSTM or GRU may abort.
    - A Loop of one cell that never runs has empty outputs of three axes.
    - A NaN at a step that a Loop masks does not spread.
    - A NaN, or in int8 an infinity, gives NaN for the rest of that sequence and no other. ONNX Runtime's LSTM
      and GRU turn it into some number.
    - The nodes follow ONNX Runtime 1.32. Version 1.23 raises other exceptions, and its RNN differs on an
      empty sequence and in its activations' parameters.

    **Saved graphs.** `optimized_model_filepath` saves the graph with mklpack's nodes, and that loads as a
    converted file does. ONNX Runtime may have laid its own nodes out for this processor, so ship what
    `convert` writes.

    Examples
    --------
    ```python
    session = mklpack.onnx.accelerate("model.onnx", precision="int16")
    outputs = session.run(None, {"x": x})
    ```
    """
    if path_or_model is None and "path_or_bytes" in kwargs:
        path_or_model = kwargs.pop("path_or_bytes")
    source = source_of(path_or_model)
    if not isinstance(sess_options, SessionOptions | None):
        kind = type(sess_options).__name__
        raise TypeError(f"sess_options must be an onnxruntime.SessionOptions, got {kind}")
    session = InferenceSession.__new__(InferenceSession)
    install_accelerator(session, checked_precision(precision), says_why_none=True)
    try:
        with not_accelerating():
            session.__init__(source, sess_options, providers, provider_options, **kwargs)
    except BadPlan as error:
        raise ValueError(str(error)) from None
    return session


# The last to be registered runs first, so the threads that a fork waits for can still take our other locks.
system.at_fork(
    before=forks.before_fork, after_in_parent=forks.after_in_parent, after_in_child=forks.after_in_child
)
