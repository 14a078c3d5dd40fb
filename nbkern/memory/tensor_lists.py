"""Views a whole list of PyTorch tensors with no Python step for each."""

import operator
import sys
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.memory.borrowed import torch_stream_object
from nbkern.memory.interchange import checked_layout
from nbkern.memory.layout import Layout
from nbkern.runtime.libraries import torch_stream
from nbkern.runtime.streams import Stream

_type_of = operator.attrgetter("dtype")


def describe_tensors(
    given: Sequence[Any], kinds: set[type], stream: Stream
) -> tuple[tuple[Layout, ...], tuple[int, ...]] | None:
    """Their layouts and addresses, after protecting them as `BorrowedTensor` does.

    None unless all are plain tensors in PyTorch's own memory on this GPU. One by one, they then get their errors.
    """
    torch: Any = sys.modules.get("torch")
    index = stream.device.index
    if stream.recording or not (kinds and hasattr(torch, "nn") and kinds <= {torch.Tensor, torch.nn.Parameter}):
        return None
    tensor = torch.Tensor
    try:
        addresses, shapes = tuple(map(tensor.data_ptr, given)), map(tensor.size, given)
        strides, phases = map(tensor.stride, given), map(operator.mod, addresses, repeat(PACK_BYTES))
        layouts = tuple(map(checked_layout, repeat(""), shapes, strides, repeat(True), map(_type_of, given), phases))
        own = all(map(torch.UntypedStorage.resizable, map(tensor.untyped_storage, given)))
    except (RuntimeError, TypeError, ValueError):
        return None
    here = given[0].is_cuda and set(map(tensor.get_device, given)) == {index}
    if not (own and here) or any(map(tensor.is_neg, given)):
        return None
    deque(map(tensor.record_stream, given, repeat(torch_stream_object(index, torch_stream(index)))), 0)
    return layouts, addresses
