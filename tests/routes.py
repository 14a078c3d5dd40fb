"""A small call of every operation on each of its routes, and the means of running one on arrays that lie anywhere."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytest
from records import RECORDS, blend
from support import bits, forget_plans, ternary, ternary_blocks

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.elementwise import concatenate as joining
from nbkern.elementwise import streaming
from nbkern.linalg import recipe
from nbkern.memory import lanes
from nbkern.memory.layout import layout_at
from nbkern.optim import lists
from nbkern.optim.engine import plan as tables
from nbkern.reduce.engine import geometry
from nbkern.reduce.engine import plan as folds
from nbkern.reference import convolution, operations, optimizers, vision
from nbkern.reference.accuracy import check
from nbkern.runtime.context import current
from nbkern.vision import images, normalize, preprocess, roi_align
from nbkern.vision.clip import panels, tiles
from nbkern.vision.conv import choice
from nbkern.vision.windows import plan as windows
from nbkern.vision.windows import tiling


def _normal(random, shape):
    return random.standard_normal(shape)


def positive(random, shape):
    return random.uniform(0.1, 1, shape)


def below(limit):
    return lambda random, shape: random.integers(limit, size=shape)


class Operand(NamedTuple):
    shape: tuple
    dtype: str | None = None
    order: tuple | None = None  # of the axes in memory
    values: Callable | None = None


def last(*shape):
    return Operand(shape, order=(0, 2, 3, 1))


def turned(*shape):
    return Operand(shape, order=(*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))


def _as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@dataclass(eq=False)
class Route:
    """A call's arguments, of which each tuple is an `Operand`, or the shape of one."""

    name: str
    args: tuple
    keywords: dict = field(default_factory=dict)
    function: Callable = None
    reference: Callable = None
    dtype: str = "bfloat16"
    values: Callable = _normal
    tolerance: float | None = None
    prepare: Callable = lambda: None  # for what cannot be made inside a graph
    limits: tuple = ()  # (module, name, value): thresholds that make this size count as large
    launches: str = ""  # kernels that show that the route was taken, on compute capability 9.0
    small: bool = False  # whether the simulator has time for it
    architecture: int = 0  # 90 is Hopper alone, and any other the oldest
    batched: bool = True  # whether items along the first axis of the first array are independent
    plain: bool = True  # whether it is one call on device arrays, which takes `out` and can be recorded
    recorded: bool = False  # whether test_operations.py has the same call

    def __post_init__(self):
        module = next((each for each in (operations, vision, convolution) if hasattr(each, self.operation)), None)
        self.function = self.function or getattr(nk, self.operation)
        self.reference = self.reference or getattr(module, self.operation)

    @property
    def operation(self):
        return self.name.partition(":")[0]

    @property
    def operands(self):
        given = [each for each in (*self.args, *self.keywords.values()) if isinstance(each, tuple)]
        return [each if isinstance(each, Operand) else Operand(each) for each in given]

    @property
    def items(self):
        return self.operands[0].shape[0]

    @property
    def runs_here(self):
        gpu = current().device
        return gpu.has_wgmma if self.architecture == 90 else gpu.assumed >= self.architecture

    def _filled(self, arrays):
        arrays = iter(arrays)
        args = [next(arrays) if isinstance(each, tuple) else each for each in self.args]
        return args, {name: next(arrays) if isinstance(each, tuple) else each for name, each in self.keywords.items()}

    def _reshaped(self, shape_for):
        args, keywords = self._filled(each._replace(shape=shape_for(each.shape)) for each in self.operands)
        return replace(self, args=tuple(args), keywords=keywords)

    def resized(self, lengths):
        """With a new length for every axis that has one of these."""
        return self._reshaped(lambda shape: tuple(lengths.get(n, n) for n in shape))

    def has_items(self, shape):
        return shape[:1] == (self.items,)

    def with_items(self, count):
        return self._reshaped(lambda shape: (count, *shape[1:]) if self.has_items(shape) else shape)

    def draw(self):
        """The arrays, on the host."""
        random, arrays = np.random.default_rng(0), []
        for shape, dtype, order, values in self.operands:
            array = np.asarray((values or self.values)(random, shape)).astype(BY_NAME[dtype or self.dtype])
            arrays.append(array.transpose(order).copy().transpose(np.argsort(order)) if order else array)
        return arrays

    def __call__(self, arrays, outs=None):
        """A list of the results."""
        args, keywords = self._filled(arrays)
        if outs:
            keywords["out"] = tuple(outs) if outs[1:] else outs[0]
        return _as_list(self.function(*args, **keywords))

    def expected(self, arrays):
        args, keywords = self._filled(arrays)
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in _as_list(self.reference(*args, **keywords))]

    def verify(self, got, want):
        for ours, exact in zip(got, want, strict=True):
            check(ours, exact, self.tolerance)

    @contextlib.contextmanager
    def taken(self):
        try:
            with pytest.MonkeyPatch.context() as patch:
                for limit in self.limits:
                    patch.setattr(*limit)
                forget_all_plans()
                self.prepare()
                yield
        finally:
            forget_all_plans()


def forget_all_plans():
    """And the tables and constants that they keep on the device."""
    forget_plans()
    for cached in (
        recipe._remembered, folds.plan, tables._shapes, tables._tables, images.Windowed._plan, windows.remembered_plan,
        roi_align._plan, normalize._constant, joining._plan,
    ):  # fmt: skip
        cached.cache_clear()
    lists._repeats.clear()


def uploaded(arrays):
    return [nk.to_device(each) for each in arrays]


def on_the_host(arrays):
    return [np.asarray(each) for each in arrays]


def same_bits(got, want):
    for ours, first in zip(got, want, strict=True):
        np.testing.assert_array_equal(bits(ours), bits(first))


def lying_in(block, offset, like):
    """A view of a device array's memory, with the shape, strides and type of an array that has no gaps."""
    address = block.address + offset
    return nk.Array(address, layout_at(address, like.shape, like.strides, like.dtype), block.owner)


def blank(like, before=0, after=0):
    """A block of bytes that are NaN in every float type, and an array in it with so many bytes on either side."""
    block = nk.to_device(np.full(before + like.nbytes + after, 0xFF, np.uint8))
    return block, lying_in(block, before, like)


def overlapping(values, result):
    """An array with these values, and one for such a result that starts where it does, or 16 bytes further on."""
    block, array = blank(values, after=result.nbytes + 16)
    return nk.to_device(values, out=array), lying_in(block, 16 * (values.nbytes > 16), result)


def with_nan(arrays):
    """In the middle of the first."""
    first = arrays[0].copy(order="K")
    first[tuple(length // 2 for length in first.shape)] = np.nan
    return [first, *arrays[1:]]


def takes_nan(route):
    return route.plain and route.operands[0].dtype != "uint8"


def each_route(wanted=lambda route: True, simulated=slice(None)):
    """Runs a test on each route that is wanted. The simulator has time for this slice of the small ones."""
    routes = list(filter(wanted, ROUTES))
    few = [each for each in routes if each.small][simulated]

    def decorate(scenario):
        @functools.wraps(scenario)
        def test(route, **others):
            if not route.runs_here:
                pytest.skip(f"needs compute capability {route.architecture / 10}")
            with route.taken():
                scenario(route=route, **others)

        params = [pytest.param(each, id=each.name, marks=() if each in few else pytest.mark.gpu) for each in routes]
        return pytest.mark.parametrize("route", params)(test)

    return decorate


_SETTINGS = set(inspect.signature(Route).parameters)


def call(name, *args, **keywords):
    """Keywords that are not a route's go to the operation."""
    settings = {key: keywords.pop(key) for key in _SETTINGS & set(keywords)}
    return Route(name, args, keywords, **settings)


def _from_records():
    """The losses and roi_align are written out below, with every array and every result."""
    for record in RECORDS:
        direct = record.function in (getattr(nk, record.name, None), blend) and record.name != "contrastive_loss"
        if direct or record.name == "concatenate":
            args, keywords = record.samples[0].args, record.samples[0].keywords
            yield Route(
                "fuse" if record.function is blend else record.name, args, keywords, record.function, record.reference,
                values=positive if record.positive else _normal, small=True, recorded=True,
            )  # fmt: skip


def _same(x, *rest):
    return x


def _listing(function):
    return lambda *arrays, **keywords: function(list(arrays), **keywords)


def _prefetched(x):
    return nk.concatenate(list(nk.prefetch([x[:2], x[2:]])))


def _on_host(function):
    return lambda *arrays, **keywords: function(*map(np.asarray, arrays), **keywords)


def _copies():
    lowered = (streaming, "STREAMED_BYTES", 1024), (lanes, "schedule", lambda size, fresh: (3, 1024))
    whole = {"small": True, "plain": False, "batched": False, "dtype": "float32"}
    yield call("copy: in tiles", turned(3, 40, 33), reference=_same, small=True)
    yield call("add: in tiles", turned(3, 72, 64), (3, 72, 64))
    yield call(
        "concatenate: in packs", *[(3, 8 * n) for n in (1, 3, 2, 5, 2)], axis=1, launches="join_parts",
        function=_listing(nk.concatenate), reference=_listing(np.concatenate),
    )  # fmt: skip
    yield call("to_device", (5, 7), "float32", reference=_same, small=True)
    yield call("to_host", turned(5, 7), reference=_same, **whole)
    yield call("prefetch", (5, 7), function=_prefetched, reference=_same, **whole)
    yield call("add: on the lanes", (13, 41), (13, 41), function=_on_host(nk.add), limits=lowered, **whole)
    yield call(
        "add: in chunks", (5, 41), turned(5, 41), function=_on_host(nk.add), **whole,
        limits=(*lowered, (streaming, "CHUNK_BYTES", (100, 400)), (streaming, "_SHARE_OF_FREE_MEMORY", 1 << 60)),
    )  # fmt: skip


def _reductions():
    def labels(count, classes):
        return Operand((count,), "int64", values=below(classes))

    streamed = ((geometry, "WAVES", 1000),)
    gradient, whole = {"return_grad": True}, {"batched": False, "small": True}
    yield call("argmax", (5, 13), axis=1, small=True)
    yield call("argmax: in parts", (3, 100_001), axis=1)
    yield call("sum: two axes", (3, 4, 5, 2), axis=[1, 3], values=positive, small=True)
    yield call("sum: across, in parts", (3, 3000, 24), axis=1, values=positive)
    yield call("softmax: ragged", (5, 4099), launches="fold_lines")
    yield call("softmax: streamed", (3, 40_001), limits=streamed)
    yield call("softmax: in parts", (3, 100_001))
    yield call("softmax: across", (3, 3000, 24), axis=1)
    yield call("rms_norm: aligned", (5, 4096), (4096,))
    yield call("layer_norm: ragged", (5, 4099), (4099,), (4099,))
    yield call("layer_norm: in parts", (3, 100_001), (100_001,), (100_001,))
    yield call("cross_entropy", (6, 11), labels(6, 11), grad_scale=1024, **gradient, **whole)
    yield call("cross_entropy: in parts", (3, 100_001), labels(3, 100_001), reduction="none", **gradient)
    yield call("contrastive_loss", (6, 11), reduction="mean", **gradient, **whole)
    yield call("mse_grad", (6, 11), (11,), **whole)
    yield call("mse_grad: in parts", (3, 50_001), (3, 50_001), batched=False)
    targets = Operand((6, 11), values=below(2))
    yield call("sigmoid_focal_loss", (6, 11), targets, **gradient, small=True)
    yield call("sigmoid_focal_loss: summed", (6, 11), targets, reduction="sum", **gradient, batched=False)


def _lists():
    def stepping(name, exact, **options):
        def step(*arrays):
            params = [nk.cast(each, "float32") for each in arrays[:2]]
            copies = [nk.empty(each.shape, "bfloat16") for each in params]
            getattr(nk, name)(params, **options, copies=copies).step(arrays[2:])
            return params + copies

        def definition(*arrays):
            return [exact(arrays[i], [arrays[i + 2]], **options) for i in (0, 1)] * 2

        settings = {"plain": False, "launches": "begin_step sweep_rows"}
        return call(name, (5, 7), (9001,), turned(5, 7), (9001,), function=step, reference=definition, **settings)

    def scaled(*arrays):
        return [operations.wide(each) / 2 for each in arrays]

    def nonfinite(*arrays):
        return not all(np.isfinite(operations.wide(each)).all() for each in arrays)

    mixed, norm = (turned(5, 7), Operand((9,), "float32")), _listing(operations.global_norm)
    for route in (
        call("any_nonfinite", *mixed, function=_listing(nk.any_nonfinite), reference=nonfinite, small=True),
        call("global_norm", *mixed, function=_listing(nk.global_norm), reference=norm),
        call("global_norm: many blocks", (50_001,), (3, 8192), function=_listing(nk.global_norm), reference=norm),
        call(
            "cast_many", *mixed, reference=scaled, small=True,
            function=_listing(functools.partial(nk.cast_many, dtype="float32", scale=0.5)),
        ),
        stepping("SGD", optimizers.sgd, lr=0.1, momentum=0.9),
        stepping("Adam", optimizers.adam, lr=0.1),
        stepping("AdamW", optimizers.adamw, lr=0.1),
    ):  # fmt: skip
        yield replace(route, batched=False)


def _products():
    a, b, weight, bias = (133, 200), (200, 72), (72, 200), (72,)
    cublas, tiled, ours = ({"backend": each} for each in ("cublas", "tiled", "nbkern"))
    hopper = {"architecture": 90, "launches": "hopper_gemm"}
    fp8 = {"dtype": "float8_e4m3fn", "architecture": 89}
    yield call("linear: cuBLAS, ReLU", a, weight, bias, activation="relu", **cublas)
    yield call("linear: cuBLAS, second pass", a, weight, bias, activation="gelu", residual=(133, 72), **cublas)
    yield call("matmul: cuBLAS, stand-ins", Operand(a, "float32"), b, **cublas)
    yield call("linear: cuBLAS, FP8", a, weight, alpha=Operand((), "float32"), **cublas, **fp8)
    yield call("matmul: batches as stand-ins", (2, 1, 4, 3), (3, 3, 5))
    yield call("matmul: tiled, large", (3, 900, 40), (40, 900), dtype="float32", launches="tiled_gemm", **tiled)
    yield call("matmul: tiled, parts of K", (3, 513), (513, 5), launches="merge_parts", **tiled)
    yield call("linear: one row", (1, 1030), (40, 1030), launches="few_rows", batched=False, **ours)
    yield call("linear: few rows", (9, 200), weight, bias, launches="few_rows", **ours)
    yield call("matmul: few rows, parts of K", (3, 9001), (9001, 40), launches="few_rows merge_parts", **ours)
    yield call("linear: Hopper", a, weight, bias, activation="gelu", **ours, **hopper)
    yield call("matmul: Hopper, stand-ins", (133, 75), (75, 37), **ours, **hopper)
    yield call(
        "matmul: Hopper, cluster", turned(312, 200), b, residual=(312, 72), config=nk.GemmConfig(128, 256, cluster=2),
        **hopper,
    )  # fmt: skip
    yield call("linear: Hopper, ping-pong", (17_001, 72), (136, 72), config=_PING_PONG, **hopper)
    in_parts = hopper | {"launches": "hopper_gemm merge_parts"}
    yield call("linear: Hopper, parts of K", (37, 8200), (72, 8200), **ours, **in_parts)
    yield call("linear: Hopper, FP8", a, weight, dtype="float8_e4m3fn", **ours, **hopper)
    yield call("matmul: Hopper, float32", a, b, dtype="float32", config=_IN_PIECES, **hopper)


_PING_PONG = nk.GemmConfig(64, 128, 64, stages=3, consumer_warps=8, ping_pong=True)
_IN_PIECES = nk.GemmConfig(64, 64, 64, stages=2, consumer_warps=4)


@functools.cache
def _ternary_pair(n, k):
    matrix = ternary(n, k)
    return nk.TernaryWeight.from_blocks(ternary_blocks(matrix), (n, k)), matrix


def _ternary():
    def product(name, rows, n, k, **keywords):
        def on(function, which):
            return lambda x, *args, **more: function(x, _ternary_pair(n, k)[which], *args, **more)

        ours, exact = on(nk.linear, 0), on(operations.linear, 1)
        keywords |= {"function": ours, "reference": exact, "prepare": functools.partial(_ternary_pair, n, k)}
        return call(f"linear: ternary, {name}", (rows, k), (n,), **keywords)

    def round_trip(w):
        blocks = nk.TernaryWeight.quantize(w).to_blocks("q2_0_g128")
        return nk.TernaryWeight.from_blocks(blocks, w.shape, "q2_0_g128").dequantize()

    few, many = {"launches": "ternary_rows"}, {"launches": "hopper_gemm"}
    yield product("few rows", 3, 19, 128, small=True, **few)
    yield product("ring", 1, 8500, 1024, batched=False, **few)
    yield product("16 rows, parts of K", 15, 40, 32_768, launches="ternary_rows merge_parts")
    yield product("portable", 3, 70, 384, backend="tiled", **few)
    yield product("many rows", 37, 200, 384, **many)
    yield product("float32", 37, 200, 384, dtype="float32", **many)
    yield product("expanded", 1025, 19, 128, dtype="float32", launches="expand_ternary")
    yield call(
        "TernaryWeight", (19, 256), function=round_trip, reference=_same, values=lambda random, shape: ternary(*shape),
        dtype="float32", plain=False, batched=False, launches="fit_ternary ternary_blocks expand_ternary",
    )  # fmt: skip


def _boxes(random, shape):
    corners = random.integers(-4, 40, (shape[0], 2)) / 4
    return np.column_stack([np.arange(shape[0]) % 2, corners, corners + random.integers(1, 60, corners.shape) / 4])


def _vision():
    def photographs(*shape):
        return Operand(shape, "uint8", values=below(256))

    in_tiles, direct = {"launches": "window_tiles"}, {"launches": "direct_windows"}
    busy, boxes = ((tiling, "BUSY_BLOCKS", 1e-6),), Operand((9, 5), "float32", values=_boxes)
    scaling = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
    yield call("interpolate: unrolled", (3, 5, 40, 40), [71, 72], mode="bicubic", **in_tiles)
    yield call("interpolate: staged", (3, 5, 40, 40), [71, 73], mode="bilinear", limits=busy, **in_tiles)
    yield call("interpolate: antialiased", last(5, 3, 90, 70), [11, 13], mode="bilinear", antialias=True, **in_tiles)
    yield call("interpolate: channels last", last(3, 24, 7, 9), [11, 13], mode="bilinear", **direct)
    yield call("interpolate: repeated", (3, 2, 5, 4), scale_factor=2, small=True)
    yield call("max_pool2d: lean", (3, 7, 56, 56), 3, 2, 1, limits=busy, **in_tiles)
    yield call("max_pool2d: by teams", last(3, 24, 29, 57), 28, **direct)
    yield call("avg_pool2d", (3, 2, 4, 5), 3, 2, 1, small=True)
    yield call("avg_pool2d: channels last", last(5, 24, 7, 9), 3, 2, 1, **direct)
    yield call("adaptive_avg_pool2d", (3, 2, 9, 11), [4, 5], **in_tiles)
    yield call("adaptive_avg_pool2d: whole planes", (3, 2, 5, 7), 1, small=True)
    yield call("normalize: statistics on the device", last(2, 3, 4, 5), (3,), Operand((3,), values=positive))
    yield call("preprocess", photographs(2, 7, 9, 3), 4, crop=3, **scaling, small=True)
    yield call(
        "preprocess: a list", photographs(7, 9, 3), photographs(12, 5, 3), size=[4, 3], **scaling, batched=False,
        function=_listing(nk.preprocess), reference=_listing(vision.preprocess), small=True,
        launches="listed_window_tiles",
    )  # fmt: skip
    yield call(
        "preprocess: on the lanes", photographs(7, 9, 8, 3), 4, function=_on_host(nk.preprocess), plain=False,
        batched=False, limits=((preprocess, "STREAMED_BYTES", 0), (lanes, "schedule", lambda size, fresh: (2, 512))),
    )  # fmt: skip
    yield call("roi_align", (2, 3, 11, 13), boxes, 2, batched=False, small=True, launches="align_regions")
    yield call("roi_align: by teams", (2, 70, 11, 13), Operand((99, 5), "float32", values=_boxes), 7, batched=False)
    yield call("roi_align: channels last", last(2, 24, 11, 13), boxes, 3, sampling_ratio=2, batched=False)


def _convolutions():
    x, weight, implicit = last(5, 32, 9, 11), last(40, 32, 3, 3), {"launches": "hopper_gemm"}
    fused = {"padding": 1, "activation": "relu", "residual": last(5, 40, 9, 11)}
    yield call("conv2d: depthwise", x, (32, 1, 3, 3), (32,), padding=1, groups=32, launches="direct_convolution")
    yield call("conv2d: small groups", x, last(32, 8, 3, 3), (32,), padding=1, groups=4, launches="small_groups")
    yield call("conv2d: unfolded", (5, 6, 7, 9), (12, 6, 3, 3), (12,), padding=1, dtype="float32", launches="unfold")
    yield call(
        "conv2d: in parts", (2, 9, 3, 3), last(8, 9, 2, 2), dtype="float64", launches="unfold", small=True,
        limits=((choice, "MOST_RESULTS", 40),),
    )  # fmt: skip
    yield call("conv2d: one by one", x, (40, 32, 1, 1), (40,))
    yield call("conv2d: implicit", x, weight, (40,), **fused, **implicit)
    yield call("conv2d: implicit, stand-ins", (5, 37, 9, 11), (40, 37, 3, 3), stride=2, **implicit)
    yield call("conv2d: TF32", x, weight, precision="tf32", dtype="float32", tolerance=6e-4, **implicit)
    yield call(
        "conv2d: float32", x, weight, padding=1, dtype="float32", limits=((choice, "LEAST_SPLIT_WORK", 0),),
        launches="split_float32 hopper_gemm",
    )  # fmt: skip
    yield call("conv2d: first layer", last(5, 3, 30, 34), last(64, 3, 7, 7), None, 2, 3, launches="few_channels")
    yield call("patch_embed: by rows", (5, 3, 32, 48), (40, 3, 16, 16), (40,), **implicit)


def _embeddings(random, shape):
    """Each draw is like the others, as the two of a pair are. Otherwise the scale's gradient would cancel."""
    near = np.random.default_rng(1).standard_normal(shape) + random.standard_normal(shape) / 2
    return near / np.linalg.norm(near, axis=1, keepdims=True)


def _clip():
    pairs = {"return_grad": True, "values": _embeddings, "batched": False}
    cut = (panels, "SIDE", 256), (tiles, "FORWARD_SIDE", 256)
    yield call("clip_loss", (5, 3), (5, 3), 5.0, dtype="float32", **pairs)
    yield call("clip_loss: panels", (300, 20), (300, 20), 5.0, dtype="float32", limits=cut, **pairs)
    yield call("clip_loss: tiles", (300, 20), (300, 20), 5.0, limits=cut, launches="hopper_gemm", **pairs)


_FAMILIES = _from_records, _copies, _reductions, _lists, _products, _ternary, _vision, _convolutions, _clip
ROUTES = [route for family in _FAMILIES for route in family()]
NAMED = {route.name: route for route in ROUTES}
