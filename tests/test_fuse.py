"""Users' scalar functions."""

import math
import sys
from math import erf
from types import ModuleType

import numpy as np
import pytest
from numba import cuda

import nbkern as nk
from nbkern.reference.accuracy import check

SCALE = np.float64(0.25)
TABLE = (0.5, 1.5, 2.5)
settings = ModuleType("settings")
settings.offset = 3


def helper(x, *, width=2.0):
    return math.exp(-x * x / width) * SCALE


@cuda.jit(device=True)
def device_helper(x):
    return x / 3


@nk.fuse
def fused_helper(x):
    return x**2 + 1


def looping(x):
    total = 0
    for i in range(3):
        total += TABLE[i] * x + i
    while abs(total) > 1:
        total /= 2
    return total


def sum_of_powers():
    total = 0
    for k in range(1, 4):
        total += 2**-k + pow(4, -k) + k**2 + 10 ** (k + 18) / 1e21
    return total


FORMULAS = {
    "literals": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))) + 1 / (x * x + 2) - x**3 + 2**x,
    "branches": lambda x: 0 if x < -1 else 1.5 if x > 1 else x,
    "helpers": lambda x: helper(x) + helper(x / 2, width=3),
    "loops": looping,
    "module": lambda x: x + settings.offset,
    "builtins": lambda x: max(x, 0, -x / 2) + min(abs(x), 1) + float(x) + pow(x, 2) + round(x),
    "signs": lambda x: ((x > 0) - (x < 0) + (not x) + ((x > 1) + (x > 2))) * x,
    "floors": lambda x: math.floor(x) + math.ceil(x) + x // 2 + x % 2 + math.trunc(x) + math.fmod(x, 2),
    "numpy": lambda x: np.exp(np.minimum(x, 1)) * np.float32(0.5) + np.clip(x, -1, 1) + np.where(x > 0, x, 2) * np.pi,
    "math": lambda x: (
        math.log1p(abs(x)) + math.atan2(x, 2) + math.hypot(x, 1) + math.pow(2, x) + math.lgamma(x * x + 1)
    ),
    "plain powers": lambda x: x * sum_of_powers(),
    "constant": lambda x: 7,
}
X = np.linspace(-3, 3, 49)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_formulas(name, dtype):
    got = nk.fuse(FORMULAS[name])(X.astype(dtype))
    assert got.dtype == dtype
    check(got, np.array([FORMULAS[name](x) for x in X.tolist()], float))


def test_calls_device_and_fuse_functions():
    check(nk.fuse(lambda x: device_helper(x) + fused_helper(x))(X), X / 3 + X**2 + 1)


def test_float32_is_computed_in_float32():
    assert nk.fuse(lambda x: (x + 1e-10) - x)(np.float32([1]))[0] == 0
    assert nk.fuse(lambda x: (x + 1e-10) - x)(np.float64([1]))[0] > 0


def test_math_does_not_raise_and_keeps_nan():
    edge = nk.fuse(lambda x: (math.log(x), math.exp(1000 * x), math.sqrt(x), 1 / x, max(0, x), min(x, 0)))
    inf, nan = np.inf, np.nan
    want = [[-inf, 0, nan, nan], [1, inf, 0, nan], [0, 1, nan, nan], [inf, 1, -1, nan], [0, 1, 0, nan], [0, 0, -1, nan]]
    np.testing.assert_array_equal(edge(np.float32([0, 1, -1, nan])), want)


def test_several_results():
    split = nk.fuse(lambda a, b: (a + b, a > b))
    a, b = nk.to_device(np.float16([[1], [5]])), np.float16([2, 3])
    total, greater = split(a, b)
    np.testing.assert_array_equal(np.asarray(total), np.float16([[3, 4], [7, 8]]), strict=True)
    np.testing.assert_array_equal(np.asarray(greater), [[False, False], [True, True]], strict=True)
    host = np.zeros((2, 2), bool)
    assert split(a, b, out=(None, host))[1] is host
    assert host[1].all()
    with pytest.raises(TypeError, match="out is a Array; it takes a tuple of 2"):
        split(a, b, out=total)


def test_results_may_replace_inputs_but_not_each_other():
    swap = nk.fuse(lambda a, b: (b, a))
    a, b = nk.to_device(np.float32([1, 2])), nk.to_device(np.float32([3, 4]))
    swap(a, b, out=(a, b))
    np.testing.assert_array_equal([a, b], [[3, 4], [1, 2]])
    with pytest.raises(ValueError, match="arrays in out overlap"):
        swap(a, b, out=(a, a))


def test_integers_follow_numpy():
    a, b = np.uint8([200, 3, 0]), np.uint8([100, 2, 0])
    for formula in (
        lambda a, b: (a + b) // 2,
        lambda a, b: a / 255,
        lambda a, b: (a << 1 | b) & ~a,
        lambda a, b: a < 300,
        lambda a, b: np.int32(a) * 1000,
        lambda a, b: a**b,
    ):
        np.testing.assert_array_equal(nk.fuse(formula)(a, b), formula(a, b), strict=True)
    with pytest.raises(TypeError, match="the integer 300 is out of range for uint8"):
        nk.fuse(lambda a: a * 300)(a)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(dtype):
    a = np.array([1e10, 1e9, -3e8, 1, -1, 6, 5, np.inf, np.nan], dtype)
    b = np.array([7, 0.3, 6.283, np.inf, np.inf, -3, 0, 2, 1], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(nk.fuse(lambda a, b: (a // b, a % b))(a, b), np.divmod(a, b))


def test_integers_never_wrap_unasked():
    x = np.uint8([5, 200])
    with pytest.raises(TypeError, match="the integer -1 is out of range for uint8"):
        nk.fuse(lambda x: max(x, -1))(x)
    with pytest.raises(TypeError, match="the integer 300 is out of range for uint8"):
        nk.fuse(lambda x: np.clip(x, 0, 300))(x)
    with pytest.raises(ValueError, match="n is 300; with uint8"):
        nk.fuse(lambda x, n: (x + n) / 2)(x, 300)
    np.testing.assert_array_equal(nk.fuse(lambda x, n: (x + n) / 2)(x, np.int64(300)), [152.5, 250])
    assert nk.fuse(lambda x: x > -1)(np.uint64([0, 2**64 - 1])).all()
    assert nk.fuse(lambda x: math.floor(x))(np.int64([2**60 + 1])) == 2**60 + 1


def test_masks_invert():
    x, mask = np.float32([-2, 1, 3]), np.array([True, False, True])
    np.testing.assert_array_equal(nk.fuse(lambda x, m: np.where(~((x > 0) & m), x, 0) + ~m)(x, mask), [-2, 2, 0])


def test_an_index_out_of_range_spoils_only_its_element():
    x = np.float32([0, 7, 2, 1] * 20)
    np.testing.assert_array_equal(nk.fuse(lambda x: TABLE[int(x)])(x), [0.5, np.nan, 2.5, 1.5] * 20)


def test_every_result_broadcasts_to_a_larger_out():
    first, _ = nk.fuse(lambda x: (x + 1, x * 2))(nk.to_device(np.float32([1, 2])), out=(None, nk.empty((3, 2))))
    np.testing.assert_array_equal(first, [[2, 3]] * 3)


def test_masks_counts_defaults_and_keywords():
    @nk.fuse
    def grow(x, mask, times=2, rate=1.5):
        """Documented."""
        for _ in range(times):
            x *= rate if mask else 1
        return x

    x, mask = np.float32([1, 2]), np.array([True, False])
    np.testing.assert_array_equal(grow(x, mask), np.float32([2.25, 2]), strict=True)
    np.testing.assert_array_equal(grow(x, mask, rate=2, times=3), [8, 2])
    assert (grow.__name__, grow.__doc__) == ("grow", "Documented.")
    with pytest.raises(TypeError, match="grow.*missing a required argument: 'mask'"):
        grow(x)


def test_closures_with_the_same_code_stay_apart():
    def scaled(factor):
        return nk.fuse(lambda x: x * factor)

    assert [scaled(factor)(np.float32(1)) for factor in (2, 3, 2.5)] == [2, 3, 2.5]


def test_a_function_without_source():
    assert nk.fuse(eval("lambda x: x + 1"))(np.float32(1)) == 2


def uses_a_string(x):
    y = x + 1
    return y + "one"


def uses_a_missing_name(x):
    return x * undefined  # noqa: F821


def calls_a_broken_helper(x):
    return uses_a_string(x) * 2


def forgets_to_return(x):
    if x > 0:
        return x


def asserts(x):
    assert x > 0
    return x


def calls_an_operation(x):
    y = x + 1
    return nk.gelu(y)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_are_not_evaluated():
    @nk.fuse
    def scaled(x: OnlyForCheckers, by: OnlyForCheckers = 2) -> OnlyForCheckers:  # noqa: F821
        return x * by

    assert scaled(np.float32([3])).tolist() == [6]


BROKEN = [
    (calls_an_operation, "return nk.gelu(y)"),
    (asserts, "assert x > 0"),
    (uses_a_string, 'return y + "one"'),
    (uses_a_missing_name, "return x * undefined"),
    (calls_a_broken_helper, 'return y + "one"'),
    (forgets_to_return, "def forgets_to_return"),
]


@pytest.mark.parametrize(("function", "line"), BROKEN)
def test_errors_show_the_line(function, line):
    out = np.zeros(2, "f4")
    with pytest.raises(TypeError, match=function.__name__) as caught:
        nk.fuse(function)(np.ones(2, "f4"), out=out)
    assert line in str(caught.value)
    assert len(str(caught.value).splitlines()) == 3
    assert not out.any()


@pytest.mark.parametrize("function", [math.sin, lambda: 1, lambda *x: 1, lambda x, out: x])
def test_refused_functions(function):
    with pytest.raises(TypeError, match="fuse: "):
        nk.fuse(function)
