"""One call of an operation, from the user's arguments to device arrays and back."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.overlap import overlaps, same_elements, share_memory
from nbkern.dispatch.scalars import as_scalar
from nbkern.dtypes import as_dtype
from nbkern.memory.array import Array, allocate, copy_into
from nbkern.memory.interchange import layout_of, viewer
from nbkern.memory.layout import Layout, Shape
from nbkern.memory.transfer import download, download_into, upload, upload_constant, upload_into
from nbkern.runtime.access import Access

AnyArray = Array | np.ndarray


class Call(Access):
    """An operation takes its `input`s and `target`, checks them, computes into a `result`, and returns `finish()`."""

    __slots__ = ("_results", "on_host", "saw_host")

    def __init__(self, operation: str, on_host: bool | None = None) -> None:
        Access.__init__(self, operation)
        self.on_host = on_host
        """Where a new result goes. Unless given, it is where the first array argument is."""
        self.saw_host = False
        """Whether any argument so far is on the host."""
        self._results: list[tuple[Any, AnyArray | None, Any]] = []

    def _view(self, name: str, x: Any, write: bool) -> AnyArray | None:
        stream = self.stream
        array = x if type(x) is Array else viewer(x.__class__)(f"{self.operation}: {name}", x, stream)
        if not isinstance(array, Array):
            self.saw_host = True
            if stream.recording and array is not None:
                raise self._not_in_a_graph(f"{name} is")
        elif array is x:
            self.use(name, array.owner, write)
        elif stream.recording:
            array.owner.keep()  # type: ignore[attr-defined]
            self.use(name, array.owner, write)
        else:
            self.borrow(array.owner)
        return array

    def _not_in_a_graph(self, subject: str) -> ValueError:
        return ValueError(
            f"{self.operation}: {subject} on the host, and a graph is being recorded; it takes device arrays. "
            "Transfer before or after, as in to_device(x, out=recorded)"
        )

    def array(self, name: str, x: Any) -> AnyArray:
        """An input where it is: on the device, or on the host. In a graph, a list is a constant on the device."""
        array = self._view(name, x, False)
        if self.on_host is None:
            self.on_host = type(array) is not Array
        if array is not None:
            return array
        if x is None:
            raise TypeError(f"{self.operation}: {name} is None; it takes an array")
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{self.operation}: {name} is not an array: {error}") from None
        as_dtype(f"{self.operation}: {name} is a {type(x).__name__} whose type", array.dtype)
        if not self.stream.recording:
            return array
        if not isinstance(x, list | tuple | int | float | np.generic):
            raise self._not_in_a_graph(f"{name} is")
        constant = upload_constant(array)
        self.use(name, constant.owner, False)
        return constant

    def input(self, name: str, x: Any) -> Array:
        """An input on the device."""
        if type(x) is Array and x.owner.sole is self.stream and not self.on_host:
            self.on_host = False
            self._used.append((x.owner, False))
            return x
        array = self.array(name, x)
        return array if isinstance(array, Array) else upload(array)

    def factor(self, name: str, x: Any, takes: str = "a number or a device scalar") -> float | Array:
        """A float, or a device array with no axes."""
        if type(x) is int or type(x) is float or as_scalar(x) is not None:
            return float(x)
        if x is None or isinstance(x, str):
            raise TypeError(f"{self.operation}: {name} is {x!r}; it takes {takes}")
        on_host, array = self.on_host, self.array(name, x)
        self.on_host = on_host
        if array.size != 1:
            raise TypeError(f"{self.operation}: {name} is an array of shape {array.shape}; it takes {takes}")
        return array.reshape(()) if isinstance(array, Array) else float(array.item())

    def number(self, name: str, x: Any) -> float:
        number = self.factor(name, x, "a number")
        if isinstance(number, Array):
            raise TypeError(f"{self.operation}: {name} is an array on the device; it takes a number")
        return number

    def target(self, out: Any, name: str = "out") -> AnyArray | None:
        """`out`, if there is one, as an array that may be written."""
        return None if out is None else self.required_target(out, name)

    def required_target(self, out: Any, name: str) -> AnyArray:
        array = self._view(name, out, True)
        if array is None:
            raise TypeError(f"{self.operation}: {name} is a {type(out).__name__}; it takes an array")
        if isinstance(array, Array):
            readonly, layout = array.readonly, array.layout
        else:
            readonly, layout = not array.flags.writeable, layout_of(array)
        if readonly:
            raise ValueError(f"{self.operation}: {name} is read-only; it takes an array that can be written")
        if not layout.dense and layout.overlaps_itself():
            raise ValueError(
                f"{self.operation}: {name} overlaps itself, with shape {array.shape} and strides {array.strides}; "
                "it takes an array whose elements are distinct"
            )
        return array

    def targets(self, out: Any, count: int | None) -> tuple[Sequence[Any], list[AnyArray | None]]:
        """Each part of `out`, and its `target`, for a tuple of `count` results, or with None a single one."""
        if count is None:
            return [out], [self.target(out)]
        if out is None:
            return [None] * count, [None] * count
        if not (isinstance(out, tuple | list) and len(out) == count):
            got = type(out).__name__ + (f" of {len(out)}" if isinstance(out, tuple | list) else "")
            raise TypeError(f"{self.operation}: out is a {got}; it takes a tuple of {count} arrays")
        targets = [self.target(each, f"out[{i}]") for i, each in enumerate(out)]
        if any(share_memory(*pair) for pair in itertools.combinations([t for t in targets if t is not None], 2)):
            raise ValueError(f"{self.operation}: the arrays in out overlap; it takes separate ones")
        return out, targets

    def require(self, target: Any, shape: Shape, dtype: np.dtype, name: str = "out") -> None:
        if target.shape != shape:
            raise ValueError(f"{self.operation}: {name} has shape {target.shape}; the result has shape {shape}")
        if target.dtype != dtype and as_dtype(name, target.dtype) != dtype:
            raise TypeError(f"{self.operation}: {name} has type {target.dtype}; the result has type {dtype}")

    def checked_targets(self, out: Any, layouts: Sequence[Layout]) -> list[tuple[Any, Any, Layout]]:
        """`targets` and `require`. For each of several results it gives what `result` takes first."""
        wanted = list(zip(*self.targets(out, len(layouts)), layouts, strict=True))
        for i, (_, target, layout) in enumerate(wanted):
            if target is not None:
                self.require(target, layout.shape, layout.dtype, f"out[{i}]")
        return wanted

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
            result = allocate(layout, self.stream)
            if keep and target is not None:
                copy_into(result, target) if isinstance(target, Array) else upload_into(result, target)
        self._results.append((result, target, out))
        return result

    def checked_result(
        self,
        out: Any,
        layout: Layout,
        reads: Sequence[Array] = (),
        reads_in_step: Sequence[Array] = (),
        keep: bool = False,
    ) -> Array:
        """`target`, `require` and `result`."""
        target = self.target(out)
        if target is not None:
            self.require(target, layout.shape, layout.dtype)
        return self.result(out, target, layout, reads, reads_in_step, keep)

    def deliver(self, result: AnyArray, target: AnyArray | None, out: Any) -> None:
        """Makes an array that already has the values a result."""
        self._results.append((result, target, out))

    def finish(self) -> list[Any]:
        """What the user gets for each result."""
        returned = []
        for result, target, out in self._results:
            if target is None:
                if self.on_host is not False and self.stream.recording:
                    raise self._not_in_a_graph("the result would be")
                out = download(result) if self.on_host is not False else result
            elif target is result:
                pass
            elif isinstance(target, np.ndarray):
                np.copyto(target, result) if isinstance(result, np.ndarray) else download_into(target, result)
            else:
                copy_into(target, result)
            returned.append(out)
        self.release()
        return returned
