"""Learns what a product meets from the graph that torch.compile is making, where no call can be watched."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..._base.dataflow import Features, Product
from .. import _internals
from .operations import Flow

_progress: weakref.WeakKeyDictionary[fx.Graph, tuple[Flow, set[str]]] = weakref.WeakKeyDictionary()
_between_graphs = Flow()


def between_graphs(recurrent_call: Callable[..., Any], *arguments: Any) -> Any:
    """Make a call at which the compiler ends a graph, and tell the next graph what it is given."""
    result = recurrent_call(*arguments)
    _between_graphs.set(result, Features.EVEN)
    return result


def features_of(node: fx.Node) -> Features:
    """Follow the nodes before this one, each with the tensor that stands for its result."""
    flow, followed = _progress.setdefault(node.graph, (Flow(), set()))
    for each in node.graph.nodes:
        if each.name not in followed:
            followed.add(each.name)
            _follow(flow, each)
        if each is node:
            break
    return flow.of(_value_of(node))


def _value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _follow(flow: Flow, node: fx.Node) -> None:
    result = _value_of(node)
    arguments, keywords = fx.node.map_arg((node.args, node.kwargs), _value_of)  # type: Any, Any
    if node.op in ("placeholder", "get_attr"):
        if node.op == "get_attr" or "_buffers_" in node.name or "_parameters_" in node.name:
            flow.set_constants(result)
        elif _between_graphs.of(_internals.given_for(node)) is Features.EVEN:
            flow.set(result, Features.EVEN)
    elif node.target is torch.ops.mklpack.frozen.default:
        _, (x, *others), given, reference, *_ = arguments
        channels = x.shape[-2] if reference == "convolution" else None
        has_bias = given[-1] and len(others) > 1
        product = Product(has_bias, channels if channels is None or isinstance(channels, int) else 2)
        flow.set(result, Features.EVEN if reference == "cell" else product.gives(flow.of(x)))
    else:
        name = getattr(node.target, "__name__", str(node.target))
        name = f"__{name}__" if name in ("setitem", "iadd", "isub", "imul", "itruediv") else name
        flow.follow_call(name, arguments, keywords, result)
