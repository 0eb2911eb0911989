"""The one rule for which values are raw features, whatever runs the model.

A row of whole numbers has one scale. That suits what a trained layer gives, which is all of a size. But in a
spectrum, or any other input of a model, the large features may leave no levels for the small. A product's own
error does not show this, so the rule goes by structure. A door says what each operation does, `follow` says
what comes of it, and the engine's rule keeps the products that meet raw features wider.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

Shape = Sequence[int | None] | None  # None for a length, or a number of axes, that is not known


class Features(IntEnum):
    """What a value holds. Where two meet, the later one here counts, unless `follow` knows better."""

    FIXED = 0  # weights, sizes and masks
    NORMALISED = auto()
    EVEN = auto()  # all of a size, as after an embedding, a recurrent layer or a learned layer's activation
    # All that follow are raw.
    PROJECTED = auto()  # after a product with a bias, which is a learned layer
    FILTERED = auto()  # after one without, which may be a fixed transform, such as mel filters
    SPREAD = auto()  # the root of a mean square, by which a norm that is spelled out divides
    MEAN_SQUARE = auto()
    CONTINUED = auto()  # even ones after an input, on the last axis. If that is time, the input is a cache.
    RAW = auto()  # as a model's inputs are, of whatever type
    SPECTRUM = auto()  # squares, or a signal's frequencies. The next product is taken for a bank of filters.

    @property
    def are_raw(self) -> bool:
        return self > Features.EVEN


class Role(Enum):
    """What an operation does with its operands. Indices, sizes and conditions are not among those."""

    KEEP = auto()  # moves, casts, pools or joins them; also any operation that a door does not know
    APPEND = auto()  # joins them on the last axis
    FIX = auto()  # gives sizes, comparisons or constants
    LOOK_UP = auto()  # the first is a table, and the others are indices
    BOUND = auto()  # tanh, sigmoid, softmax, sine, a recurrent layer, noise
    RECTIFY = auto()  # an activation with no bound, which hands large values on as they are
    GATE = auto()  # multiplies one half by a bounded function of the other
    NORMALISE = auto()
    ADD = auto()
    MULTIPLY = auto()  # or divides
    FOURIER = auto()
    SQUARE = auto()  # or any other power or magnitude
    LOGARITHM = auto()  # or an exponential
    # These three are along one axis, which they keep.
    MEAN = auto()
    VARIANCE = auto()
    LENGTH = auto()  # a standard deviation or a Euclidean length
    ROOT = auto()  # a square root, or its reciprocal


class Product(NamedTuple):
    """The role of a product with weights."""

    has_bias: bool
    channels: int | None = None  # of its input, if it is a convolution along one axis

    def meets(self, features: Features) -> Features:
        """What it has to round, given those of its input."""
        if self.channels == 1:  # a signal's quiet frequencies lie under its loud ones, whatever made it
            return Features.RAW
        if features is Features.CONTINUED:
            return Features.EVEN if self.channels else Features.RAW
        return features

    def gives(self, features: Features) -> Features:
        met = self.meets(features)
        if not met.are_raw:
            return Features.EVEN
        if self.has_bias:
            return Features.PROJECTED
        if self.channels == 1:
            return Features.SPECTRUM
        return Features.RAW if met is Features.SPECTRUM else min(met, Features.FILTERED)


_ALWAYS = {
    Role.FIX: Features.FIXED,
    Role.BOUND: Features.EVEN,
    Role.NORMALISE: Features.NORMALISED,
    Role.FOURIER: Features.SPECTRUM,
}
_OF_RAW = {
    Role.SQUARE: Features.SPECTRUM,
    Role.LOGARITHM: Features.RAW,
    Role.VARIANCE: Features.MEAN_SQUARE,
    Role.LENGTH: Features.SPREAD,
}
_STEPS_OF_A_NORM = {
    (Role.MEAN, Features.SPECTRUM): Features.MEAN_SQUARE,
    (Role.ROOT, Features.MEAN_SQUARE): Features.SPREAD,
}


def follow(role: Role | Product, operands: Sequence[Features], shapes: Sequence[Shape] = ()) -> Features:
    """Return what an operation gives. `shapes` are the operands', and matter only to ADD and MULTIPLY."""
    if isinstance(role, Product):
        return role.gives(operands[0])
    if role in _ALWAYS:
        return _ALWAYS[role]
    if role is Role.APPEND and len(operands) > 1 and operands[0] is Features.RAW and _are_even(operands[1:]):
        return Features.CONTINUED
    operands = [Features.RAW if each is Features.CONTINUED else each for each in operands]
    rawest = max(operands, default=Features.FIXED)
    if role is Role.LOOK_UP:
        return operands[0] or min(rawest, Features.EVEN)
    if role is Role.RECTIFY:
        return Features.EVEN if rawest <= Features.FILTERED else Features.RAW
    if role is Role.GATE:
        return _combined(Role.MULTIPLY, [rawest, Features.EVEN], ())
    if role in (Role.ADD, Role.MULTIPLY):
        return _combined(role, operands, shapes)
    if rawest.are_raw and role in _OF_RAW:
        return _OF_RAW[role]
    return _STEPS_OF_A_NORM.get((role, rawest), rawest)


def _are_even(operands: Sequence[Features]) -> bool:
    return Features.FIXED < max(operands) <= Features.EVEN


def _combined(role: Role, operands: Sequence[Features], shapes: Sequence[Shape]) -> Features:
    if role is Role.MULTIPLY and operands.count(Features.SPREAD) == 1 and all(operands) and len(operands) > 1:
        return Features.NORMALISED
    varying = [
        (each, shape) for each, shape in zip(operands, shapes or [None] * len(operands), strict=True) if each
    ]
    # A gain, an offset or a mask is shared by many values, and changes little of how they compare.
    shared = [any(_is_spread_over(shape, other) for _, other in varying) for _, shape in varying]
    whole = [each for (each, _), is_shared in zip(varying, shared, strict=True) if not is_shared]
    if not whole:
        return max(operands, default=Features.FIXED)
    least, most = min(whole), max(whole)
    if role is Role.MULTIPLY and len(whole) > 1 and least.are_raw:
        return Features.SPECTRUM
    if (
        least is Features.NORMALISED and Features.EVEN < most <= Features.FILTERED
    ):  # its scale or shift is learned
        return Features.NORMALISED
    if least is Features.EVEN and most is Features.PROJECTED:  # a gate, or a residual sum
        return Features.EVEN
    return most


def _is_spread_over(shape: Shape, other: Shape) -> bool:
    """Whether broadcasting repeats a value along one of the last two axes, where features and steps lie."""
    if shape is None:
        return False
    *_, rows, columns = 1, 1, *shape
    if other is None:
        return rows == columns == 1
    *_, other_rows, other_columns = 1, 1, *other
    # Rows of unknown number may be a batch of one.
    return (columns == 1 and other_columns != 1) or (rows == 1 and (other_rows or 0) > 1)
