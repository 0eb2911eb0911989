"""Take the recurrent layers out of an ONNX model."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._base import checks
from ..._base.arrays import Array
from ..._base.layer import Snapshot, from_arrays
from ...recurrent import initial_state
from .._arguments import Model
from .._graphs.values import name_of
from .constants import Reader
from .models import open_model
from .nodes import Builder, is_recurrent
from .states import States


def load_layers(path_or_model: Model) -> dict[str, Any]:
    """Return a layer for each RNN, LSTM and GRU node of a model, subgraphs and functions included.

    The graph is not run: the operators around the nodes are yours to keep or rewrite.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model. Weights may be initializers, Constant nodes, or constant expressions such as the slices
        that reorder gates. If they are external data, give the path.

    Returns
    -------
    dict
        An `RNN`, `LSTM` or `GRU` for each node, in the graph's order. The keys are the nodes' names, or their
        first outputs' where they have none; a name that comes again gets `#2`, `#3` and so on. Nodes that
        share weights, as the steps of a traced loop do, give separate layers that hold them in memory once.

    Raises
    ------
    ValueError
        If there is no recurrent node, as when an exporter has unrolled the cell. Also, naming the node, for
        weights that are known only at run time or are stored sparse, a stored state that cannot be
        evaluated, `input_forget`, a quantised or vendor's operator, activations other than those below, and
        different ones in the two directions.

    Notes
    -----
    For T steps, N sequences, D directions and H hidden units:

    | ONNX | mklpack |
    |---|---|
    | `layout=1` | `batch_first`; states stay (D, N, H) |
    | `Y`, (T, D, N, H) | `y`, (T, N, D·H); `Y` is `y.reshape(T, N, D, H).swapaxes(1, 2)` |
    | `sequence_lens`, `initial_h`, `initial_c` | `lengths` and `state` |
    | `direction` | `reverse` or `bidirectional` |
    | `clip`, `P`, `linear_before_reset` | `clip` (None for infinity), `peepholes`, `reset_after` |
    | Relu, Tanh, Sigmoid, HardSigmoid, LeakyRelu, Elu, Softplus | The same activations |

    A state that the file stores becomes the layer's parameters `initial_h` and `initial_c`, and stored
    lengths its `default_lengths`. They apply unless a call gives others.

    So that a small file cannot fill memory, expressions and layers together may hold 2²⁴ numbers, and 64 more
    for each stored one.

    Examples
    --------
    ```python
    (gru,) = mklpack.onnx.load_layers("gru.onnx").values()
    y, h = gru(x)
    ```
    """
    found, states, reader = _load(path_or_model)
    layers = {}
    for key, (node, layer) in found.items():
        try:
            parts = states.stored(node, layer)
            layers[key] = _with_stored_inputs(layer, parts, states.lengths(node), reader)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot load {node.op_type} node {key!r}: {error}") from error
    return layers


def load_states(path_or_model: Model, batch: int = 1) -> dict[str, Any]:
    """Return the initial state that a model stores for each layer of `load_layers`.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model, as for `load_layers`.
    batch : int
        The number of sequences, for which the state is repeated.

    Returns
    -------
    dict
        Under the keys of `load_layers`, each layer's `state`: h, or (h, c) for an LSTM, each (D, batch, H)
        for D directions and H hidden units. None stands for a state, or a part of one, that is zero or is
        known only at run time.

    Raises
    ------
    ValueError
        As `load_layers` does, or if the model stores a state for each of another number of sequences.

    Examples
    --------
    ```python
    (state,) = mklpack.onnx.load_states("gru.onnx", batch=x.shape[1]).values()
    y, h = gru(x, state)
    ```
    """
    batch = checks.integer("batch", batch, 0)
    found, states, _ = _load(path_or_model)

    def repeated(part: Array | None) -> Array | None:
        if part is None or part.shape[1] == batch:
            return part
        if part.shape[1] != 1:
            raise ValueError(f"batch must be {part.shape[1]}, as each sequence has a state of its own")
        return part.repeat(batch, axis=1)

    result: dict[str, Any] = {}
    for key, (node, layer) in found.items():
        try:
            h, c = map(repeated, states.stored(node, layer))
        except ValueError as error:
            raise ValueError(f"cannot load the state of {node.op_type} node {key!r}: {error}") from error
        result[key] = (h, c) if node.op_type == "LSTM" and (h is not None or c is not None) else h
    return result


def _load(path_or_model: Any) -> tuple[dict[str, tuple[ir.Node, Any]], States, Reader]:
    """Return each recurrent node with its layer, by key."""
    model, folder = open_model(path_or_model)
    reader = Reader(model, folder)
    builder = Builder(reader)
    nodes = list(model.graph.all_nodes())
    found = {}
    counts: Counter[str] = Counter()
    for node in filter(is_recurrent, nodes):
        name = key = name_of(node)
        while key in found:
            counts[name] += 1
            key = f"{name}#{counts[name] + 1}"
        try:
            found[key] = node, builder.layer(node)
        except ValueError as error:
            raise ValueError(f"cannot load {node.op_type} node {name!r}: {error}") from error
    if not found:
        raise ValueError(
            "the model has no RNN, LSTM or GRU node; its exporter may have unrolled the cell into "
            "plain operators, and then the weights must come from the original model"
        )
    return found, States(nodes, reader), reader


def _with_stored_inputs(layer: Any, parts: list[Array | None], lengths: Array | None, reader: Reader) -> Any:
    """Return a layer on the same packed weights that holds h and c, each (D, N, H) or None, and `lengths`."""
    count = max((part.shape[1] for part in parts if part is not None), default=0)
    if not count and lengths is None:
        return layer
    stored = dict(zip(initial_state.NAMES, parts, strict=True))
    state = {}
    for name, shape in initial_state.shapes(layer._sizes, count).items():
        state[name] = np.broadcast_to(0 if (part := stored[name]) is None else part, shape)
        reader.spend(state[name].size)
    reader.spend(0 if lengths is None else lengths.size)

    config, arrays = layer._export()
    config["options"] |= {"initial_states": count, "default_lengths": lengths}
    result = from_arrays(type(layer), config, arrays | state, layer.backend)
    # Nodes with tied weights go on holding them once.
    shared = layer._current()
    result._replace(Snapshot(result._arrays() | shared.arrays, shared.backend, shared.packed))
    return result
