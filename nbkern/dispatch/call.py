"""One call of an operation, from the user's arguments to device arrays and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.overlap import overlaps, same_elements
from nbkern.dtypes import as_dtype
from nbkern.memory.array import Array, allocate, copy_into
from nbkern.memory.interchange import layout_of, view
from nbkern.memory.layout import Layout, Shape
from nbkern.memory.transfer import download, download_into, upload, upload_into
from nbkern.runtime.context import current
from nbkern.runtime.streams import order

AnyArray = Array | np.ndarray


class Call:
    """An operation takes its `input`s and `target`, checks them, computes into a `result`, and returns `finish()`."""

    __slots__ = ("_results", "_streams", "on_host", "operation")

    def __init__(self, operation: str, on_host: bool | None = None) -> None:
        self.operation = operation
        self.on_host = on_host
        """Where a new result goes. Unless given, it is where the first array argument is."""
        self._streams: list[int] = []
        self._results: list[tuple[Array, AnyArray | None, Any]] = []

    def _view(self, name: str, x: Any) -> AnyArray | None:
        array, stream = view(f"{self.operation}: {name}", x) or (None, None)
        if stream and stream != current().stream and stream not in self._streams:
            # Our work waits for the other library's here, and its work for ours in finish().
            order(stream, current().stream)
            self._streams.append(stream)
        return array

    def array(self, name: str, x: Any) -> AnyArray:
        """An input where it is: on the device, or on the host."""
        array = x if type(x) is Array else self._view(name, x)
        if array is None:
            try:
                array = np.asarray(x)
            except ValueError as error:
                raise ValueError(f"{self.operation}: {name} is not an array: {error}") from None
            as_dtype(f"{self.operation}: {name} is a {type(x).__name__} whose type", array.dtype)
        if self.on_host is None:
            self.on_host = type(array) is not Array
        return array

    def input(self, name: str, x: Any) -> Array:
        """An input on the device."""
        if type(x) is Array and self.on_host is not None:
            return x
        array = self.array(name, x)
        return array if isinstance(array, Array) else upload(array)

    def target(self, out: Any, name: str = "out") -> AnyArray | None:
        """`out`, if there is one, as an array that may be written."""
        if out is None:
            return None
        array = out if type(out) is Array else self._view(name, out)
        if array is None:
            raise TypeError(f"{self.operation}: {name} is a {type(out).__name__}; it takes an array")
        if array.readonly if isinstance(array, Array) else not array.flags.writeable:
            raise ValueError(f"{self.operation}: {name} is read-only; it takes an array that can be written")
        if (array.layout if isinstance(array, Array) else layout_of(array)).overlaps_itself():
            raise ValueError(
                f"{self.operation}: {name} overlaps itself, with shape {array.shape} and strides {array.strides}; "
                "it takes an array whose elements are distinct"
            )
        return array

    def require(self, target: Any, shape: Shape, dtype: np.dtype, name: str = "out") -> None:
        if target.shape != shape:
            raise ValueError(f"{self.operation}: {name} has shape {target.shape}; the result has shape {shape}")
        if target.dtype != dtype and as_dtype(name, target.dtype) != dtype:
            raise TypeError(f"{self.operation}: {name} has type {target.dtype}; the result has type {dtype}")

    def result(
        self,
        out: Any,
        target: AnyArray | None,
        layout: Layout,
        reads: Sequence[Array] = (),
        reads_in_step: Sequence[Array] = (),
        keep: bool = False,
    ) -> Array:
        """The device array to compute into: `target` itself if that is safe, otherwise a new one with `layout`.

        Of `reads_in_step`, only the element at the place being written is read. `keep` asks for the old values.
        """
        if type(target) is Array and not (
            any(overlaps(target, each) for each in reads)
            or any(overlaps(target, each) and not same_elements(target, each) for each in reads_in_step)
        ):
            result = target
        else:
            result = allocate(layout)
            if keep and target is not None:
                copy_into(result, target) if isinstance(target, Array) else upload_into(result, target)
        self._results.append((result, target, out))
        return result

    def deliver(self, result: Array, target: AnyArray | None, out: Any) -> None:
        """Makes an array that already has the values a result."""
        self._results.append((result, target, out))

    def finish(self) -> list[Any]:
        """What the user gets for each result."""
        returned = []
        for result, target, out in self._results:
            if target is None:
                out = download(result) if self.on_host is not False else result
            elif isinstance(target, np.ndarray):
                download_into(target, result)
            elif target is not result:
                copy_into(target, result)
            returned.append(out)
        for stream in self._streams:
            order(current().stream, stream)
        return returned
