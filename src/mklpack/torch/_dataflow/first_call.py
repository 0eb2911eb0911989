"""Watches a narrowed model's first call, to learn which of its products meet raw features.

Each module gets a tripwire, which starts a watch if none is on. A watch sees every operation through a
function mode, and sets a swap's `raw_input` just before the swap runs, so the first call computes what later
ones will. Then it takes the wires off the modules that have run. A branch that was not taken keeps its own.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._base import system
from ..._base.dataflow import Features, Product, Role, follow
from .. import _internals, _pickles
from .._overrides import ATTRIBUTE, HiddenCall, attributes_of, copies_itself
from .._tensors import tensors_in
from .operations import Flow, role_of

WIRE = "_mklpack_tripwire"
# A method that is not `forward` may never return. The modules that it has yet to call keep their wires.
_MOST_OPERATIONS_IN_A_METHOD = 100_000

watches: dict[int, Watch] = {}  # by thread. It is empty nearly always, which is quick to test.


def current() -> Watch | None:
    watch = watches.get(threading.get_ident())
    if watch is None or watch.is_paused:
        return None
    if watch.on_event not in (None, sys.getprofile()):  # Ctrl-C or a profiler has put an end to that function
        watch.stop()
        return None
    return watch


def _forget_other_threads() -> None:
    for thread in watches.keys() - {threading.get_ident()}:
        del watches[thread]


system.at_fork(after_in_child=_forget_other_threads)


def swap_with_products(module: nn.Module) -> Any:
    swap = vars(module).get(ATTRIBUTE)
    return swap if swap is not None and swap.has_products else None


def decide(swap: Any, features: Features, x: Any) -> None:
    """Note what a product meets in one call. If any call gives it raw features, it stays wider in all."""
    if not swap.minds_raw:
        return
    role = role_of(swap.module())
    features = role.meets(features) if isinstance(role, Product) else features
    # Zeros come out the same in any precision, and say nothing of what the next step of a loop will bring.
    if not (features is Features.FIXED and _is_zero(x)):
        swap.raw_input = features.are_raw or bool(swap.raw_input)


def _forward_of(module: nn.Module) -> Any:
    """A scripted module's class raises an error if it is asked."""
    return inspect.getattr_static(type(module), "forward", None)


def _is_zero(x: Any) -> bool:
    return type(x) is Tensor and x.is_cpu and not x.any()


# ---- Tripwires


class Tripwire(HiddenCall):
    """It is an attribute of its module, so that a copy or a pickle of that gets one too."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        attributes = attributes_of(module)
        attributes[WIRE] = self
        attributes[_internals.CALL_INSTEAD] = partial(_tripped, self)

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.module()
        return (type(None), ()) if module is None else _pickles.reduced(Tripwire, module)


_pickles.MAKERS["tripwire"] = Tripwire


def arm(module: nn.Module) -> None:
    is_taken = not is_called_as_usual(module)
    is_never_called = _forward_of(module) is nn.Module.forward
    if not (
        is_taken or is_never_called or copies_itself(module) or isinstance(module, torch.jit.ScriptModule)
    ):
        Tripwire(module)


def disarm(module: nn.Module) -> None:
    attributes = vars(module)
    attributes.pop(WIRE, None)
    if is_called_as_usual(module):
        attributes.pop(_internals.CALL_INSTEAD, None)


def is_called_as_usual(module: nn.Module) -> bool:
    """Whether nothing but a wire stands around its call. `module.compile()` uses the same place."""
    call = vars(module).get(_internals.CALL_INSTEAD)
    return call is None or (type(call) is partial and call.func is _tripped)


def _tripped(wire: Tripwire, /, *arguments: Any, **keywords: Any) -> Any:
    module: Any = wire.module()
    if is_dynamo_compiling():
        return module._call_impl(*arguments, **keywords)
    if (compiler := _internals.exchange_compiler(None)) is not None:  # here, as it would compile a helper
        _internals.exchange_compiler(compiler)
        return module._call_impl(*arguments, **keywords)
    if watch := current():
        return watch.enter(module, arguments, keywords)
    if (
        threading.get_ident() in watches
        or WIRE not in vars(module)
        or _internals.is_being_captured(arguments)
    ):
        return module._call_impl(*arguments, **keywords)
    method, owner = _outermost_method(module, sys._getframe(2))
    watch = Watch(owner)
    if method:
        watch.until_return_of(method)
        return watch.enter(module, arguments, keywords)
    watch.start()
    try:
        result = watch.enter(module, arguments, keywords)
    finally:
        watch.stop()
    watch.take_wires_off()
    return result


def _outermost_method(module: nn.Module, frame: FrameType | None) -> tuple[FrameType | None, nn.Module]:
    """Find a call such as `model.infer(x)` around this one. Only a profile function can see it end."""
    found: tuple[FrameType | None, nn.Module] = None, module
    while frame is not None and sys.getprofile() is None:
        code = frame.f_code
        if frame.f_globals.get("__name__", "").startswith("torch._dynamo."):  # what lies beyond is compiled
            break
        if code.co_argcount and code.co_varnames[0] == "self":
            owner: Any = frame.f_locals.get("self")
            is_built = isinstance(owner, nn.Module) and "_modules" in vars(owner)
            if is_built and module in set(owner.modules()):
                found = frame, owner
        frame = frame.f_back
    return found


def _in_line(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module and, of an nn.Sequential, all the layers, some of which its swap may never call."""
    yield module
    if _forward_of(module) is nn.Sequential.forward:
        for layer in module.children():
            yield from _in_line(layer)


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """As `module.modules()`, which a frozen layer would take for a user who is after its weights."""
    yield module
    for child in module.children():
        yield from _parts_of(child)


def _inner_projections(module: nn.Module) -> list[nn.Module]:
    """Those of a Mamba mixer that read what its convolution and its scan give, which no mode sees."""
    is_mixer = "A_log" in module._parameters and "in_proj" in module._modules
    return [layer for name, layer in module.named_children() if is_mixer and name != "in_proj"]


# ---- One watch


class Watch(_internals.Onlooker):
    """One thread's run of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.flow = Flow()
        self.flow.set_constants(list(model.buffers()))
        self._after_a_scan = {layer for module in model.modules() for layer in _inner_projections(module)}
        self.is_paused = False
        self.on_event: Callable[..., None] | None = None  # the profile function that will end it, if one will
        self._visited: set[nn.Module] = set()
        self._operations = 0
        # Amid a call all looks raw. So it revises no verdict until it has met a product that is new.
        self._revises = False

    def start(self) -> None:
        watches[threading.get_ident()] = self
        self.join()

    def stop(self) -> None:
        del watches[threading.get_ident()]
        self.leave()

    def take_wires_off(self) -> None:
        for module in self._visited:
            if (swap := swap_with_products(module)) and swap.raw_input is None:
                swap.raw_input = True
        for module in self._visited:
            disarm(module)

    def until_return_of(self, method: FrameType) -> None:
        def on_event(frame: FrameType, event: str, _: Any) -> None:
            is_spent = self._operations > _MOST_OPERATIONS_IN_A_METHOD and not self.is_paused and self.is_on()
            if event == "return" and (frame is method or is_spent):
                sys.setprofile(None)
                self.stop()
                self.take_wires_off()

        self.on_event = on_event
        self.start()
        sys.setprofile(on_event)

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        if not is_dynamo_compiling() and not self.is_paused:
            self.saw(function, arguments, keywords or {}, result)
        return result

    def saw(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        self._operations += 1
        with _internals.unseen():
            self.flow.follow_call(getattr(function, "__name__", ""), arguments, keywords, result)

    def enter(self, module: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Make the call of a module whose wire has tripped."""
        call = partial(module._call_impl, *arguments, **keywords)
        x = next(tensors_in([arguments, keywords]), None)
        self._visited.update(_in_line(module))
        with _internals.unseen():
            self.flow.set_constants(module._buffers)
            self._meet(module, self._given(module, x), x)
        try:
            if any(_forward_of(module) is cls.forward for cls in _internals.ATTENTION):
                return self._run_whole(module, call, x)
            if type(module).__module__.startswith("mklpack.") and role_of(module) is not Role.KEEP:
                return self.run_layers([module], call, x)
            return call()
        except BaseException:
            self._visited.clear()  # the next call starts afresh
            raise

    def run_swap(self, swap: Any, arguments: Sequence[Any]) -> Any:
        """Make a swap's call, of which the mode would see nothing."""
        module, x = swap.module(), next(tensors_in(arguments), None)
        call = partial(swap.call, *arguments)
        if any(isinstance(each, nn.Linear) for each in module.children()):
            return self._run_whole(module, call, x)
        return self.run_layers([module], call, x)

    def run_layers(self, layers: Sequence[nn.Module], call: Callable[[], Any], x: Any) -> Any:
        features = self.before(layers, x)
        with self.paused():
            result = call()
        self.after(layers, features, x, result)
        return result

    def before(self, layers: Sequence[nn.Module], x: Any) -> Features:
        """For layers that run as one: decide for their product, and return the features of x."""
        with _internals.unseen():
            given = features = self._given(layers[0], x)
            for layer in layers:
                if swap_with_products(layer):
                    self._meet(layer, features, x)
                    break
                features = follow(role_of(layer), [features])
        return given

    def after(self, layers: Iterable[nn.Module], features: Features, x: Any, result: Any) -> None:
        for layer in layers:
            self._visited.update(_parts_of(layer))
            features = follow(role_of(layer), [features])
        with _internals.unseen():
            self.flow.give(result, features, x)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self.is_paused = self.is_on(), True
        self.leave()
        try:
            yield
        finally:
            if was_on:
                self.join()
            self.is_paused = False

    def _run_whole(self, module: nn.Module, call: Callable[[], Any], x: Any) -> Any:
        """For attention and Mamba's mixers, in which only a layer named `in_proj` meets the input."""
        with _internals.unseen():
            features = self.flow.of(x)
            for part in _parts_of(module):
                self._visited.add(part)
                self._meet(part, features if part is module._modules.get("in_proj") else Features.EVEN, x)
        with self.paused():
            result = call()
        ends_in_a_sum = any(vars(part).get("norm_first") for part in _parts_of(module))
        is_open = ends_in_a_sum and getattr(module, "norm", None) is None
        with _internals.unseen():
            self.flow.set(result, follow(Role.ADD, [features, Features.EVEN]) if is_open else Features.EVEN)
        return result

    def _given(self, module: nn.Module, x: Any) -> Features:
        return Features.EVEN if module in self._after_a_scan else self.flow.of(x)

    def _meet(self, module: nn.Module, features: Features, x: Any) -> None:
        if swap := swap_with_products(module):
            self._revises |= swap.raw_input is None
            if self._revises:
                decide(swap, features, x)
