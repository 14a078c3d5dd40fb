"""The strided walk, on seeded random layouts and on the ones that select each of its paths."""

import numpy as np
import pytest
from support import LAYOUTS, Placed

import nbkern as nk
from nbkern.memory.walk import nest


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(1, 60, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([1, 2, 3, 8, 17], random.integers(1, 4)))
    dtype = random.choice(["uint8", "float16", "float32", "int64"])
    a, b = (integers([n if random.random() < share else 1 for n in shape], dtype, seed + 99) for share in (1, 0.6))
    x, y, out = (Placed(values, random.choice(list(LAYOUTS))) for values in (a, b, 0 * a))
    nk.subtract(x.array, y.array, out=out.array)
    np.testing.assert_array_equal(out.array, a - b)
    out.assert_untouched(outside_only=True)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_every_head_and_tail(dtype):
    values = integers(100, dtype)
    source = nk.to_device(values)
    for start in range(17):
        for length in 1, 15, 16, 33 + start:
            target, want = nk.zeros(100, dtype), np.zeros_like(values)
            nk.copy(source[3 : 3 + length], out=target[start : start + length])
            want[start : start + length] = values[3 : 3 + length]
            np.testing.assert_array_equal(target, want)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((64, 72), (1, 0), "float32"),
        ((67, 33), (1, 0), "float16"),
        ((48, 80), (1, 0), "uint8"),
        ((40, 66), (1, 0), "float64"),
        ((2, 400, 3), (0, 2, 1), "uint8"),
        ((2, 3, 404), (0, 2, 1), "float32"),
        ((2, 361, 64), (0, 2, 1), "float32"),
        ((260, 60), (1, 0), "float32"),
        ((289, 61), (1, 0), "uint8"),
        ((130, 12), (1, 0), "float32"),
        ((12, 130), (1, 0), "float16"),
        ((9, 20, 24, 2), (3, 2, 1, 0), "float32"),
        ((34, 2, 32), (2, 1, 0), "float32"),
        ((2, 3, 2, 3, 2, 3, 2), (6, 4, 2, 0, 1, 3, 5), "float32"),
    ],
)
def test_permutes(shape, axes, dtype):
    values = integers(shape, dtype)
    out = Placed(0 * values.transpose(axes))
    nk.copy(nk.to_device(values).transpose(axes), out=out.array)
    np.testing.assert_array_equal(out.array, values.transpose(axes))
    out.assert_untouched(outside_only=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_mix_every_kind_of_operand(layout):
    combine = nk.fuse(
        lambda turned, plain, row, column, scalar, wide: turned + 2 * plain - row * column + scalar * wide
    )
    a, b, row, column = (integers(shape, "float32", i) for i, shape in enumerate([(36, 40), (36, 40), 40, (36, 1)]))
    wide, out = integers((36, 40), "float16", 9), Placed(0 * a, layout)
    turned, plain = Placed(a, "fortran").array, Placed(b, layout).array
    combine(turned, plain, row, column, 3, Placed(wide, "fortran").array, out=out.array)
    np.testing.assert_array_equal(out.array, a + 2 * b - row * column + 3 * wide)
    out.assert_untouched(outside_only=True)


def test_more_turned_inputs_than_shared_memory_holds():
    a, b = integers((2, 33, 35), "float64")
    got = nk.subtract(nk.to_device(a).T, nk.to_device(b).T, out=nk.empty((35, 33), "float64"))
    np.testing.assert_array_equal(got, (a - b).T)


def test_adding_the_transpose_in_place():
    values = integers((40, 40), "float32")
    x = nk.to_device(values)
    np.testing.assert_array_equal(nk.add(x, x.T, out=x), values + values.T)


@pytest.mark.parametrize("shape", [(1001,), (7, 150), (3, 5, 31), (41, 29)])
def test_launches_split(monkeypatch, shape):
    monkeypatch.setattr(nest, "MOST_ELEMENTS", 100)
    a, b = integers(shape, "int16"), integers(shape[-1], "int16", 1)
    np.testing.assert_array_equal(nk.fuse(lambda a, b, c: a - b + c)(nk.to_device(a)[::-1], b, 7), a[::-1] - b + 7)


@pytest.mark.huge
def test_more_than_four_billion_elements():
    rows, columns = 2**16 + 3, 2**16 + 1
    row, column = (np.arange(n).astype(np.uint8) for n in (columns, rows))
    table = nk.add(nk.to_device(row), nk.to_device(column)[:, None] * 3)
    table += 1
    turned = nk.copy(table.T)
    for i in 0, 32767, 32768, 65535, 65536:
        np.testing.assert_array_equal(table[i], row + column[i : i + 1] * 3 + 1)
        np.testing.assert_array_equal(turned[i], row[i : i + 1] + column * 3 + 1)
    np.testing.assert_array_equal(nk.to_host(table)[-2:], row + column[-2:, None] * 3 + 1)
    del table, turned
    nk.empty_cache()
