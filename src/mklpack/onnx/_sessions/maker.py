"""Makes the object inside an accelerated InferenceSession: optimise, rewrite, seal, load.

A model that ONNX Runtime runs is never refused. Whenever a step fails, a plain session is made first: if the
model or the arguments are at fault, that raises ONNX Runtime's own error. Otherwise the fault is ours, and
costs as few nodes as possible.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime import SessionOptions

from .._arguments import Precision
from .._graphs import tensors
from .._graphs.editing import name_nodes_uniquely
from .._graphs.reading import Source, read_original
from .._library import hosting, library_path
from .._rewriting import sealing
from .._rewriting.changes import Changes, reason_of, without_refused
from .._rewriting.outcome import OUR_FAULT, Outcome
from .._rewriting.rewrite import rewrite
from .._rewriting.user_nodes import BadPlan
from . import other_providers, session_options
from .custom_operators import libraries_needed_by
from .native import is_converted, lacks_operator, serialize, silence
from .optimizer import EXTERNAL_FILE, optimize

_NONE_SWAPPED = "accelerate swapped no node, so ONNX Runtime runs the whole model"


class Request(NamedTuple):
    precision: Precision
    backend: str
    providers: Any
    provider_options: Any
    disabled_optimizers: Any


class Result(NamedTuple):
    outcome: Outcome | None = None
    warning: str = ""
    is_expected: bool = False  # the warning only says that the model has nothing for us


class SessionMaker:
    def __init__(self, session: Any, request: Request) -> None:
        self._session, self._request = session, request
        self._source: Source = session._model_path or session._model_bytes
        self._original = functools.cache(functools.partial(read_original, self._source))
        self._given: SessionOptions | None = session._sess_options
        self._libraries: Collection[str] = ()  # of the user's custom operators
        self._others_nodes: set[str] = set()
        self._lends = True
        self._cleanup = contextlib.ExitStack()

    def make(self) -> Result:
        """Give the session its inside, as `InferenceSession._create_inference_session` does."""
        if self._session._read_config_from_model and session_options.reads_config_from_model():
            self._given = session_options.options_from_model(self._source)
        self._copy_of_given = session_options.copier(self._given)
        with session_options.options_in_force(), self._cleanup:
            result = self._make()
        self._session._sess_options = self._copy_of_given()
        return result

    def _make(self) -> Result:
        try:
            self._prepare()
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            if is_converted(error):
                return self._load_converted()
            self._load_plain()
            if not self._prepare_with_custom_operators():
                return Result(warning=f"{_NONE_SWAPPED}: {error}")
        try:
            outcome = self._load_rewritten(Changes())
        except BadPlan:
            raise
        except Exception as error:
            self._load_plain()
            self._lends = False  # options may replace a weight, which must then be in the graph as it was
            try:
                trial = functools.partial(self._load_rewritten, is_trial=True)
                outcome = self._load_rewritten(without_refused(trial))
            except Exception:
                self._load_plain()
                return Result(warning=f"{_NONE_SWAPPED}. {OUR_FAULT}: {reason_of(error)}")
        if not outcome.taken:
            self._load_plain()
        return self._result(outcome)

    def _result(self, outcome: Outcome) -> Result:
        if outcome.faults:
            return Result(outcome, outcome.fault_warning())
        if outcome.taken:
            return Result(outcome)
        why = "other execution providers run its nodes" if self._others_nodes else outcome.why_none()
        return Result(outcome, f"{_NONE_SWAPPED}: {why}", is_expected=True)

    # ---- Before the rewrite ----

    def _prepare(self) -> None:
        request = self._request
        if not request.providers and self._given is not None and self._given.has_providers():
            request = self._request = request._replace(providers=session_options.providers_in(self._given))
        shared = other_providers.has_others(request.providers)
        disabled = request.disabled_optimizers or ()
        self._optimized = optimize(self._source, self._new_options(), disabled, for_any_provider=shared)
        self._cleanup.callback(self._optimized.close)
        if shared:
            model, options = self._named_model(), self._new_options()
            names = {str(node.name) for node in model.graph.all_nodes()}
            message = serialize(model, options)
            providers = request.providers, request.provider_options
            self._others_nodes = names - other_providers.nodes_of_the_cpu(message, options, *providers)

    def _prepare_with_custom_operators(self) -> bool:
        try:
            self._libraries = libraries_needed_by(self._source, self._copy_of_given)
            self._prepare()
        except Exception:
            return False
        return True

    def _named_model(self) -> ir.Model:
        """Return the optimised model. Providers tell their nodes by name, so then each needs its own."""
        model = self._optimized.model()
        if other_providers.has_others(self._request.providers):
            name_nodes_uniquely(model)
        return model

    def _new_options(self) -> SessionOptions:
        options = self._copy_of_given()
        for library in self._libraries:
            options.register_custom_ops_library(library)
        return options

    # ---- Loading ----

    def _load_rewritten(self, changes: Changes, *, is_trial: bool = False) -> Outcome:
        """Load the model with our nodes, unless it has none and this is no trial."""
        model, precision = self._named_model(), self._request.precision
        outcome = rewrite(
            model, precision, original=self._original, leave=self._others_nodes, changes=changes
        )
        if not outcome.taken and not is_trial:
            return outcome
        options, lent = self._new_options(), None
        if is_trial:
            silence(options)
        if self._lends and not options.optimized_model_filepath:
            lent = sealing.lend_weights(model)
        else:
            sealing.seal(model)
        if tensors.total_bytes(model) > tensors.MOST_MESSAGE_BYTES and options.optimized_model_filepath:
            data_file = (
                session_options.entry(options, EXTERNAL_FILE)
                or f"{Path(options.optimized_model_filepath).name}.data"
            )
            options.add_session_config_entry(EXTERNAL_FILE, data_file)
        message = serialize(model, options)
        self._load_ours(message, options, lent)
        return outcome

    def _load_converted(self) -> Result:
        try:
            self._load_ours(self._source, self._new_options(), None)
        except Exception as error:
            if not lacks_operator(error):
                raise
            if is_converted(error):
                raise type(error)(
                    f"this model was converted by a newer mklpack, or is damaged: {error}"
                ) from None
            self._load_plain()  # it has the user's operators too, and only the given options can have both
        if self._request.precision == "float32":
            return Result()
        return Result(warning="precision has no effect: this model has the one that it was converted with")

    def _load_ours(
        self, source: Source, options: SessionOptions, lent: list[NDArray[np.float32]] | None
    ) -> None:
        options.register_custom_ops_library(library_path())
        with hosting(self._request.backend, session_options.pool_size(options), lent):
            self._load(source, options)

    def _load_plain(self) -> None:
        self._load(self._source, self._given)

    def _load(self, source: Source, options: SessionOptions | None) -> None:
        """Call ONNX Runtime's own method. Libraries read where a session's model is, so restore that."""
        session, request = self._session, self._request
        before = session._model_path, session._model_bytes, session._read_config_from_model
        session._model_path, session._model_bytes = (
            (source, None) if isinstance(source, str) else (None, source)
        )
        session._sess_options, session._read_config_from_model = options, False
        try:
            create = type(session)._create_inference_session
            create(session, request.providers, request.provider_options, request.disabled_optimizers)
        finally:
            session._model_path, session._model_bytes, session._read_config_from_model = before
            session._sess_options = self._given
