"""nbkern's device array."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from nbkern.dtypes import BFLOAT16, FP8
from nbkern.intrinsics.define import SIMULATED
from nbkern.memory import dlpack, export, views
from nbkern.memory.device_pool import Allocation
from nbkern.memory.host_pool import numpy_view
from nbkern.memory.layout import Layout, Shape, dense_layout, dense_like, layout_at
from nbkern.memory.walk.copy import copy_bits
from nbkern.runtime.access import Access
from nbkern.runtime.streams import Stream
from nbkern.runtime.usage import Memory
from nbkern.runtime.user_kernels import KernelArgument

if SIMULATED:
    from nbkern.runtime.simulator import in_kernel

_Operator = Callable[..., "Array"]


class Array(KernelArgument):
    """A strided array on the GPU. Make one with `to_device`, `empty`, `zeros` or `asarray`.

    - **Attributes:** `shape`, `dtype`, `strides` (in bytes), `size`, `nbytes`, `itemsize`, `ndim`, and `device`, the
      index of its GPU.
    - **Views:** `T`, and indexing by integers, slices, `...` and `None`.
    - **Assignment:** `a[:, 0] = 1` or `a[1:] = b`. The value is broadcast and cast.
    - **Operators:** `+ - * / ** @` and their in-place forms, comparisons, `-a` and `abs(a)`. With a NumPy array on the
      left, the operator is NumPy's, on the host.
    - **Copies:** `copy()` and `astype(dtype)`.
    - **To the host:** `copy_to_host(out=None)`, `np.asarray(a)`, `float(a)`, `int(a)` and `bool(a)`.
    - **To other libraries:** DLPack, and `__cuda_array_interface__` except for bfloat16 and FP8. It goes straight into
      a `@cuda.jit` kernel.
    - **Pickling** keeps the values, the type and the axis order. Later versions of nbkern will open it.

    >>> a = nk.zeros((2, 2))
    >>> a[:, 0] = [1, 2]
    >>> np.asarray(a.T * 10).tolist()
    [[10.0, 20.0], [0.0, 0.0]]
    """

    __slots__ = ("address", "layout", "owner", "readonly")
    __array_priority__ = -1  # above a NumPy scalar's and below an array's: `host += array` stays NumPy's own
    __hash__ = None  # type: ignore[assignment]

    # These need later layers; nbkern.methods supplies them.
    copy_to_host: ClassVar[Callable[..., np.ndarray]]
    astype: ClassVar[_Operator]
    copy: ClassVar[_Operator]
    _assign: ClassVar[Callable[..., Any]]
    __add__: ClassVar[_Operator]
    __radd__: ClassVar[_Operator]
    __sub__: ClassVar[_Operator]
    __rsub__: ClassVar[_Operator]
    __mul__: ClassVar[_Operator]
    __rmul__: ClassVar[_Operator]
    __truediv__: ClassVar[_Operator]
    __rtruediv__: ClassVar[_Operator]
    __pow__: ClassVar[_Operator]
    __rpow__: ClassVar[_Operator]
    __matmul__: ClassVar[_Operator]
    __rmatmul__: ClassVar[_Operator]
    __neg__: ClassVar[_Operator]
    __abs__: ClassVar[_Operator]
    __lt__: ClassVar[_Operator]
    __le__: ClassVar[_Operator]
    __gt__: ClassVar[_Operator]
    __ge__: ClassVar[_Operator]

    def __init__(self, address: int, layout: Layout, owner: Memory, readonly: bool = False) -> None:
        self.address, self.layout, self.owner, self.readonly = address, layout, owner, readonly

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """In bytes, as NumPy's."""
        return self.layout.strides

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def itemsize(self) -> int:
        return self.layout.dtype.itemsize

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def device(self) -> int:
        """The index of its GPU."""
        return self.owner.home.device.index

    @property
    def T(self) -> "Array":
        return self.restrided(self.shape[::-1], self.strides[::-1])

    def restrided(self, shape: Any, strides: Any, offset: int = 0) -> "Array":
        """A view of the same memory. Nothing checks that it stays inside."""
        address = self.address + offset
        return Array(address, layout_at(address, shape, strides, self.layout.dtype), self.owner, self.readonly)

    def transpose(self, *axes: Any) -> "Array":
        """A view with the axes in this order, or reversed.

        >>> nk.empty((2, 3, 4)).transpose(2, 0, 1).shape
        (4, 2, 3)
        """
        if not axes or axes[0] is None:
            return self.T
        given = views.as_shape("transpose: axes", axes[0] if len(axes) == 1 else axes)
        chosen = [views.as_axis("transpose: an axis", axis, self.ndim) for axis in given]
        if sorted(chosen) != list(range(self.ndim)):
            raise ValueError(f"transpose: axes is {given}; it takes each of the {self.ndim} axes once")
        return self.restrided([self.shape[axis] for axis in chosen], [self.strides[axis] for axis in chosen])

    def reshape(self, *shape: Any) -> "Array":
        """The same elements in C order under a new shape: a view where NumPy's would be, otherwise a copy.

        >>> nk.empty((2, 6)).reshape(3, -1).shape
        (3, 4)
        """
        wanted = views.completed(views.as_shape("reshape: shape", shape[0] if len(shape) == 1 else shape), self.size)
        strides = views.reshaped_strides(self.layout, wanted)
        if strides is None:
            return duplicate(self, dense_layout(self.shape, self.dtype)).reshape(wanted)
        return self.restrided(wanted, strides)

    def __getitem__(self, key: Any) -> Any:
        if SIMULATED and in_kernel():
            return numpy_view(self.address, self.layout, self)[key]
        offset, shape, strides = views.sliced(self.layout, key)
        return self.restrided(shape, strides, offset)

    def __setitem__(self, key: Any, value: Any) -> None:
        if SIMULATED and in_kernel():
            numpy_view(self.address, self.layout, self, self.readonly)[key] = value
        else:
            self[key]._assign(value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> Any:
        """The only element, as a Python number. It waits for it.

        >>> nk.to_device([3, 4])[1].item()
        4
        """
        if self.size != 1:
            raise ValueError(f"an Array of shape {self.shape} is not one number")
        return self.copy_to_host().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __repr__(self) -> str:
        return f"nbkern.Array(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an Array is on the GPU, so NumPy cannot have it without a copy")
        return np.asarray(self.copy_to_host(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype == BFLOAT16 or self.dtype in FP8:
            raise AttributeError(f"the CUDA array interface cannot describe {self.dtype}; use DLPack")
        with export.at_home(self.owner):
            stream = export.through_interface(self.owner, not self.readonly)
        return {
            "shape": self.shape,
            "strides": None if self.layout.follows(range(self.ndim)) else self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, self.readonly),
            "stream": stream,
            "version": 3,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if SIMULATED else (dlpack.CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        here = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != here:
            if copy is False or dl_device[0] != dlpack.CPU:
                raise BufferError(f"an Array on DLPack device {here} cannot be shared with device {tuple(dl_device)}")
            host = self.copy_to_host()
            described = layout_at(host.ctypes.data, host.shape, host.strides, host.dtype)
            on_host = dlpack.Imported(host.ctypes.data, described, False)
            return dlpack.write(on_host, host, (dlpack.CPU, 0), max_version, copied=True)
        with export.at_home(self.owner):
            shared = duplicate(self) if copy else self
            export.through_dlpack(shared.owner, not shared.readonly, stream)
        on_device = dlpack.Imported(shared.address, shared.layout, shared.readonly)
        return dlpack.write(on_device, shared, here, max_version, copied=bool(copy))


def allocate(layout: Layout, stream: Stream | None = None) -> Array:
    """A new array with this layout, which starts at its lowest address."""
    block = Allocation(layout.high, stream)
    return Array(block.address, layout, block)


def copy_into(target: Array, source: Array) -> Array:
    """The raw strided copy: one type, no overlap, and `source` broadcasts."""
    copy_bits(source.layout, target.layout)(source.address, target.address)
    return target


def packed(source: Array, layout: Layout | None = None) -> Array:
    """A copy without gaps, by default in the same axis order."""
    return copy_into(allocate(layout or dense_like(source.layout)), source)


def duplicate(source: Array, layout: Layout | None = None) -> Array:
    """`packed`, as a call of its own."""
    with export.at_home(source.owner):
        access = Access("copy")
        access.use("x", source.owner, False)
        result = packed(source, layout)
        access.release()
    return result
