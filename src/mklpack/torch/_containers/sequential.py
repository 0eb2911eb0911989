"""The swap of nn.Sequential, which runs neighbouring layers as one where no gradient is needed.

A product takes in the padding and activation before it, and the activation after it; if it is frozen, a batch
norm too. A norm or an activation works in place on what the layer before it made. All that is only for
layers with no hooks and no `forward` of the user's, since then nobody can see what passes between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.torch.door import Unfit, is_smaller
from .. import _internals
from .._dataflow import first_call
from .._swaps.base import FULL, Swap, swap_of
from .._swaps.batch_norm import BatchNormSwap
from .._swaps.folding import Statistics
from .._swaps.functions import Activation, least_values
from .._swaps.instance_norm import InstanceNormSwap
from .._swaps.pointwise import ACTIVATION_CLASSES, Described, activate, describe_activation, margins
from .._swaps.reasons import AS_FAST, NEEDS_GRADIENT
from .conv2d import ImageConvolutions, gains_by_turning


class Role(IntEnum):
    OTHER = auto()  # it is called as usual, and may keep its input or output
    NESTED = auto()
    IDENTITY = auto()
    DROPOUT = auto()
    ACTIVATION = auto()
    PADDING = auto()
    LINEAR = auto()
    CONVOLUTION = auto()
    IMAGE_CONVOLUTION = auto()
    IMAGE_POOLING = auto()
    BATCH_NORM = auto()
    NORM = auto()
    FRESH = auto()  # it is called as usual, and nobody else has its output


_CLASSES: dict[Role, tuple[type[nn.Module], ...]] = {
    Role.NESTED: (nn.Sequential,),
    Role.IDENTITY: (nn.Identity,),
    Role.DROPOUT: (nn.Dropout,),
    Role.ACTIVATION: ACTIVATION_CLASSES,
    Role.PADDING: (nn.ReflectionPad1d, nn.ReplicationPad1d, nn.CircularPad1d, nn.ConstantPad1d, nn.ZeroPad1d),
    Role.LINEAR: (nn.Linear,),
    Role.CONVOLUTION: (nn.Conv1d, nn.ConvTranspose1d),
    Role.IMAGE_CONVOLUTION: (nn.Conv2d,),
    Role.IMAGE_POOLING: (nn.MaxPool2d, nn.AvgPool2d),
    Role.BATCH_NORM: BatchNormSwap.classes,
    Role.NORM: InstanceNormSwap.classes,
    Role.FRESH: (nn.MaxPool1d, nn.AvgPool1d, nn.GLU, nn.LayerNorm, nn.GroupNorm),
}
_ROLES = {cls: role for role, classes in _CLASSES.items() for cls in classes}
_FORWARDS = {cls: cls.forward for cls in _ROLES if Swap.is_original(cls.forward)}
_LEAST_ACTIVATED = least_values("pointwise")
# Values in the largest result. On fewer, looking at the layers takes longer than the passes that are saved.
_LEAST_JOINED = 1 << 17
_ONLY_SWAPPED = Role.LINEAR, Role.CONVOLUTION, Role.BATCH_NORM, Role.NORM
_KEEP_LAYOUT = Role.IMAGE_CONVOLUTION, Role.IMAGE_POOLING, Role.BATCH_NORM, Role.ACTIVATION
_PADDING_MODES = {
    nn.ReflectionPad1d: "reflect",
    nn.ReplicationPad1d: "replicate",
    nn.CircularPad1d: "circular",
}


class Step(NamedTuple):
    role: Role
    layer: Any
    swap: Any


_END = Step(Role.OTHER, None, None)


def _steps(container: nn.Module) -> Iterator[Step]:
    """What it calls now, with the layers of a nested one in its place, and less those that do nothing."""
    layer: Any
    for layer in container._modules.values():
        cls, swap = type(layer), None
        role = _ROLES.get(cls)
        if role is None and isinstance(layer, _CLASSES[Role.CONVOLUTION]):  # as weight norm makes
            role = Role.CONVOLUTION
        if role is None or not _is_called_directly(layer):
            role = Role.OTHER
        elif "forward" in layer.__dict__:
            if (swap := swap_of(layer)) is None or swap.entry != "forward":
                role = Role.OTHER
        elif role in _ONLY_SWAPPED or cls.forward is not _FORWARDS.get(cls):
            role = Role.OTHER
        if role is Role.IMAGE_CONVOLUTION and not _convolves_as_usual(layer):
            role = Role.OTHER

        if role is Role.NESTED:
            yield from _steps(layer)
        elif role is not Role.IDENTITY and not (role is Role.DROPOUT and not layer.training):
            yield Step(Role.OTHER if role is Role.DROPOUT else role, layer, swap)


def _is_called_directly(layer: Any) -> bool:
    """Whether a call without gradients is only one of its `forward`, given that there are no global hooks."""
    return (
        type(layer).__call__ is _internals.USUAL_CALL
        and not _internals.has_hooks(layer)
        and first_call.is_called_as_usual(layer)
        and _internals.CALLER not in vars(layer)
    )


def _convolves_as_usual(layer: nn.Conv2d) -> bool:
    return "_conv_forward" not in vars(layer) and Swap.is_original(type(layer)._conv_forward)


class SequentialSwap(Swap):
    classes = (nn.Sequential,)
    relies_on = ("__iter__",)
    is_layer = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.images = ImageConvolutions()
        self.least = 0  # values in an input

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        """Only one that has neighbours to join."""
        if not isinstance(module, nn.Sequential) or cls.refusal(module):
            return False
        return any(_can_join(*pair) for pair in pairwise(_roles_in(module)))

    def forward(self, input: Any) -> Any:
        if not is_dynamo_compiling():
            if torch.is_grad_enabled():
                self.ran_in, self.reason = None, NEEDS_GRADIENT
            elif is_smaller(input, self.least):
                self.ran_in, self.reason = None, AS_FAST
            else:
                return self.call(input)
        module = self.module()
        return type(module).forward(module, input)

    def compute(self, module: Any, x: Any) -> Any:
        if type(x) is not Tensor or not x.is_cpu or _internals.has_global_hooks():
            raise Unfit
        return _Run(self, list(_steps(module)), x).finish()

    def install(self) -> None:
        super().install()
        self.least = int(_LEAST_JOINED / _growth_in(self.module()))

    def weights_were_set(self) -> None:
        self.images.drop()


def _layers_in(container: nn.Sequential) -> Iterator[Any]:
    for layer in container._modules.values():
        yield from _layers_in(layer) if isinstance(layer, nn.Sequential) else [layer]


def _roles_in(container: nn.Sequential) -> Iterator[Role]:
    for layer in _layers_in(container):
        role = next((role for role, classes in _CLASSES.items() if isinstance(layer, classes)), Role.OTHER)
        if role not in (Role.IDENTITY, Role.DROPOUT):
            yield role


def _growth_in(container: nn.Sequential) -> float:
    """About how many times larger than its input the largest result of a layer is."""
    size = largest = 1.0
    for layer in _layers_in(container):
        if isinstance(layer, nn.Linear) and layer.in_features:
            size *= layer.out_features / layer.in_features
        elif isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d)) and layer.in_channels:
            stride = max(math.prod(layer.stride), 1)
            size *= layer.out_channels / layer.in_channels * (stride if layer.transposed else 1 / stride)
        largest = max(largest, size)
    return largest


def _can_join(first: Role, second: Role) -> bool:
    if second is Role.CONVOLUTION:
        return first in (Role.ACTIVATION, Role.PADDING)
    return first is not Role.OTHER and second in (Role.ACTIVATION, Role.BATCH_NORM, Role.NORM)


class _Run:
    """One call. Each method that runs layers returns how many, or raises Unfit before it has run any."""

    def __init__(self, swap: SequentialSwap, steps: list[Step], x: Any) -> None:
        self.swap, self.steps, self.x = swap, [*steps, _END, _END, _END], x
        self.count = len(steps)
        self.is_spare = False  # whether nobody else has x
        self.is_turned = False  # whether x has channels last, where PyTorch would have them first

    def finish(self) -> Any:
        at, watch = 0, first_call.current() if first_call.watches else None
        while at < self.count:
            role, layer, _ = self.steps[at]
            if self.is_turned and role not in _KEEP_LAYOUT:
                self.turn_back()
            runner = _RUNNERS.get(role)
            if runner is not None and type(self.x) is Tensor:
                try:
                    at += self.watched(watch, runner, at) if watch else runner(self, at)
                    continue
                except Unfit:
                    pass
            if self.is_turned and role is Role.IMAGE_CONVOLUTION:
                self.turn_back()
            given, self.x = self.x, layer(self.x)
            self.is_spare = role is not Role.OTHER and (self.is_spare or self.x is not given)
            del given
            at += 1
        if self.is_turned:
            self.turn_back()
        return self.x

    def watched(self, watch: first_call.Watch, runner: Callable[[_Run, int], int], at: int) -> int:
        """On a narrowed model's first call, tell the watch what it cannot see."""
        x, layers = self.x, [step.layer for step in self.steps[at : self.count]]
        ahead = 0  # of any product
        while ahead < 2 and self.steps[at + ahead].role in (Role.ACTIVATION, Role.PADDING):
            ahead += 1
        features = watch.before(layers[: ahead + 1], x)
        with watch.paused():
            count = runner(self, at)
        watch.after(layers[:count], features, x, self.x)
        return count

    def turn_back(self) -> None:
        self.x, self.is_turned = self.swap.images.with_channels_first(self.x), False

    # ---- What a layer can take in

    def activation_at(self, at: int) -> Described | None:
        role, layer, _ = self.steps[at]
        try:
            return describe_activation(layer) if role is Role.ACTIVATION else None
        except Unfit:
            return None

    def norm_at(self, at: int, cls: type[nn.Module]) -> Statistics | None:
        role, layer, swap = self.steps[at]
        try:
            return swap.statistics(layer) if role is Role.BATCH_NORM and type(layer) is cls else None
        except Unfit:
            return None

    def tail_at(self, at: int, folds: bool) -> tuple[Statistics | None, Activation | None, int]:
        """The batch norm and the activation that start there, and where they end."""
        norm = self.norm_at(at, nn.BatchNorm1d) if folds else None
        after = self.activation_at(at + (norm is not None))
        return norm, after and after.activation, at + (norm is not None) + (after is not None)

    def joined(self, y: Tensor, first: int, end: int, head: Any = None) -> int:
        """Record that those steps have run on the engine, and have made y."""
        self.x, self.is_spare = y, True
        for _, _, swap in self.steps[first:end]:
            if swap is not None and swap is not head:
                swap.ran_in, swap.reason = FULL, None
        return end - first

    # ---- The layers

    def linear(self, at: int) -> int:
        swap = self.steps[at].swap
        norm, after, end = self.tail_at(at + 1, swap.frozen and self.x.dim() == 2)
        if end == at + 1:
            raise Unfit
        return self.joined(swap.fused(self.x, norm=norm, after=after), at, end, swap)

    def convolution(self, first: int) -> int:
        at, before, padding = first, self.activation_at(first), None
        if before is not None:
            if before.in_place and not self.is_spare:
                raise Unfit
            at += 1
        if self.steps[at].role is Role.PADDING:
            padding = _padding_of(self.steps[at].layer)
            at += 1
        role, layer, swap = self.steps[at]
        if role is not Role.CONVOLUTION or self.x.dim() != 3:
            raise Unfit
        if padding is not None and (layer.transposed or layer.padding not in ((0,), "valid")):
            raise Unfit
        norm, after, end = self.tail_at(at + 1, swap.frozen)
        y = swap.fused(self.x, before=before and before.activation, padding=padding, norm=norm, after=after)
        return self.joined(y, first, end, swap)

    def activation(self, at: int) -> int:
        if self.steps[at + 1].role in (Role.PADDING, Role.CONVOLUTION):
            try:
                return self.convolution(at)
            except Unfit:
                pass
        if not self.is_spare or is_smaller(self.x, _LEAST_ACTIVATED):
            raise Unfit
        described = describe_activation(self.steps[at].layer)
        if not self.x.is_contiguous() and not self.is_turned and not described.in_place:
            raise Unfit  # a new result might have other strides
        return self.joined(activate(self.x, described._replace(in_place=True)), at, at + 1)

    def norm(self, at: int) -> int:
        _, layer, swap = self.steps[at]
        if is_smaller(self.x, swap.least):
            raise Unfit
        _, after, end = self.tail_at(at + 1, False)
        return self.joined(swap.compute(layer, self.x, after=after, in_place=self.is_spare), at, end)

    def image_convolution(self, at: int) -> int:
        """PyTorch computes it. Frozen, its weights have the norm in them, and the layout that suits it."""
        if not self.swap.frozen:
            raise Unfit
        norm = self.norm_at(at + 1, nn.BatchNorm2d)
        turns = self.is_turned or (gains_by_turning(self.steps[at].layer) and self.leads_to_another(at))
        if norm is None and not turns:
            raise Unfit
        y = self.swap.images.convolve(self.steps[at].layer, self.x, norm, turns, self.is_turned)
        self.is_turned = turns
        return self.joined(y, at, at + 1 + (norm is not None))

    def leads_to_another(self, at: int) -> bool:
        """Whether a second convolution follows, before any layer that might mind the layout."""
        for role, _, _ in self.steps[at + 1 :]:
            if role is Role.IMAGE_CONVOLUTION or role not in _KEEP_LAYOUT:
                break
        return role is Role.IMAGE_CONVOLUTION


def _padding_of(layer: Any) -> tuple[int, int, str]:
    mode = _PADDING_MODES.get(type(layer), "zeros")
    if mode == "zeros" and layer.value != 0:
        raise Unfit
    return (*margins(layer.padding), mode)


_RUNNERS = {
    Role.LINEAR: _Run.linear,
    Role.CONVOLUTION: _Run.convolution,
    Role.PADDING: _Run.convolution,
    Role.ACTIVATION: _Run.activation,
    Role.BATCH_NORM: _Run.norm,
    Role.NORM: _Run.norm,
    Role.IMAGE_CONVOLUTION: _Run.image_convolution,
}
