"""`concatenate`, with parts of every layout, in one launch or several."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed

import nbkern as nk


@pytest.mark.parametrize("seed", range(12 if SIMULATED else 40))
def test_any_parts_into_any_out(seed):
    random = np.random.default_rng(seed)
    dtype, most = random.choice(["u1", "f2", "f4", "f8"]), 4 if SIMULATED else 12
    shape = random.integers(1, most, random.integers(1, 4)) * random.choice([1, 1, 2 if SIMULATED else 8])
    axis, layouts = random.integers(len(shape)), list(LAYOUTS) if seed % 2 else ["plain"]
    lengths = random.integers(0, 4, [2, 3, 5, 35][seed // 2 % 4]) * (1 if SIMULATED else random.choice([1, 16]))
    parts = [random.integers(0, 200, (*shape[:axis], n, *shape[axis + 1 :])).astype(dtype) for n in lengths]
    placed, want = [Placed(part, random.choice(layouts)).array for part in parts], np.concatenate(parts, axis)
    np.testing.assert_array_equal(nk.to_host(nk.concatenate(placed, axis)), want)
    out = Placed(np.zeros_like(want), random.choice(list(LAYOUTS)))
    assert nk.concatenate(placed, axis, out=out.array) is out.array
    np.testing.assert_array_equal(nk.to_host(out.array), want)
    out.assert_untouched(outside_only=True)


def test_a_repeated_call_reads_the_new_arrays():
    for start in 0, 10:
        parts = [nk.to_device(np.arange(start + i, start + i + 4, dtype="f4")) for i in (0, 4)]
        assert nk.to_host(nk.concatenate(parts)).tolist() == list(range(start, start + 8))


@pytest.mark.parametrize(
    ("arrays", "axis", "error", "message"),
    [
        (lambda x: [x, None], 0, TypeError, r"arrays\[1\] is None"),
        (lambda x: [x, x], True, TypeError, "axis is True"),
        (lambda x: [x, x], [0], TypeError, "axis is"),
        (lambda x: [x, x], 2, ValueError, "axis is 2"),
        (lambda x: [x, x.T], 0, ValueError, r"arrays\[1\] has shape \(3, 2\)"),
    ],
)
def test_bad_arguments(arrays, axis, error, message):
    x = nk.zeros((2, 3))
    nk.concatenate([x, x], 1)
    with pytest.raises(error, match=f"concatenate: {message}"):
        nk.concatenate(arrays(x), axis)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "axis"), [((700_001, 500_003), 0), ((3, 5, 1), 1), ((64, 8), 1)])
def test_large_parts(lengths, axis):
    random = np.random.default_rng(0)
    parts = [random.integers(0, 2000, (n, 3) if axis == 0 else (300_001, n)).astype("f2") for n in lengths]
    for order in "CF":
        got = nk.concatenate([nk.to_device(np.asarray(part, order=order)) for part in parts], axis)
        np.testing.assert_array_equal(nk.to_host(got), np.concatenate(parts, axis))
