"""`conv2d` and `patch_embed`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import held_as
from nbkern.dispatch.scalars import float_word
from nbkern.dispatch.shortcut import Operation
from nbkern.dtypes import FLOAT32, computed_as, promote
from nbkern.elementwise.activations import check_activation, scalar_function
from nbkern.linalg.recipe import check_precision, check_term
from nbkern.memory.layout import Layout, Shape, broadcast_strides, dense_layout, is_channels_last, layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch, in_sequence
from nbkern.vision.conv.choice import plan
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution, Slide, permuted, reshaped
from nbkern.vision.images import batched, check_images, new_images, pair, sides
from nbkern.vision.windows.axis import LONGEST

Analysis = tuple[Convolution, Layout]
"""And the layout of a new result, as the user sees it."""


def _check_weight(operation: str, name: str, x: Layout, weight: Layout, bias: Layout | None, groups: int) -> None:
    check_images(operation, x, name=name)
    sides(operation, name, x.shape[-2:])
    held_as(operation, "weight", weight.dtype)
    if (
        len(weight.shape) != 4
        or not min(weight.shape[2:])
        or max(weight.shape[0], math.prod(weight.shape[1:])) > LONGEST
    ):
        raise ValueError(
            f"{operation}: weight has shape {weight.shape}; it takes (filters, channels, height, width), with a height "
            f"and width of 1 or more, and up to {LONGEST:,} filters and elements in each"
        )
    (filters, channels, _, _), given = weight.shape, x.shape[-3]
    if given % groups or filters % groups:
        raise ValueError(
            f"{operation}: groups is {groups}; it takes a divisor of x's {given} channels and the {filters} filters"
        )
    if channels * groups != given:
        raise ValueError(
            f"{operation}: weight has shape {weight.shape}; for the {given} channels of {name}"
            f"{f' in {groups} groups' * (groups > 1)} it takes {(filters, given // groups, *weight.shape[2:])}"
        )
    if bias and bias.shape != (filters,):
        raise ValueError(f"{operation}: bias has shape {bias.shape}; for weight's filters it takes {(filters,)}")
    check_term(operation, "bias", bias, (filters,))


def _slides(x: Layout, weight: Layout, stride: Any, padding: Any, dilation: Any) -> tuple[list[Slide], Shape]:
    """And the result's height and width."""
    strides, dilations = pair("conv2d", "stride", stride), pair("conv2d", "dilation", dilation)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
    if not isinstance(padding, str):
        totals = [2 * each for each in pair("conv2d", "padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and strides == (1, 1)):
        totals = [(each - 1) * (padding == "same") for each in extents]
    else:
        raise ValueError(
            f"conv2d: padding is {padding!r} and stride is {stride!r}; it takes one or two integers, 'valid', or "
            "'same' with a stride of 1"
        )
    spare = [n + total - extent for n, total, extent in zip(x.shape[-2:], totals, extents, strict=True)]
    if min(spare) < 0 or max(extents) > LONGEST:
        raise ValueError(
            f"conv2d: weight has shape {weight.shape}{f' and dilation is {dilation!r}' * (dilations != (1, 1))}; it "
            f"takes a kernel that fits in the height and width of x, {x.shape[-2:]}, with padding {padding!r}"
        )
    slides = [Slide(step, gap, total // 2) for step, gap, total in zip(strides, dilations, totals, strict=True)]
    return slides, tuple(room // step + 1 for room, step in zip(spare, strides, strict=True))


def _per_channel(bias: Layout | None, shape: Shape) -> Layout | None:
    return bias and layout(shape, (0, bias.strides[0], 0, 0), bias.dtype, bias.phase)


def _analyze_conv2d(
    operation: str, x: Layout, weight: Layout, bias: Layout | None, residual: Layout | None, *options: Any
) -> Analysis:
    stride, padding, dilation, groups, activation, precision = options
    check_activation(operation, activation)
    check_precision(operation, precision)
    if isinstance(groups, bool) or not isinstance(groups, Integral):
        raise TypeError(f"conv2d: groups is {groups!r}; it takes an integer")
    if int(groups) < 1:
        raise ValueError(f"conv2d: groups is {groups}; it takes 1 or more")
    _check_weight(operation, "x", x, weight, bias, int(groups))
    (down, across), lengths = _slides(x, weight, stride, padding, dilation)
    dtype = promote((x.dtype, weight.dtype))
    scalar_function(operation, activation, computed_as(dtype))
    new = new_images((*x.shape[:-3], weight.shape[0], *lengths), dtype, is_channels_last(x))
    check_term(operation, "residual", residual, new.shape)
    shape, tf32 = batched(new).shape, precision == "tf32" and dtype == FLOAT32
    residual = residual and layout(shape, broadcast_strides(residual, shape), residual.dtype, residual.phase)
    arrays = batched(x), weight, batched(new), _per_channel(bias, shape), residual
    return Convolution(*arrays, down, across, int(groups), activation, tf32), new


def _analyze_patches(operation: str, images: Layout, weight: Layout, bias: Layout | None, residual: None) -> Analysis:
    _check_weight(operation, "images", images, weight, bias, 1)
    (rows, down), (columns, across) = map(divmod, images.shape[-2:], weight.shape[2:])
    if down or across:
        raise ValueError(
            f"patch_embed: images has height and width {images.shape[-2:]}; it takes multiples of the patch, "
            f"{weight.shape[2:]}"
        )
    x, dtype, width = batched(images), promote((images.dtype, weight.dtype)), weight.shape[0]
    result = dense_layout((x.shape[0], width, rows, columns), dtype, CHANNELS_LAST)
    slides = Slide(weight.shape[2]), Slide(weight.shape[3])
    conv = Convolution(x, weight, result, _per_channel(bias, result.shape), None, *slides, 1, None, False)
    return conv, dense_layout((*images.shape[:-3], rows * columns, width), dtype)


def _as_patches(conv: Convolution, result: Layout) -> Layout:
    grid = reshaped(result, *permuted(conv.result, CHANNELS_LAST).shape)
    assert grid
    return permuted(grid, (0, 3, 1, 2))


class _Convolving(Operation):
    """`as_images(convolution, result)` gives the user's result as the convolution's."""

    def __init__(
        self, name: str, first: str, analyze: Callable[..., Analysis], as_images: Callable[..., Layout]
    ) -> None:
        super().__init__(name, analyze)
        self._names, self._as_images = (first, "weight", "bias", "residual"), as_images

    @lru_cache(maxsize=1024)  # noqa: B019  # every instance lives as long as its module
    def _plan(self, gpu: Device, conv: Convolution, result: Layout) -> Launch:
        """It takes the addresses of the arrays that there are, and then the result's."""
        if not result.size:
            return in_sequence(())
        gemm = plan(self.name, gpu, conv._replace(result=self._as_images(conv, result)))
        one, biased, added = float_word(computed_as(result.dtype))(1), bool(conv.bias), bool(conv.residual)
        return lambda x, weight, *rest: gemm(
            x, weight, rest[-1], 0, rest[0] * biased, rest[-1 - added] * added, one, 0, 0, 0
        )

    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        if not given[1]:
            return None, given[0], ()
        conv, new = self.analysis(given)
        return self._plan(gpu, conv, new) if new.nbytes <= gpu.memory else None, new, ()

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call = Call(self.name)
        arrays = [None if x is None and i > 1 else call.input(self._names[i], x) for i, x in enumerate(inputs)]
        conv, new = self.analysis((*(None if x is None else x.layout for x in arrays), *options), hashable)
        present = [x for x in arrays if x is not None]
        apart = len(present) - bool(conv.residual)
        result = call.checked_result(out, new, present[:apart], present[apart:])
        self._plan(call.stream.device, conv, result.layout)(*(x.address for x in present), result.address)
        return call.finish()[0]


_CONV2D = _Convolving("conv2d", "x", _analyze_conv2d, lambda conv, result: batched(result))
_PATCH_EMBED = _Convolving("patch_embed", "images", _analyze_patches, _as_patches)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    activation: Any = None,
    residual: Any = None,
    precision: str = "float32",
    out: Any = None,
) -> Any:
    """`activation(conv(x, weight) + bias + residual)`, where `conv` is PyTorch's. It is channels-last if `x` is.

    - `weight` is `(filters, C / groups, height, width)`, and promotes with `x` as in `matmul`.
    - `padding` may also be `"valid"` or, with a stride of 1, `"same"`, which puts an odd pixel at the bottom or right.
    - `residual` broadcasts to the result, and may be `out`.
    - `activation` and `precision` are `matmul`'s. Unlike PyTorch's, the default is not TF32.

    NaN and infinity reach only the results whose windows hold them.

    >>> nk.conv2d(np.float32([[[1, 2, 3]]]), np.ones((1, 1, 1, 2), "f4"), padding="same").tolist()
    [[[3.0, 5.0, 3.0]]]
    """
    return _CONV2D.apply((x, weight, bias, residual), (stride, padding, dilation, groups, activation, precision), out)


def patch_embed(images: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    """`(N, patches, D)`: the images' patches in row order, each times a weight of `(D, C, P, P)`, plus `bias`.

    The image's sides must be multiples of the patch's. Neither need be square.

    >>> nk.patch_embed(np.arange(8.0).reshape(1, 1, 2, 4), np.ones((1, 1, 2, 2))).tolist()
    [[[10.0], [18.0]]]
    """
    return _PATCH_EMBED.apply((images, weight, bias, None), (), out)
