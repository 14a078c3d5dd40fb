"""`TernaryWeight`."""

import os
from typing import Any, NoReturn

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import FLOATS, as_dtype
from nbkern.errors import check_pickle_format
from nbkern.linalg.problem import addressable
from nbkern.linalg.stacks import single
from nbkern.linalg.ternary import gguf_file, packing
from nbkern.linalg.ternary.expand import expander
from nbkern.linalg.ternary.fit import fitted
from nbkern.linalg.ternary.formats import FORMATS, PLAIN, format_for
from nbkern.linalg.ternary.packing import INFINITE_SCALE, NAN_SCALE, PLUS_TWO, TWO_SCALES
from nbkern.linalg.ternary.units import BLOCK, TERNARY
from nbkern.memory.array import Array, allocate, copy_into, packed
from nbkern.memory.export import at_home
from nbkern.memory.layout import Shape, dense_layout, layout
from nbkern.memory.transfer import download
from nbkern.memory.views import as_shape

PICKLE_FORMAT = 1


def _waiting_call(name: str) -> Call:
    call = Call(f"TernaryWeight.{name}")
    if call.stream.recording:
        raise ValueError(f"{call.operation}: a graph is being recorded, and this waits for the GPU; call it before")
    return call


def _check_shape(subject: str, shape: Shape) -> None:
    if len(shape) != 2 or min(shape) < 0 or shape[1] % BLOCK:
        raise ValueError(f"{subject} is {shape}; it takes (N, K), where K is a multiple of {BLOCK}")


def _as_bytes(call: Call, data: Any) -> Array:
    """On the device, in one run."""
    if not hasattr(data, "shape") or isinstance(data, memoryview):
        try:
            data = np.asarray(memoryview(data))
        except TypeError:
            raise TypeError(
                f"{call.operation}: data is a {type(data).__name__}; it takes bytes or a uint8 array"
            ) from None
    array = call.input("data", data)
    if array.dtype.name not in ("uint8", "int8"):
        raise TypeError(f"{call.operation}: data has type {array.dtype}; it takes bytes or a uint8 array")
    return array if array.layout.follows(range(array.ndim)) else packed(array, dense_layout(array.shape, array.dtype))


class TernaryWeight:
    """An `(N, K)` weight for `linear`: -1, 0 or +1, times a float16 scale for each block of 128 along K.

    Make one with `quantize`, `from_blocks` or `from_gguf`. K is a multiple of 128. A scale that is not finite is a
    `ValueError` that names a block with it. Making a weight and `to_blocks` wait for the GPU, so a graph cannot record
    them.

    It stays on the GPU that made it, and never changes. It has a `shape`, `nbytes` (34 for each block) and `device`,
    the index of its GPU. It pickles, and later versions of nbkern will open the pickle.

    >>> weight = nk.TernaryWeight.quantize(np.full((1, 128), -0.5))
    >>> weight.nbytes, nk.linear(np.ones(128, "f4"), weight).tolist()
    (34, [-64.0])
    """

    __slots__ = ("__weakref__", "_units")
    _units: Array
    """Its layout has the weight's shape, and strides of zero."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("a TernaryWeight comes from TernaryWeight.quantize, .from_blocks or .from_gguf")

    @classmethod
    def _of(cls, call: Call, blocks: Array, shape: Shape, format: str, errors: dict[int, str]) -> "TernaryWeight":
        units, faults = packing.to_units(blocks, shape, FORMATS[format])
        call.release()
        if faults:
            fault, place = min(faults.items())
            raise ValueError(f"{call.operation}: {errors[fault].format(place)}")
        weight = object.__new__(cls)
        weight._units = Array(units.address, layout(shape, (0, 0), TERNARY, 0), units.owner)
        return weight

    @classmethod
    def quantize(cls, w: Any) -> "TernaryWeight":
        """The least-squares fit to a host or device matrix, a block at a time.

        It is exact for a matrix that is already ternary with float16 scales. It is no way to compress an ordinary
        model: the best fit to normal noise is off by 43% of its norm.

        A weight that is not finite, or a fitted scale over 65504, is a `ValueError`. A scale below 6e-5 loses bits, as
        float16 does, and one below 3e-8 becomes zero.
        """
        return cls._quantized(_waiting_call("quantize"), "w", w)

    @classmethod
    def _quantized(cls, call: Call, name: str, w: Any) -> "TernaryWeight":
        w = call.input(name, w)
        _check_shape(f"{call.operation}: {name}'s shape", w.shape)
        errors = {
            NAN_SCALE: f"{name} has a NaN or an infinity in the block at {{}}; it takes finite weights",
            INFINITE_SCALE: f"the scale of {name}'s block at {{}} overflows float16; it takes scales up to 65504",
        }
        return cls._of(call, fitted(w), w.shape, PLAIN, errors)

    @classmethod
    def from_blocks(cls, data: Any, shape: Any, format: str = PLAIN) -> "TernaryWeight":
        """From bytes, or a uint8 array on the host or the device, in a `format` that `to_blocks` lists.

        >>> weight = nk.TernaryWeight.from_blocks(bytes([0b10_01_00_10] * 32) + np.float16(3).tobytes(), (1, 128))
        >>> nk.to_host(weight.dequantize())[0, :4].tolist()
        [3.0, -3.0, 0.0, 3.0]
        """
        return cls._repacked(_waiting_call("from_blocks"), "data", data, shape, format)

    @classmethod
    def _repacked(cls, call: Call, name: str, data: Any, shape: Any, format: str) -> "TernaryWeight":
        shape = as_shape(f"{call.operation}: shape", shape)
        _check_shape(f"{call.operation}: shape", shape)
        size, blocks = format_for(call.operation, format, shape[1]).size(shape[0] * shape[1]), _as_bytes(call, data)
        if blocks.size != size:
            raise ValueError(f"{call.operation}: {name} has {blocks.size:,} bytes; {format} takes {size:,} for {shape}")
        hint = f"in the block at {{}}. That usually means that it is not in the format {format!r}"
        errors = dict.fromkeys((NAN_SCALE, INFINITE_SCALE), f"{name} has a scale that is not finite, {hint}")
        errors[PLUS_TWO] = f"{name} has a code for +2, which is not ternary, {hint}"
        return cls._of(call, blocks, shape, format, errors)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str], name: str) -> "TernaryWeight":
        """From the `TQ2_0` or `TQ1_0` matrix of that name in a GGUF file. It needs the `gguf` extra."""
        call, (data, shape) = _waiting_call("from_gguf"), gguf_file.read(path, name)
        if shape is None:
            return cls._quantized(call, "the tensor", data)
        return cls._repacked(call, "the tensor", data, shape, "tq2_0")

    def to_blocks(self, format: str = PLAIN) -> np.ndarray:
        """A flat uint8 NumPy array, in `"tq2_0_g128"`, `"tq2_0_g128_soa"`, `"q2_0_g128"` or `"tq2_0"`.

        For `"tq2_0"`, K must be a multiple of 256, and each pair of blocks must have one scale.
        """
        with at_home(self._units.owner):
            call = _waiting_call("to_blocks")
            chosen = format_for(call.operation, format, self.shape[1])
            blocks, faults = packing.from_units(call.input("the weight", self._units), self.shape, chosen)
            call.release()
            if faults:
                raise ValueError(
                    f"{call.operation}: two neighbouring scales differ, at {faults[TWO_SCALES]}; "
                    f"{format} takes one scale for each {chosen.weights} weights"
                )
            return download(blocks)

    def dequantize(self, dtype: Any = "float32", *, out: Any = None) -> Any:
        """The dense matrix, as an `Array`. Only bfloat16 rounds it."""
        call = Call("TernaryWeight.dequantize")
        units, dtype = call.input("the weight", self._units), as_dtype(f"{call.operation}: dtype", dtype)
        if dtype not in FLOATS:
            raise TypeError(f"{call.operation}: dtype is {dtype}; it takes {', '.join(map(str, FLOATS))}")
        fresh = dense_layout(self.shape, dtype)
        result = call.checked_result(out, fresh)
        aligned = result if addressable(single(result.layout)) else allocate(fresh)
        if aligned.size:
            expander(aligned.layout)(units.address, aligned.address)
        if aligned is not result:
            copy_into(result, aligned)
        return call.finish()[0]

    @property
    def shape(self) -> Shape:
        return self._units.shape

    @property
    def nbytes(self) -> int:
        """34 for each 128 weights."""
        return FORMATS[PLAIN].size(self._units.size)

    @property
    def device(self) -> int:
        """The index of its GPU."""
        return self._units.device

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a TernaryWeight is not an array; pass it to linear(x, weight), or use its dequantize()")

    def __repr__(self) -> str:
        return f"nbkern.TernaryWeight(shape={self.shape})"

    def __reduce__(self) -> tuple[Any, ...]:
        return load_weight, (PICKLE_FORMAT, self.shape, self.to_blocks())


def load_weight(version: int, *stored: Any) -> TernaryWeight:
    """Pickles name this function, so it keeps its name and its module."""
    check_pickle_format("TernaryWeight", version, PICKLE_FORMAT)
    shape, blocks = stored
    return TernaryWeight.from_blocks(blocks, shape)
