"""The greatest and the average of each window."""

from functools import partial
from typing import Any

from nbkern.dtypes import computed_as
from nbkern.intrinsics.division import divisor
from nbkern.memory.layout import Layout
from nbkern.reduce.engine.plan import plan as plan_reduction
from nbkern.reduce.totals import averaging
from nbkern.runtime.kernel import Launch
from nbkern.vision.images import Windowed, check_images, flag, pair, sides
from nbkern.vision.windows.axis import LONGEST, Axis, Filter, Windows, spanning
from nbkern.vision.windows.plan import plan_windows


def _sliding(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Axis | None:
    extent = (kernel - 1) * dilation + 1
    outputs = (length + 2 * padding - extent + (stride - 1) * ceil_mode) // stride + 1
    outputs -= ceil_mode and (outputs - 1) * stride >= length + padding  # the last window must start in the image
    if outputs < 1 or extent > LONGEST:
        return None
    axis = spanning(length, outputs, stride, -padding, extent - padding)
    return axis._replace(dilation=divisor(dilation), margin=padding)


def _analyze(
    kind: Filter,
    operation: str,
    x: Layout,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    counted: Any,
) -> Windows:
    check_images(operation, x)
    lengths, kernels = sides(operation, "x", x.shape[-2:]), pair(operation, "kernel_size", kernel_size)
    strides = (
        kernels
        if stride is None or (type(stride) in (tuple, list) and not stride)
        else pair(operation, "stride", stride)
    )
    pads, dilations = pair(operation, "padding", padding, 0), pair(operation, "dilation", dilation)
    if any(2 * pad > kernel for pad, kernel in zip(pads, kernels, strict=True)):
        raise ValueError(f"{operation}: padding is {padding!r}; it takes at most half of kernel_size, {kernel_size!r}")
    ceil_mode, counted = flag(operation, "ceil_mode", ceil_mode), flag(operation, "count_include_pad", counted)
    down, across = (_sliding(*each, ceil_mode) for each in zip(lengths, kernels, strides, pads, dilations, strict=True))
    if not (down and across):
        dilated = f" with dilation {dilation!r}" * (dilations != (1, 1))
        raise ValueError(
            f"{operation}: kernel_size is {kernel_size!r}{dilated}; it takes one that fits in the height and width "
            f"of x, {lengths}, with padding {padding!r}"
        )
    if not counted:
        down, across = down._replace(margin=0), across._replace(margin=0)
    return Windows(kind, down, across)


def _adaptive(length: int, outputs: int) -> Axis:
    return spanning(length, outputs, length, 0, length, outputs)


def _analyze_adaptive(operation: str, x: Layout, output_size: Any) -> Windows:
    check_images(operation, x)
    lengths = sides(operation, "x", x.shape[-2:])
    if isinstance(output_size, tuple | list) and len(output_size) == 2:
        output_size = tuple(n if each is None else each for n, each in zip(lengths, output_size, strict=True))
    return Windows(Filter.AVERAGE, *map(_adaptive, lengths, pair(operation, "output_size", output_size)))


def _plan_average(windows: Windows, source: Layout, target: Layout, processors: int) -> Launch:
    """The average of whole planes is a reduction."""
    if any(axis.outputs > 1 or axis.margin or axis.extent < axis.length or axis.low < 0 for axis in windows[1:]):
        return plan_windows(windows, source, target, processors)
    launch = plan_reduction(averaging(computed_as(source.dtype)), (2, 3), processors, source, target)
    area = source.shape[2] * source.shape[3]
    return lambda x, result: launch(x, result, area)


_MAX = Windowed("max_pool2d", partial(_analyze, Filter.GREATEST), plan_windows)
_AVERAGE = Windowed("avg_pool2d", partial(_analyze, Filter.AVERAGE), _plan_average)
_ADAPTIVE = Windowed("adaptive_avg_pool2d", _analyze_adaptive, _plan_average)


def max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    out: Any = None,
) -> Any:
    """The greatest pixel of each window, as PyTorch's, or NaN if it has one. `stride` is by default `kernel_size`.

    >>> nk.max_pool2d(np.arange(8.0).reshape(1, 2, 4), 2).tolist()
    [[[5.0, 7.0]]]
    """
    return _MAX.apply((x,), (kernel_size, stride, padding, dilation, ceil_mode, False), out)


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Any = None,
) -> Any:
    """The average of each window, as PyTorch's, with zeros as padding. `stride` is by default `kernel_size`.

    >>> nk.avg_pool2d(np.arange(8.0).reshape(1, 2, 4), 2).tolist()
    [[[2.5, 4.5]]]
    """
    return _AVERAGE.apply((x,), (kernel_size, stride, padding, 1, ceil_mode, count_include_pad), out)


def adaptive_avg_pool2d(x: Any, output_size: Any, *, out: Any = None) -> Any:
    """Result `i` of `n` averages the pixels from `floor(i * length / n)` to before `ceil((i + 1) * length / n)`.

    `None` in `output_size` keeps that length.

    >>> nk.adaptive_avg_pool2d(np.arange(6.0).reshape(1, 2, 3), (None, 2)).tolist()
    [[[0.5, 1.5], [3.5, 4.5]]]
    """
    return _ADAPTIVE.apply((x,), (output_size,), out)
