"""Says what PyTorch's functions and modules do to features, for the rule in _base/dataflow.py."""

from __future__ import annotations

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..._base.dataflow import Features, Product, Role, follow
from .._tensors import storage_of, tensors_in

# A function and its module have one name here: `layer_norm` and `LayerNorm` are both "layernorm".
_NAMES = {
    Role.FIX: """zeros ones full eye arange linspace zeroslike oneslike fulllike newzeros newones newfull zero
        hannwindow hammingwindow eq ne lt le gt ge isnan isinf isfinite nonzero argmax argmin argsort""",
    Role.LOOK_UP: "getitem gather indexselect take takealongdim",
    Role.BOUND: """rnn lstm gru rnntanh rnnrelu rnncell lstmcell grucell rnntanhcell rnnrelucell embedding
        embeddingbag onehot tanh sigmoid hardsigmoid softmax logsoftmax softsign erf sin cos atan atan2
        angle sign rand randn randlike randnlike normal uniform scaleddotproductattention""",
    Role.RECTIFY: """relu relu6 leakyrelu prelu rrelu elu selu celu gelu silu mish softplus hardswish hardtanh
        threshold""",
    Role.GATE: "glu",
    Role.NORMALISE: "batchnorm syncbatchnorm instancenorm groupnorm layernorm rmsnorm normalize",
    Role.ADD: "add radd iadd sub rsub isub subtract",
    Role.MULTIPLY: "mul rmul imul multiply div rdiv idiv divide truediv rtruediv itruediv truedivide",
    Role.FOURIER: "stft fftfft fftrfft fftfft2 fftrfft2 fftfftn fftrfftn",
    Role.SQUARE: "pow ipow square abs absolute hypot",
    Role.LOGARITHM: "log log2 log10 log1p exp exp2 expm1",
    Role.MEAN: "mean",
    Role.VARIANCE: "var",
    Role.LENGTH: "std norm linalgnorm linalgvectornorm",
    Role.ROOT: "sqrt rsqrt",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_OF_FIRST_ALONE = {"to", "typeas", "viewas", "reshapeas", "expandas"}
_ZEROS = {"zeros", "zeroslike", "newzeros", "zero"}
_ALLOCATIONS = {"empty", "emptylike", "emptystrided", "newempty", "newemptystrided"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "convtranspose1d", "convtranspose2d", "convtranspose3d"}
_MATRIX_PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "mv", "einsum", "tensordot", "addmm", "baddbmm"}
_WRITERS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}


def role_of(module: nn.Module) -> Role | Product:
    """That of a layer whose operations cannot be seen one by one, as the engine runs them."""
    if isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
        return Product(_has_bias(module), module.in_channels)
    if isinstance(module, (nn.Linear, nn.Conv2d)):
        return Product(_has_bias(module))
    return _role_of_class(type(module))


def _has_bias(module: nn.Module) -> bool:
    """A bias that is computed must not be read."""
    return module._parameters.get("bias", True) is not None


def _role_of_class(cls: type) -> Role:
    names = [re.sub(r"\dd$", "", each.__name__.lower()) for each in cls.__mro__]
    if any("rmsnorm" in name for name in names):  # each family of transformers has its own
        return Role.NORMALISE
    return next((_ROLES[name] for name in names if name in _ROLES), Role.KEEP)


class Flow:
    """The features of the tensors that one run has made. Any other tensor is raw, unless it is a weight.

    They are noted for a tensor's storage, so that its views share them, and what is written through those.
    """

    def __init__(self) -> None:
        self._features: weakref.WeakKeyDictionary[Any, Features] = weakref.WeakKeyDictionary()
        self._unwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._zeros: weakref.WeakSet[Any] = weakref.WeakSet()
        self._strides: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()

    def of(self, tensor: Any) -> Features:
        storage = storage_of(tensor)
        features = None if storage is None else self._features.get(storage)
        if features is Features.CONTINUED and self._strides.get(storage) != tensor.stride():
            return Features.RAW  # this view may have another last axis
        if features is None:
            return Features.FIXED if isinstance(tensor, nn.Parameter) else Features.RAW
        return features

    def set(self, tensors: Any, features: Features) -> None:
        for tensor in tensors_in(tensors):
            if (storage := storage_of(tensor)) is not None:
                self._features[storage] = features
                self._unwritten.discard(storage)
                self._zeros.discard(storage)
                if features is Features.CONTINUED:
                    self._strides[storage] = tensor.stride()

    def set_constants(self, tensors: Any) -> None:
        """For buffers, which hold constants unless this run has written to them."""
        for tensor in tensors_in(tensors):
            if (storage := storage_of(tensor)) is not None:
                self._features.setdefault(storage, Features.FIXED)

    def give(self, result: Any, features: Features, x: Any) -> None:
        """Note a result that may be x itself, changed in place, or a part of what holds x."""
        shared = storage_of(x)
        for tensor in tensors_in(result):
            is_part = shared is not None and storage_of(tensor) is shared and not _fills(tensor, shared)
            self.set(
                tensor, max(features, self.of(x)) if is_part and shared not in self._unwritten else features
            )

    def follow_call(
        self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any
    ) -> None:
        """Note what a function of this name has given."""
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        made = list(tensors_in(arguments[0] if name == "__setitem__" else result))
        if not made:
            return
        name = name.replace("_", "")
        if name in _ALLOCATIONS:
            # Unless a write is seen, code that cannot be seen has filled it, from the tensor that it is like.
            self.set(made, self.of(next(tensors_in(arguments), None)) or Features.RAW)
            self._unwritten.update(storage for each in made if (storage := storage_of(each)) is not None)
            return
        operands = list(tensors_in([arguments, [each for key, each in keywords.items() if key != "out"]]))
        if not operands and name not in _ROLES:  # it holds numbers from Python or NumPy
            return
        first = operands[0] if operands else None
        if name in ("setitem", "copy"):
            written = list(tensors_in(arguments[-1] if name == "setitem" else operands[1:]))
            features = follow(Role.KEEP, [self.of(each) for each in written])
            if name == "setitem" and storage_of(first) not in self._unwritten:
                features = max(features, self.of(first))
            self.give(first, features, first)
        elif "out" in keywords:
            self.give(made, self._of_call(name, arguments, keywords, operands, made[0]), made[0])
        elif in_place or _ROLES.get(name) is Role.RECTIFY or not _is_view(made[0], operands):
            self.give(made, self._of_call(name, arguments, keywords, operands, made[0]), first)
            if name in _ZEROS and (storage := storage_of(made[0])) is not None:
                self._zeros.add(storage)

    def _of_call(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        operands: list[Tensor],
        y: Tensor,
    ) -> Features:
        if name == "linear" or name in _CONVOLUTIONS or name in _MATRIX_PRODUCTS:
            return self._of_product(name, arguments, keywords, operands)
        role = _role_of_call(name, arguments, keywords, operands, y)
        if role is Role.APPEND:
            # Zeros may stand in for what a loop's next step will bring, and a product has one precision.
            others = [self.of(each) for each in operands if storage_of(each) not in self._zeros]
            if others and len(others) < len(operands):
                return follow(role, [Features.RAW, *others])
        if name in _OF_FIRST_ALONE:
            operands = operands[:1]
        elif role is Role.KEEP and name not in ("cat", "concat", "concatenate", "stack"):
            # Whole numbers beside others are indices, lengths or masks.
            operands = [
                each for each in operands if each.is_floating_point() or each.is_complex()
            ] or operands
        shapes = [_shape_of(each) for each in operands] if role in (Role.ADD, Role.MULTIPLY) else ()
        return follow(role, [self.of(each) for each in operands], shapes)

    def _of_product(
        self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], operands: list[Tensor]
    ) -> Features:
        features = [self.of(each) for each in operands]
        if name in _MATRIX_PRODUCTS:
            addend = features.pop(0) if "add" in name else None
            if all(features):
                result = follow(Role.MULTIPLY, features)
            else:
                result = Product(has_bias=addend is Features.FIXED).gives(max(features))
            return follow(Role.ADD, [result, addend]) if addend else result
        channels = operands[0].shape[-2] if name.endswith("1d") else None
        return Product(len(operands) > 2, channels).gives(features[0])


def _role_of_call(
    name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], operands: list[Tensor], y: Tensor
) -> Role:
    role = _ROLES.get(name, Role.KEEP)
    second = arguments[1] if len(arguments) > 1 else None
    if name in ("cat", "concat", "concatenate"):
        axis = keywords.get("dim", keywords.get("axis", second))
        return Role.APPEND if axis in (-1, y.dim() - 1) else Role.KEEP
    if name in ("clamp", "clip"):
        return Role.KEEP if keywords.get("max", [*arguments, None, None][2]) is None else Role.RECTIFY
    if name == "pow" and isinstance(second, float) and abs(second) == 0.5:
        return Role.ROOT
    if role in (Role.MEAN, Role.VARIANCE, Role.LENGTH):
        before, after = _shape_of(operands[0]) or [], _shape_of(y) or []
        along_one_axis = (
            len(before) == len(after) and sum(a != b for a, b in zip(before, after, strict=True)) <= 1
        )
        return role if along_one_axis else Role.KEEP
    return role


def _shape_of(tensor: Tensor) -> list[int] | None:
    """A length that torch.compile keeps as a symbol is at least 2, and must not be compared."""
    return None if tensor.is_nested else [each if isinstance(each, int) else 2 for each in tensor.shape]


def _fills(tensor: Tensor, storage: Any) -> bool:
    sizes = tensor.numel() * tensor.element_size(), storage.nbytes()
    return sizes[0] >= sizes[1] if all(isinstance(each, int) for each in sizes) else tensor._base is None


def _is_view(tensor: Tensor, operands: Sequence[Tensor]) -> bool:
    storage = storage_of(tensor)
    return any(storage_of(each) is storage for each in operands)
