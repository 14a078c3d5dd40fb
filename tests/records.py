"""One record for each operation. test_operations.py and the compile checks run every record."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import nbkern as nk
from nbkern.dtypes import BY_NAME, computed_as
from nbkern.reference import convolution, vision
from nbkern.reference import operations as reference

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "uint8", "int32", "uint64")


@dataclass
class Sample:
    """Arguments: each tuple of integers stands for a random array of that shape."""

    args: tuple
    keywords: dict = field(default_factory=dict)

    def draw(self, record, dtype, seed=0):
        random = np.random.default_rng(seed)

        def fill(value):
            if not isinstance(value, tuple):
                return value
            if BY_NAME[dtype].kind in "iub":
                return random.integers(0 if record.positive else -100, 100, value).astype(dtype)
            values = 2 * random.standard_normal(value)
            return np.asarray(np.abs(values) + 0.1 if record.positive else values).astype(BY_NAME[dtype])

        return [fill(each) for each in self.args], {name: fill(each) for name, each in self.keywords.items()}


def sample(*args, **keywords):
    return Sample(args, keywords)


@dataclass
class Record:
    name: str
    samples: list  # The first has arrays of two or more axes, and drives the tests of layouts.
    dtypes: tuple = FLOATS
    bad: list = field(default_factory=list)  # (exception, words in its message, sample)
    positive: bool = False
    result_type: Callable = lambda dtype: dtype
    function: Callable = None
    reference: Callable = None
    compiled: int = None  # For kernels that are slow to compile: the samples that the checks take, in fewer types.

    def __post_init__(self):
        self.function = self.function or getattr(nk, self.name)
        module = next((each for each in (reference, vision, convolution) if hasattr(each, self.name)), None)
        self.reference = self.reference or getattr(module, self.name)


def unary(name, *more, **settings):
    return Record(name, [sample((6, 11)), sample((300,)), sample(()), *more], **settings)


def binary(name, *more, **settings):
    shapes = [((6, 11), (6, 11)), ((5, 1, 16), (3, 16)), ((4, 19), (4, 1)), ((3, 1), (1, 2)), ((50,), 3), (2, (9,))]
    mismatch = (ValueError, r"\(3, 4\).*\(5,\).*broadcast", sample((3, 4), (5,)))
    return Record(name, [*(sample(*each) for each in shapes), *more], bad=[mismatch], **settings)


@nk.fuse
def leaky(x):
    return x if x > 0 else 0.1 * x


@nk.fuse
def blend(a, b):
    return math.sqrt(2 / math.pi) * math.tanh(a) + b * b / 3 if a > b else 1 - 2 * a


def products(name, turn, *more):
    def shaped(a, b, **keywords):
        return sample(a, turn(b), **keywords)

    return Record(
        name,
        [
            shaped((6, 9), (9, 5)),
            shaped((35, 17), (17, 8), bias=(8,), activation="relu", alpha=0.5),
            shaped((2, 3, 9), (9, 8), bias=(8,), backend="tiled"),
            shaped((9,), (9, 4)),
            shaped((5, 9), (9,)),
            shaped((5, 9), (9, 4), bias=(5, 1), residual=(5, 4), activation="gelu"),
            shaped((5, 9), (9, 4), activation=leaky),
            *more,
        ],
        bad=[
            (ValueError, r"\(3, 4\)", shaped((3, 4), (5, 6))),
            (ValueError, r"bias has shape \(7,\)", shaped((3, 4), (4, 6), bias=(7,))),
            (ValueError, "residual has shape", shaped((3, 4), (4, 6), residual=(2, 3, 6))),
            (ValueError, "beta.*no out", shaped((3, 4), (4, 6), beta=1)),
            (ValueError, "precision is 'fast'", shaped((3, 4), (4, 6), precision="fast")),
            (ValueError, "backend is 'mkl'", shaped((3, 4), (4, 6), backend="mkl")),
            (ValueError, "activation is 'tanh'", shaped((3, 4), (4, 6), activation="tanh")),
            (TypeError, "activation is", shaped((3, 4), (4, 6), activation=["relu"])),
            (TypeError, "out_dtype is int8", shaped((3, 4), (4, 6), out_dtype="int8")),
            (TypeError, "alpha is an array", shaped((3, 4), (4, 6), alpha=(2,))),
        ],
        compiled=2,
    )


def _floating(dtype):
    return np.exp(np.ones(1, dtype)).dtype


def _summed(dtype):
    return np.sum(np.ones(1, dtype)).dtype if dtype.kind in "iub" else computed_as(dtype)


def total(name, **settings):
    samples = [
        sample((6, 5, 11), axis=1),
        sample((90,)),
        sample((), axis=None if name == "mean" else 0),
        sample((3, 4, 5), axis=[0, -1], keepdims=True),
    ]
    bad = [
        (ValueError, "axis is 2, which is out of range", sample((3, 4), axis=2)),
        (ValueError, "each axis at most once", sample((3, 4), axis=[1, -1])),
        (TypeError, "keepdims is <class", sample((3, 4), 0, np.float64)),
        (TypeError, "axis is 1.0", sample((3, 4), axis=1.0)),
    ]
    return Record(name, [*samples, sample((6, 16), axis=-1)], bad=bad, compiled=1, positive=name != "max", **settings)


def norm(name, *sides):
    bad = [
        (ValueError, r"weight has shape \(3,\)", sample((3, 4), (3,))),
        (ValueError, "eps is -1", sample((3, 4), eps=-1)),
        (ValueError, "at least one axis", sample(())),
    ]
    return Record(name, [sample((6, 11), *sides), sample((2, 3, 16), eps=0.5), sample((40, 7))], bad=bad, compiled=1)


def _labelled(function):
    def call(logits, **keywords):
        shape = logits.shape[:1] + logits.shape[2:]
        labels = np.arange(math.prod(shape)).reshape(shape) % logits.shape[1]
        return function(logits, labels.tolist() or labels, **keywords)

    return call


def loss(name, samples, wrap=lambda function: function, **settings):
    """A record for the loss, and one for its gradient."""
    ours, exact = wrap(getattr(nk, name)), wrap(getattr(reference, name))
    asked = {} if name == "mse_grad" else {"return_grad": True}

    def gradient_of(function):
        return lambda *args, out=None, **keywords: function(
            *args, **keywords, **asked, grad_scale=3, **({} if out is None else {"out": (None, out)})
        )[1]

    gradient = Record(name, samples, function=gradient_of(ours), reference=gradient_of(exact), compiled=2, **settings)
    itself = Record(name, samples, result_type=computed_as, function=ours, reference=exact, compiled=1)
    return [itself, gradient] if asked else [gradient]


def _striped(function):
    def call(logits, **keywords):
        targets = np.arange(logits.size).reshape(logits.shape) % 3 == 0
        return function(logits, targets.tolist() or targets, **keywords)

    return call


def _boxed(function):
    def call(x, *args, **keywords):
        boxes = [[image, 0.5, -0.5, 3.5, 2] for image in range(len(x))]
        return function(x, boxes or np.empty((0, 5)), *args, **keywords)

    return call


EXACT = (*FLOATS, *INTEGERS)
MOVED = ("float32", "bfloat16", "float64", "uint8", "bool", "float8_e4m3fn")

RECORDS = [
    binary("add", dtypes=(*EXACT, "bool")),
    binary("subtract", dtypes=EXACT),
    binary("multiply", dtypes=(*EXACT, "bool")),
    binary("divide", dtypes=(*FLOATS, "int8"), result_type=lambda t: np.dtype(float) if t.kind == "i" else t),
    binary("power", sample((9,), 2), sample((9,), 5), dtypes=(*FLOATS, "uint8", "int32"), positive=True),
    binary("relu_grad"),
    Record("axpy", [sample(3, (6, 11), (6, 11)), sample((), (40,), (2, 40))], dtypes=(*FLOATS, "int32")),
    unary("exp"),
    unary("log", positive=True, dtypes=(*FLOATS, "uint8", "int16", "int32"), result_type=_floating),
    unary("sqrt", positive=True),
    unary("relu", dtypes=(*FLOATS, "int8")),
    unary("sigmoid"),
    unary("silu"),
    unary("gelu", sample((90,), approximate="tanh"), bad=[(ValueError, "approximate", sample((3,), approximate="x"))]),
    Record(
        "bias_add",
        [
            sample((2, 5, 3, 7), (5,), activation="relu"),
            sample((3, 16), (16,), axis=-1),
            sample((4, 9), (4,), axis=0, activation="gelu"),
            sample((20, 3), (3,), activation=leaky),
            *(sample((4, 9), (9,), activation=name) for name in ("gelu_tanh", "silu")),
        ],
        bad=[
            (ValueError, r"bias has shape \(4,\)", sample((2, 3), (4,))),
            (ValueError, "axis is 2", sample((2, 3), (3,), axis=2)),
            (TypeError, "fuse function of one argument", sample((2, 3), (3,), activation=blend)),
        ],
    ),
    Record(
        "blend",
        [sample((6, 11), (6, 11)), sample((30,), 0.5)],
        function=blend,
        reference=lambda a, b: np.vectorize(blend.py_func, [float])(np.float64(a), np.float64(b)),
    ),
    Record(
        "cast",
        [sample((6, 11), "float32"), sample((), "float32")],
        dtypes=(*FLOATS, "uint8", "float8_e5m2"),
        bad=[(TypeError, "dtype is 'complex64'", sample((3,), "complex64"))],
        result_type=lambda dtype: np.dtype("float32"),
        reference=lambda x, dtype: x.astype(float),
    ),
    Record(
        "copy",
        [sample((6, 11)), sample((2, 3, 4, 5), channels_last=True), sample(())],
        dtypes=MOVED,
        bad=[(ValueError, "channels_last", sample((3, 4), channels_last=True))],
        reference=lambda x, **layout: x,
    ),
    Record(
        "concatenate",
        [sample((6, 11), (6, 4), axis=1), sample((2, 8), (0, 8), (3, 8)), sample((2, 3), (4,), axis=None)],
        dtypes=MOVED,
        bad=[
            (ValueError, r"arrays\[1\] has shape", sample((2, 3), (2, 4))),
            (ValueError, "axis is 1", sample((2,), axis=1)),
        ],
        function=lambda *arrays, **keywords: nk.concatenate(arrays, **keywords),
        reference=lambda *arrays, axis=0: np.concatenate(arrays, axis),
    ),
    total("sum", dtypes=(*FLOATS, "int8", "uint64", "bool"), result_type=_summed),
    total(
        "mean", dtypes=(*FLOATS, "uint8"), result_type=lambda t: np.dtype(float) if t.kind == "u" else computed_as(t)
    ),
    total("max", dtypes=(*FLOATS, "int8", "uint64")),
    Record(
        "softmax",
        [sample((6, 11)), sample((2, 5, 8), axis=1), sample(()), sample((40, 7))],
        bad=[(ValueError, "axis is -3", sample((3, 4), axis=-3)), (TypeError, "axis is None", sample((3,), axis=None))],
        compiled=1,
    ),
    norm("rms_norm", (11,)),
    norm("layer_norm", (11,), (11,)),
    *loss(
        "mse_grad",
        [sample((6, 11), (6, 11)), sample((5, 8), (8,)), sample((9,), 0.5)],
        bad=[(ValueError, r"target has shape \(3, 1\)", sample((3,), (3, 1)))],
    ),
    *loss(
        "cross_entropy",
        [sample((6, 5, 11), reduction="none"), sample((9, 16), ignore_index=2), sample((40, 7), reduction="none")],
        _labelled,
        bad=[
            (ValueError, "reduction is 'avg'", sample((3, 4), reduction="avg")),
            (TypeError, "ignore_index is None", sample((3, 4), ignore_index=None)),
        ],
    ),
    *loss(
        "contrastive_loss",
        [sample((6, 11)), sample((8, 8), reduction="mean"), sample((9, 9), reduction="sum"), sample((18, 18))],
        bad=[(ValueError, r"similarity has shape \(4, 3\)", sample((4, 3)))],
    ),
    *loss(
        "sigmoid_focal_loss",
        [
            sample((6, 11)),
            sample((90,), reduction="mean"),
            sample((5, 8), gamma=1.5, reduction="sum"),
            sample((70,), gamma=0, alpha=-1),
        ],
        _striped,
        bad=[(ValueError, "alpha is 2", sample((3,), alpha=2)), (ValueError, "gamma is -1", sample((3,), gamma=-1))],
    ),
    Record(
        "interpolate",
        [sample((2, 3, 4), [5, 3], mode="bilinear")],
        bad=[
            (ValueError, "size is None and scale_factor is None", sample((1, 3, 4))),
            (ValueError, "size is 2 and scale_factor is 2", sample((1, 3, 4), 2, 2)),
            (ValueError, r"size is \(2, 0\)", sample((1, 3, 4), [2, 0])),
            (ValueError, "scale_factor is 0.3", sample((1, 3, 4), scale_factor=0.3)),
            (ValueError, "scale_factor is nan", sample((1, 3, 4), scale_factor=math.nan)),
            (ValueError, "mode is 'area'", sample((1, 3, 4), 2, mode="area")),
            (ValueError, "antialias is True and mode is 'nearest'", sample((1, 3, 4), 2, antialias=True)),
            (ValueError, "align_corners is True", sample((1, 3, 4), 2, align_corners=True)),
        ],
        compiled=1,
    ),
    Record(
        "max_pool2d",
        [sample((2, 1, 4, 5), 3, 2, 1)],
        bad=[
            (ValueError, "kernel_size is 2 with dilation 3", sample((1, 3, 4), 2, dilation=3)),
            (ValueError, "padding is 2.*half", sample((1, 3, 4), 3, padding=2)),
            (TypeError, "kernel_size is None", sample((1, 3, 4), None)),
        ],
        compiled=1,
    ),
    Record(
        "normalize",
        [sample((2, 3, 2, 5), [1, 2, 3], [0.5, 2, 4])],
        bad=[
            (ValueError, r"mean has shape \(2,\)", sample((3, 2, 2), [1, 2], 1)),
            (ValueError, r"std has shape \(3, 1\)", sample((3, 2, 2), 1, (3, 1))),
            (ValueError, "std is .*not zero", sample((3, 2, 2), 1, [1, 0, 1])),
            (ValueError, "x has shape", sample((3, 2), 1, 1)),
        ],
        compiled=1,
    ),
    Record(
        "roi_align",
        [sample((2, 2, 3, 4), 2, sampling_ratio=2)],
        bad=[
            (ValueError, "output_size is 0", sample((1, 1, 3, 4), 0)),
            (ValueError, "spatial_scale is -1", sample((1, 1, 3, 4), 2, -1)),
            (TypeError, "sampling_ratio is 1.5", sample((1, 1, 3, 4), 2, 1, 1.5)),
        ],
        function=_boxed(nk.roi_align),
        reference=_boxed(vision.roi_align),
        compiled=1,
    ),
    Record(
        "conv2d",
        [
            sample((2, 3, 4, 3), (8, 3, 2, 3), (8,), padding=1),
            sample((3, 2, 2), (3, 1, 2, 1), groups=3, activation=leaky),
        ],
        bad=[
            (
                ValueError,
                r"weight has shape \(2, 4, 1, 1\).*3 channels.*\(2, 3, 1, 1\)",
                sample((3, 4, 4), (2, 4, 1, 1)),
            ),
            (ValueError, r"weight has shape \(2, 3, 1\)", sample((3, 4, 4), (2, 3, 1))),
            (ValueError, r"x has shape \(4, 4\)", sample((4, 4), (1, 1, 1, 1))),
            (ValueError, "groups is 2.*3 channels", sample((3, 4, 4), (2, 1, 1, 1), groups=2)),
            (ValueError, "groups is 3.*2 filters", sample((3, 4, 4), (2, 1, 1, 1), groups=3)),
            (ValueError, "groups is 0", sample((3, 4, 4), (2, 3, 1, 1), groups=0)),
            (TypeError, "groups is 1.0", sample((3, 4, 4), (2, 3, 1, 1), groups=1.0)),
            (ValueError, "stride is 0", sample((3, 4, 4), (2, 3, 1, 1), stride=0)),
            (ValueError, "padding is -1", sample((3, 4, 4), (2, 3, 1, 1), padding=-1)),
            (ValueError, "padding is 'full'", sample((3, 4, 4), (2, 3, 1, 1), padding="full")),
            (ValueError, "padding is 'same' and stride is 2", sample((3, 4, 4), (2, 3, 1, 1), None, 2, "same")),
            (ValueError, "kernel that fits.*padding 1", sample((3, 4, 4), (2, 3, 7, 1), padding=1)),
            (ValueError, "dilation is 2.*kernel that fits", sample((3, 4, 4), (2, 3, 3, 3), dilation=2)),
            (ValueError, r"bias has shape \(3,\)", sample((3, 4, 4), (2, 3, 1, 1), (3,))),
            (ValueError, "residual has shape", sample((3, 4, 4), (2, 3, 1, 1), residual=(3, 4, 4))),
            (ValueError, "activation is 'tanh'", sample((3, 4, 4), (2, 3, 1, 1), activation="tanh")),
            (ValueError, "precision is 'fast'", sample((3, 4, 4), (2, 3, 1, 1), precision="fast")),
        ],
        compiled=1,
    ),
    Record(
        "patch_embed",
        [sample((2, 3, 4, 6), (5, 3, 2, 2), (5,))],
        bad=[
            (ValueError, r"height and width \(4, 5\).*multiples", sample((3, 4, 5), (5, 3, 2, 2))),
            (ValueError, "the 1 channels of images", sample((1, 4, 4), (5, 3, 2, 2))),
        ],
        compiled=1,
    ),
    products(
        "matmul", lambda shape: shape, sample((2, 1, 4, 3), (3, 3, 5)), sample((7,), (7,)), sample((4,), (2, 4, 3))
    ),
    products("linear", lambda shape: shape[::-1]),
]
