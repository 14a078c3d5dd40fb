"""What the operations on `(N, C, H, W)` and `(C, H, W)` arrays have in common."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.shortcut import Operation
from nbkern.dtypes import FLOATS
from nbkern.memory.layout import Layout, Shape, channels_last_order, dense_layout, is_channels_last, layout
from nbkern.memory.views import as_shape
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch, in_sequence
from nbkern.vision.windows.axis import LONGEST, Windows

Planner = Callable[[Windows, Layout, Layout, int], Launch]


def check_images(operation: str, x: Layout, dtypes: Sequence[np.dtype] = FLOATS, name: str = "x") -> None:
    if len(x.shape) not in (3, 4):
        raise ValueError(f"{operation}: {name} has shape {x.shape}; it takes (N, C, H, W) or (C, H, W)")
    if x.dtype not in dtypes:
        raise TypeError(f"{operation}: {name} has type {x.dtype}; it takes one of {', '.join(map(str, dtypes))}")


def sides(operation: str, name: str, shape: Shape, most: int = LONGEST) -> tuple[int, int]:
    if not 0 < min(shape) <= max(shape) <= most:
        raise ValueError(f"{operation}: {name} has height and width {shape}; it takes from 1 to {most:,} pixels")
    return shape[0], shape[1]


def pair(operation: str, name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """For the height and the width."""
    given = as_shape(f"{operation}: {name}", value)
    if len(given) not in (1, 2) or not least <= min(given) <= max(given) <= LONGEST:
        raise ValueError(f"{operation}: {name} is {value!r}; it takes one or two integers from {least} to {LONGEST:,}")
    return given[0], given[-1]


def flag(operation: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | None):
        raise TypeError(f"{operation}: {name} is {value!r}; it takes True or False")
    return bool(value)


def new_images(shape: Shape, dtype: np.dtype, channels_last: bool) -> Layout:
    return dense_layout(shape, dtype, channels_last_order("", shape) if channels_last else None)


def batched(x: Layout) -> Layout:
    return x if len(x.shape) == 4 else layout((1, *x.shape), (0, *x.strides), x.dtype, x.phase)


class Windowed(Operation):
    """`analyze(operation, x's layout, *options)` checks a call and gives its windows."""

    def __init__(self, name: str, analyze: Callable[..., Windows], planner: Planner) -> None:
        def described(operation: str, x: Layout, *options: Any) -> tuple[Windows, Layout]:
            windows = analyze(operation, x, *options)
            shape = (*x.shape[:-2], windows.down.outputs, windows.across.outputs)
            return windows, new_images(shape, x.dtype, is_channels_last(x))

        super().__init__(name, described)
        self._planner = planner

    @lru_cache(maxsize=1024)  # noqa: B019  # every instance lives as long as its module
    def _plan(self, windows: Windows, x: Layout, result: Layout, processors: int) -> Launch:
        return self._planner(windows, batched(x), batched(result), processors) if result.size else in_sequence(())

    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        windows, result = self.analysis(given)
        return self._plan(windows, given[0], result, gpu.multiprocessors), result, ()

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call = Call(self.name)
        x = call.input("x", inputs[0])
        windows, new = self.analysis((x.layout, *options), hashable)
        result = call.checked_result(out, new, (x,))
        self._plan(windows, x.layout, result.layout, call.stream.device.multiprocessors)(x.address, result.address)
        return call.finish()[0]
