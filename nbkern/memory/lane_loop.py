"""What a transfer lane does, compiled for the host so that it never needs the GIL.

Lanes share a job and claim its chunks one at a time, so a lane that wakes late or runs slowly just does less. A lane
reads the job only while it holds a chunk, and the job is not replaced until every chunk is reported done.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A job is an array of int64, as is a lane. These are their fields.
UNCLAIMED, DONE = 0, 8  # on cache lines of their own
CHUNKS, CHUNK_BYTES, SIZE, HOST, DEVICE, UPLOAD, READY, CALLER_STREAM, HELPERS, ERROR, FRESH = range(16, 27)
COPY_UP, COPY_DOWN, RECORD, WAIT, STREAM_WAIT, MEMCPY, YIELD, POST, SLEEP, SEMAPHORE = range(27, 37)
JOB_FIELDS = SEMAPHORE + 8
STREAM, BUFFERS, EVENTS, TURNS = 0, 1, 3, 5

BUFFER_BYTES = 4 << 20

_WORD = ir.IntType(64)
_LINE = 64


def _on_words(count: int, emit: Callable[..., Any]) -> Any:
    def definition(typingctx: Any, *given: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, packed: Sequence[Any]) -> Any:
            return emit(builder, *(builder.extract_value(packed[0], i) for i in range(count)))

        return types.int64(types.StarArgUniTuple(types.int64, count)), codegen

    return intrinsic(definition)


def _field(builder: ir.IRBuilder, base: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(base, _WORD.as_pointer()), [index])


def _emit_call(builder: ir.IRBuilder, job: Any, index: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(ir.IntType(32), [_WORD] * len(arguments))
    function = builder.inttoptr(builder.load(_field(builder, job, index)), prototype.as_pointer())
    return builder.sext(builder.call(function, arguments), _WORD)


def _emit_checked_call(builder: ir.IRBuilder, job: Any, *rest: Any) -> Any:
    code = _emit_call(builder, job, *rest)
    with builder.if_then(builder.icmp_signed("!=", code, _WORD(0))):
        builder.cmpxchg(_field(builder, job, _WORD(ERROR)), _WORD(0), code, "seq_cst")
    return code


def _emit_lines(builder: ir.IRBuilder, target: Any, source: Any, size: Any) -> Any:
    """Copies four interleaved runs of whole cache lines past the cache. Four keep more misses in flight than one."""
    line, quarter = ir.VectorType(_WORD, _LINE // 8).as_pointer(), builder.udiv(size, _WORD(4))
    with cgutils.for_range_slice(builder, _WORD(0), quarter, _WORD(_LINE)) as (at, _):
        for part in range(4):
            offset = builder.add(at, builder.mul(quarter, _WORD(part)))
            value = builder.load(builder.inttoptr(builder.add(source, offset), line), align=1)
            store = builder.store(value, builder.inttoptr(builder.add(target, offset), line), align=_LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
    if builder.module.triple.startswith("x86"):  # where such stores are outside the ordinary memory order
        builder.call(
            builder.module.declare_intrinsic("llvm.x86.sse.sfence", fnty=ir.FunctionType(ir.VoidType(), [])), []
        )
    return size


_get = _on_words(
    2, lambda builder, base, index: builder.load_atomic(_field(builder, base, index), "acquire", 8, typ=_WORD)
)
_add = _on_words(
    3, lambda builder, base, index, n: builder.atomic_rmw("add", _field(builder, base, index), n, "seq_cst")
)
_set = _on_words(
    3, lambda builder, base, index, n: builder.atomic_rmw("xchg", _field(builder, base, index), n, "seq_cst")
)
# Calls the function in a field of the job. One with fewer than four parameters ignores the rest.
_libc, _driver = _on_words(6, _emit_call), _on_words(6, _emit_checked_call)
_copy_lines = _on_words(3, _emit_lines)


def run_lane(job: int, lane: int, is_helper: int) -> int:
    """A helper serves jobs for ever. The caller's lane starts the job, joins in and returns the driver's code."""
    semaphore, stream = job + 8 * SEMAPHORE, _get(lane, STREAM)
    if not is_helper:
        _set(job, UNCLAIMED, _get(job, CHUNKS))
        for _ in range(_get(job, HELPERS)):
            _libc(job, POST, semaphore, 0, 0, 0)
    while True:
        if is_helper:
            _libc(job, SLEEP, semaphore, 0, 0, 0)
        # Each turn starts the DMA of one chunk and does the host copy of one, on opposite buffers.
        taken, side, landing, landing_at, landed_in = 0, 0, 0, 0, 0
        while True:
            left = _add(job, UNCLAIMED, -1)
            if left <= 0 and not landing:
                break
            upload, chunk = _get(job, UPLOAD), _get(job, CHUNK_BYTES)
            at = (_get(job, CHUNKS) - left) * chunk
            size = _get(job, SIZE) - at if left == 1 else chunk if left > 0 else 0
            # Small chunks move through the whole buffer: DMA runs at half speed on lines still in a core's cache.
            buffer = _get(lane, BUFFERS + side) + (_add(lane, TURNS + side, int(size > 0)) * chunk & BUFFER_BYTES - 1)
            event = _get(lane, EVENTS + side)
            if size and not taken:
                _driver(job, STREAM_WAIT, stream, _get(job, READY), 0, 0)
            if upload:
                target, source, count, filled = buffer, _get(job, HOST) + at, size, event
            else:
                if size:
                    _driver(job, COPY_DOWN, buffer, _get(job, DEVICE) + at, size, stream)
                    _driver(job, RECORD, event, stream, 0, 0)
                target, source = _get(job, HOST) + landing_at, landed_in
                count, filled = landing, _get(lane, EVENTS + 1 - side)
                landing, landing_at, landed_in = size, at, buffer
            if count:
                _driver(job, WAIT, filled, 0, 0, 0)
                # A fresh page is in the cache once the system has cleared it, so there plain stores are quicker.
                head = -target & (_LINE - 1) if count >= 8 * _LINE and not _get(job, FRESH) else count
                body = (count - head) & -4 * _LINE
                _libc(job, MEMCPY, target, source, head, 0)
                _libc(job, MEMCPY, target + head + body, source + head + body, count - head - body, 0)
                _copy_lines(target + head, source + head, body)
            if upload:
                _driver(job, COPY_UP, _get(job, DEVICE) + at, buffer, size, stream)
                _driver(job, RECORD, event, stream, 0, 0)
            taken, side = taken + (size > 0), 1 - side
        if taken:
            if _get(job, UPLOAD):  # the last chunks are still on their way
                _driver(job, STREAM_WAIT, _get(job, CALLER_STREAM), _get(lane, EVENTS + 1 - side), 0, 0)
            _add(job, DONE, taken)
        if not is_helper:
            while _get(job, DONE) < _get(job, CHUNKS):
                _libc(job, YIELD, 0, 0, 0, 0)
            return _get(job, ERROR)
