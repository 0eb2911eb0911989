"""Which nodes belong to execution providers other than the CPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnxruntime
from onnxruntime import SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from .native import CPU, native_session, silence

# Azure's is in every build, and runs only operators of its own.
_TAKE_NO_NODE = CPU, "AzureExecutionProvider"


def has_others(providers: Sequence[Any] | None) -> bool:
    """Whether any of these, as InferenceSession takes them, might run a node."""
    names = {each if isinstance(each, str) else each[0] for each in providers or ()}
    return bool(names.intersection(onnxruntime.get_available_providers()).difference(_TAKE_NO_NODE))


def nodes_of_the_cpu(
    model: bytes, options: SessionOptions, providers: Sequence[Any], provider_options: Sequence[Any] | None
) -> set[str]:
    """Return the names of the nodes that these providers leave to the CPU's. `options` are changed."""
    silence(options)
    options.optimized_model_filepath = ""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = native_session(model, options)
    if not hasattr(session, "get_provider_graph_assignment_info"):
        raise NotImplementedError("ONNX Runtime before 1.24 does not say which nodes other providers run")
    available = onnxruntime.get_available_providers()
    session.initialize_session(
        *check_and_normalize_provider_args(providers, provider_options, available), set()
    )
    parts = session.get_provider_graph_assignment_info()
    return {node.name for part in parts if part.ep_name == CPU for node in part.get_nodes()}
