"""A convolution, as the routes take it. Its launch has the words of a product."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.records import Int32, record_type
from nbkern.linalg.cuts import sliced
from nbkern.linalg.problem import BIAS, RESIDUAL, WORDS, A, B, C, Problem
from nbkern.memory.layout import Layout, Shape, broadcast_strides, dense_layout, layout
from nbkern.memory.views import reshaped_strides

PLANAR, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)
_FIELDS = {A: "x", B: "weight", C: "result", BIAS: "bias", RESIDUAL: "residual"}


def permuted(array: Layout, axes: Sequence[int]) -> Layout:
    shape, strides = (tuple(each[axis] for axis in axes) for each in (array.shape, array.strides))
    return layout(shape, strides, array.dtype, array.phase)


def reshaped(array: Layout, *shape: int) -> Layout | None:
    """If its strides allow. A first axis of length 1 gets the stride 0, as a batch that is broadcast has."""
    strides = reshaped_strides(array, shape)
    if strides is None:
        return None
    return layout(shape, (strides[0] * (shape[0] > 1), *strides[1:]), array.dtype, array.phase)


class Slide(NamedTuple):
    """Along one axis, tap `j` of window `i` is the pixel `i * stride + j * dilation - before`, or else zero."""

    stride: int = 1
    dilation: int = 1
    before: int = 0


class Axis(NamedTuple):
    """The same for a kernel, with the lengths of x, the weight and the result."""

    length: Int32
    taps: Int32
    outputs: Int32
    stride: Int32
    dilation: Int32
    before: Int32


AXIS = record_type(Axis, FLOAT32)


class Convolution(NamedTuple):
    """`result = activation(conv(x, weight) + bias + residual)`.

    Each array has four axes and any strides, and the terms have the result's shape. `residual` may be the very
    elements of `result`; nothing else overlaps it.
    """

    x: Layout
    weight: Layout
    result: Layout
    bias: Layout | None
    residual: Layout | None
    down: Slide
    across: Slide
    groups: int
    activation: Any
    tf32: bool

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.result, None, self.bias, self.residual

    @property
    def outputs(self) -> dict[int, Layout]:
        """The result and the terms that there are."""
        return {place: each for place, each in enumerate(self.arrays) if each and place >= C}

    def replacing(self, arrays: dict[int, Any]) -> "Convolution":
        return self._replace(**{_FIELDS[place]: each for place, each in arrays.items()})

    def axis(self, axis: int) -> Axis:
        x, weight, result = (each.shape[axis] for each in self[:3])
        return Axis(x, weight, result, *(self.down if axis == 2 else self.across))

    def reach(self, axis: int, start: int = 0, stop: int | None = None) -> tuple[int, int]:
        """From the first pixel of these windows to past their last, padding included."""
        _, taps, outputs, stride, dilation, before = self.axis(axis)
        last = (outputs if stop is None else stop) - 1
        return start * stride - before, last * stride + (taps - 1) * dilation - before + 1

    def span(self, axis: int, outputs: int) -> int:
        """The pixels under so many neighbouring windows."""
        first, end = self.reach(axis, 0, outputs)
        return end - first

    @property
    def padded(self) -> bool:
        return any(self.reach(axis)[0] or self.reach(axis)[1] > self.x.shape[axis] for axis in (2, 3))

    def cut(self, axis: int, start: int, stop: int) -> tuple["Convolution", list[int]]:
        """Some of the result's images, rows or columns, with the pixels that they need; and each word's offset."""
        parts = {place: sliced(each, axis, start, stop) for place, each in self.outputs.items()}
        low, high, part = start, stop, self
        if axis:
            (first, end), length = self.reach(axis, start, stop), self.x.shape[axis]
            low = min(max(first, 0), length - 1)
            high, name = max(min(end, length), low + 1), "down" if axis == 2 else "across"
            part = self._replace(**{name: getattr(self, name)._replace(before=low - first)})
        parts[A] = sliced(self.x, axis, low, high)
        offsets = [parts[place][1] if place in parts else 0 for place in range(WORDS)]
        return part.replacing({place: each for place, (each, _) in parts.items()}), offsets

    def filters(self, order: Shape) -> Layout | None:
        """The weight as (groups, filters, K), with its axes along K in this order."""
        count, *window = self.weight.shape
        return reshaped(permuted(self.weight, order), self.groups, count // self.groups, math.prod(window))

    def matrices(self, array: Layout, per_image: bool) -> Layout | None:
        """An output as (images, groups, pixels, channels). Unless `per_image`, all the pixels count as one image's."""
        images, channels, rows, columns = array.shape
        grouped = reshaped(array, images, self.groups, channels // self.groups, rows, columns)
        assert grouped
        batch, pixels = (images, rows * columns) if per_image else (1, images * rows * columns)
        order = (0, 1, 3, 4, 2) if per_image else (1, 0, 3, 4, 2)
        found = reshaped(permuted(grouped, order), batch, self.groups, pixels, channels // self.groups)
        return found and layout(found.shape, broadcast_strides(found, found.shape), found.dtype, found.phase)

    def unlike_matrices(self, per_image: bool) -> dict[int, Layout]:
        """Stand-ins for the outputs that are not `matrices`."""
        order = PLANAR if per_image else CHANNELS_LAST
        apart = {place: each for place, each in self.outputs.items() if not self.matrices(each, per_image)}
        return {place: dense_layout(each.shape, each.dtype, order) for place, each in apart.items()}

    def as_matrices(self, per_image: bool) -> dict[int, Any]:
        return {place: self.matrices(each, per_image) for place, each in self.outputs.items()}

    def product(self, a: Layout, b: Layout, outputs: dict[int, Any]) -> Problem:
        arrays = a, b, outputs[C], None, outputs.get(BIAS), outputs.get(RESIDUAL)
        return Problem(*arrays, self.result.dtype, self.activation, tf32=self.tf32, unscaled=True)
