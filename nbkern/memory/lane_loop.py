"""What a transfer lane does, compiled for the host so that it never needs the GIL.

Lanes share a job and claim its chunks one at a time, so a lane that wakes late or runs slowly just does less. A lane
reads the job only while it holds a chunk, and the job is not replaced until every chunk is reported done.

A job has inputs to upload, results to download, or both. With both, each chunk goes to the lane's scratch memory, and
through the lane's kernel. An upload may be gathered from pieces: a table of each one's start, end and host address.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A job is an array of int64, as is a lane. These are their fields.
UNCLAIMED, DONE = 0, 8  # on cache lines of their own
CHUNKS, CHUNK, SIZE, INPUTS, ARRAYS, SPAN, READY, CALLER_STREAM, HELPERS, ERROR, FRESH, PIECES = range(16, 28)
COPY_UP, COPY_DOWN, LAUNCH, RECORD, WAIT, STREAM_WAIT, MEMCPY, YIELD, POST, SLEEP, SEMAPHORE = range(28, 39)
RUNS, RUN_FIELDS, MOST_ARRAYS = SEMAPHORE + 8, 5, 16  # a `Run` for each array, the inputs first
JOB_FIELDS = RUNS + MOST_ARRAYS * RUN_FIELDS
STREAM, BUFFERS, EVENTS, TURNS, KERNEL, LANE_FIELDS = 0, 1, 3, 5, 7, 12

BUFFER_BYTES = 4 << 20

_WORD = ir.IntType(64)
_LINE = 64


def _on_words(count: int, emit: Callable[..., Any], result: Any = types.int64) -> Any:
    def definition(typingctx: Any, *given: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, packed: Sequence[Any]) -> Any:
            return emit(builder, *(builder.extract_value(packed[0], i) for i in range(count)))

        return result(types.StarArgUniTuple(types.int64, count)), codegen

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


def _emit_copy(builder: ir.IRBuilder, job: Any, target: Any, source: Any, size: Any, fresh: Any) -> Any:
    """A fresh page is in the cache once the system has cleared it, so there plain stores are quicker."""
    plain = builder.or_(builder.icmp_signed("<", size, _WORD(8 * _LINE)), builder.icmp_signed("!=", fresh, _WORD(0)))
    head = builder.select(plain, size, builder.and_(builder.neg(target), _WORD(_LINE - 1)))
    body = builder.and_(builder.sub(size, head), _WORD(-4 * _LINE))
    end, memcpy = builder.add(head, body), _WORD(MEMCPY)
    _emit_call(builder, job, memcpy, target, source, head)
    _emit_call(builder, job, memcpy, builder.add(target, end), builder.add(source, end), builder.sub(size, end))
    return _emit_lines(builder, builder.add(target, head), builder.add(source, head), body)


def _emit_five(builder: ir.IRBuilder, base: Any, first: Any) -> Any:
    return builder.load(builder.bitcast(_field(builder, base, first), ir.ArrayType(_WORD, 5).as_pointer()))


_five = _on_words(2, _emit_five, types.UniTuple(types.int64, 5))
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
_copy = _on_words(5, _emit_copy)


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
        # Each turn sends one chunk on its way, and takes the results of the one before out of the other buffer.
        taken, side, landing, landing_at, landed_in = 0, 0, 0, 0, 0
        while True:
            left = _add(job, UNCLAIMED, -1)
            if left <= 0 and not landing:
                break
            chunks, chunk, total, inputs, arrays = _five(job, CHUNKS)
            at = (chunks - left) * chunk
            count = total - at if left == 1 else chunk if left > 0 else 0
            # Small chunks move through the whole buffer: DMA runs at half speed on lines still in a core's cache.
            shift = _add(lane, TURNS + side, int(count > 0)) * _get(job, SPAN) & BUFFER_BYTES - 1
            buffer, event = _get(lane, BUFFERS + side) + shift, _get(lane, EVENTS + side)
            if count:
                if not taken:
                    _driver(job, STREAM_WAIT, stream, _get(job, READY), 0, 0)
                if inputs:
                    _driver(job, WAIT, event, 0, 0, 0)
                config, function, parameters, scratch, _ = _five(lane, KERNEL)
                for i in range(arrays):
                    host, device, unit, offset, staged = _five(job, RUNS + i * RUN_FIELDS)
                    host, device = host + at * unit, device + (scratch if 0 < inputs < arrays else at * unit)
                    pinned, size = buffer + offset if staged else host, count * unit
                    if i < inputs:
                        piece = _get(job, PIECES)
                        _copy(job, pinned, host, 0 if piece else size * staged, 0)
                        while piece and _get(piece, 0) < host + size:  # `host` is then an offset into the upload
                            start, end = max(_get(piece, 0), host), min(_get(piece, 1), host + size)
                            source = _get(piece, 2) + start - _get(piece, 0)
                            _copy(job, pinned + start - host, source, max(end - start, 0), 0)
                            piece += 3 * 8
                        _driver(job, COPY_UP, device, pinned, size, stream)
                    else:
                        if i == inputs > 0:
                            _driver(job, LAUNCH, config, function, parameters, 0)
                        _driver(job, COPY_DOWN, pinned, device, size, stream)
                _driver(job, RECORD, event, stream, 0, 0)
            if landing:
                _driver(job, WAIT, _get(lane, EVENTS + 1 - side), 0, 0, 0)
                for i in range(inputs, arrays):
                    host, _, unit, offset, staged = _five(job, RUNS + i * RUN_FIELDS)
                    _copy(job, host + landing_at * unit, landed_in + offset, landing * unit * staged, _get(job, FRESH))
            landing, landing_at, landed_in = count if inputs < arrays else 0, at, buffer
            taken, side = taken + (count > 0), 1 - side
        if taken:
            if _get(job, INPUTS) == _get(job, ARRAYS):  # the last chunks are still on their way
                _driver(job, STREAM_WAIT, _get(job, CALLER_STREAM), _get(lane, EVENTS + 1 - side), 0, 0)
            _add(job, DONE, taken)
        if not is_helper:
            while _get(job, DONE) < _get(job, CHUNKS):
                _libc(job, YIELD, 0, 0, 0, 0)
            return _get(job, ERROR)
