"""Products, on each backend."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import Placed, normal

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.linalg import stacks, stand_ins
from nbkern.linalg.recipe import Recipe
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.context import current

each_backend = pytest.mark.parametrize("backend", ["tiled"] if SIMULATED else ["cublas", "tiled", "nbkern"])


@each_backend
@pytest.mark.parametrize("dtype", ["float32"] if SIMULATED else ["float32", "bfloat16"])
@pytest.mark.parametrize("m", [*range(1, 18), 33, 257])
def test_edge_tiles(backend, dtype, m):
    sides = [(n, k) for n in (1, 40) for k in (1, 17, 128)]
    # The simulator is slow, so there each M takes one of the cases.
    for n, k in [sides[m % 5]] if SIMULATED else sides:
        a, b = (np.round(4 * each) for each in normal((m, k), (k, n)))
        want, a, b = a @ b, a.astype(BY_NAME[dtype]), b.astype(BY_NAME[dtype])
        out = Placed(np.full((m, n), np.nan, "f4"))
        np.testing.assert_array_equal(nk.matmul(a, b, out_dtype="float32", backend=backend, out=out.array), want)
        out.assert_untouched(outside_only=True)


@pytest.mark.parametrize("sides", [(129, 130, 3), (3, 5, 530), *([] if SIMULATED else [(1537, 1539, 45)])])
def test_each_portable_tile_and_parts_of_k(sides):
    m, n, k = sides
    a, b, bias = normal((m, k), (k, n), n)
    check(nk.matmul(a, b, bias=bias, backend="tiled"), reference.matmul(a, b, bias=bias))


@each_backend
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("layouts", ["plain fortran plain", "fortran plain fortran", "window offset window"])
def test_alpha_and_beta(backend, dtype, layouts):
    values = normal((5, 7), (7, 6), (5, 6), dtype=dtype)
    a, b, out = map(Placed, values, layouts.split())
    nk.matmul(a.array, b.array, alpha=-2, beta=0.5, backend=backend, out=out.array)
    check(out.array, reference.matmul(*values[:2], alpha=-2, beta=0.5, out=values[2]))
    out.assert_untouched(outside_only=True)


@pytest.mark.parametrize("layout", ["plain", "every other"])
@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_beta_reads_out_wherever_it_is(layout, on_device, activation):
    a, b, old = normal((4, 3), (3, 5), (4, 5))
    out = Placed(old, layout, on_device).array
    nk.matmul(a, b, beta=2, activation=activation, out=out)
    check(out, reference.matmul(a, b, beta=2, activation=activation, out=old))


@each_backend
@pytest.mark.parametrize("layouts", ["plain plain", "window offset", "plain fortran"])
def test_residual(backend, layouts):
    a, b, bias, values = normal((18, 8), (8, 24), 24, (18, 24), dtype="float16")
    residual, out = map(Placed, [values] * 2, layouts.split())
    for added in residual.array, out.array:
        out.array[...] = values
        nk.matmul(a, b, alpha=2, bias=bias, residual=added, activation="relu", backend=backend, out=out.array)
        check(out.array, reference.matmul(a, b, alpha=2, bias=bias, residual=values, activation="relu"))
    residual.assert_untouched()


def test_out_as_operand_and_residual():
    (a,) = normal((6, 6))
    x = nk.to_device(a)
    check(nk.matmul(x, x.T, beta=1, out=x), reference.matmul(a, a.T, beta=1, out=a))
    x = nk.to_device(a)
    check(nk.matmul(x, x, residual=x, bias=x[0], out=x), reference.matmul(a, a, residual=a, bias=a[0]))


@each_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_from_16_bit_operands(backend, dtype):
    a, b, bias = normal((9, 24), (24, 8), 8, dtype=dtype)
    got = nk.matmul(a, b, bias=bias, out_dtype="float32", backend=backend)
    assert got.dtype == np.float32
    check(got, reference.matmul(a, b, bias=bias))


@pytest.mark.parametrize(
    ("first", "second", "out_dtype", "want"),
    [
        ("float32", "bfloat16", None, "float32"),
        ("float16", "bfloat16", None, "float32"),
        ("uint8", "float32", None, "float32"),
        ("float32", "float64", None, "float64"),
        ("float32", "float32", "float16", "float16"),
        ("float16", "float16", "float64", "float64"),
    ],
)
def test_mixed_types(first, second, out_dtype, want):
    a, b = np.abs(normal((3, 9))[0] * 9).astype(BY_NAME[first]), normal((4, 9), dtype=second)[0]
    got = nk.linear(a, b, out_dtype=out_dtype)
    assert got.dtype == want
    check(got, reference.linear(a, b))


def test_a_wide_bias_is_not_rounded_first():
    got = nk.linear(np.float16([[-250]]), np.float16([[250]]), np.float32([70000]))
    np.testing.assert_array_equal(got, np.float16([[7500]]), strict=True)


@each_backend
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "axes"),
    [
        ((3, 4, 5), (3, 5, 2), (0, 1, 2)),
        ((4, 5), (3, 5, 2), (0, 1)),
        ((4, 3, 5), (5, 2), (1, 0, 2)),
        ((2, 4, 3, 5), (2, 3, 5, 2), (0, 2, 1, 3)),
        ((2, 5, 4), (1, 5, 1), (0, 2, 1)),
        ((3, 1, 5), (1, 1, 5, 2), (0, 1, 2)),
    ],
)
def test_batches(backend, a_shape, b_shape, axes):
    a, b = normal(a_shape, b_shape)
    want = reference.matmul(a.transpose(axes), b)
    for layout in "plain", "fortran":
        out = nk.matmul(a.transpose(axes), b, backend=backend, out=Placed(np.zeros(want.shape, "f4"), layout).array)
        check(out, want)


@pytest.mark.parametrize("bytes_for_a_launch", [1, 1 << 30])
@pytest.mark.parametrize("mask_rows", [1, 5])
def test_masks_over_two_batch_axes_are_not_spread_out(monkeypatch, bytes_for_a_launch, mask_rows):
    sizes, allocate = [], stand_ins.allocate
    monkeypatch.setattr(stacks, "_BYTES_FOR_A_LAUNCH", bytes_for_a_launch)
    monkeypatch.setattr(stand_ins, "allocate", lambda layout: sizes.append(layout.high) or allocate(layout))
    Recipe.gemm.cache_clear()
    a, b, mask = normal((2, 3, 5, 4), (2, 3, 4, 7), (2, 1, mask_rows, 7))
    check(nk.matmul(a, b, residual=mask), reference.matmul(a, b, residual=mask))
    assert sizes == ([] if bytes_for_a_launch == 1 else [3 * mask.nbytes])


def test_the_short_batch_axis_is_cut(monkeypatch):
    monkeypatch.setattr(stacks, "_BYTES_FOR_A_LAUNCH", 1000)
    monkeypatch.setattr(stand_ins, "allocate", None)
    Recipe.gemm.cache_clear()
    a, b = normal((7, 1, 1, 8), (1, 2, 8, 9))
    check(nk.matmul(a, b), reference.matmul(a, b))


def test_a_batch_with_more_matrices_than_a_grid_has_blocks(monkeypatch):
    a, b, bias = map(nk.to_device, normal((9, 1, 3), (9, 3, 2), (9, 1, 2)))
    Recipe.gemm.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(current().device, "most_blocks", 8)
        got = nk.matmul(a, b, bias=bias, backend="tiled")
    Recipe.gemm.cache_clear()
    check(got, reference.matmul(a, b, bias=bias))


def test_an_empty_sum_leaves_the_other_terms():
    got = nk.matmul(np.ones((2, 0), "f4"), np.ones((0, 3), "f4"), bias=np.float32([1, -2, 3]), activation="relu")
    np.testing.assert_array_equal(got, np.float32([[1, 0, 3]] * 2), strict=True)
    np.testing.assert_array_equal(nk.matmul(np.ones(0), np.ones(0)), 0)


def test_alpha_on_the_device():
    a, b = normal((3, 4), (4, 5))
    check(nk.matmul(a, b, alpha=nk.to_device(np.float32([0.25]))), reference.matmul(a, b, alpha=0.25))


@each_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    "sides", [(3, 5, 4), *([] if SIMULATED else [(1, 512, 512), (64, 64, 8192), (1024, 1024, 256)])]
)
def test_relu_keeps_nan(backend, dtype, sides):
    m, n, k = sides
    x, weight, bias = normal((m, k), (n, k), n, dtype=dtype)
    weight[1, 2] = np.nan
    for each in bias, None:
        check(
            nk.linear(x, weight, each, activation="relu", backend=backend),
            reference.linear(x, weight, each, activation="relu"),
        )


@each_backend
def test_exponent_range(backend):
    a, b = normal((8, 16), (16, 8)) if SIMULATED else normal((512, 512), (512, 512))
    a[0], b[:, 0], a[3, 5] = 0, 0, np.inf
    a[0, :2], b[1, 0] = (1, 1e-12), 1e12
    got = nk.matmul(a, b, backend=backend)
    assert got[0, 0] == pytest.approx(1)
    check(got, reference.matmul(a, b))


def test_refused_operands():
    with pytest.raises(TypeError, match="matmul: a has type int64 and b int64; it takes floats"):
        nk.matmul([[1]], [[2]])
    with pytest.raises(ValueError, match="at least one axis"):
        nk.matmul(2.0, np.ones(3))
    with pytest.raises(ValueError, match="batch axes"):
        nk.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3)))


@pytest.mark.gpu
@each_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("sides", [(1024, 768, 512), (1023, 769, 515), (1301, 1303, 1305), (16, 24, 100_000)])
def test_large_products(backend, dtype, sides):
    m, n, k = sides
    a, b, bias = normal((m, k), (k, n), n, dtype=dtype)
    want = reference.matmul(a, b, bias=bias)
    for left, right in (a, b), (a.T.copy().T, b.T.copy().T):
        check(nk.matmul(left, right, bias=bias, backend=backend), want)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "fortran", "offset"])
@each_backend
def test_padded_products_keep_every_option(backend, layout):
    a, b, old = normal((3, 431, 1305), (1305, 1303), (3, 431, 1303), dtype="bfloat16")
    out = Placed(old, layout)
    nk.matmul(Placed(a, layout).array, b, beta=3, activation="relu", backend=backend, out=out.array)
    check(out.array, reference.matmul(a, b, beta=3, activation="relu", out=old))
    out.assert_untouched(outside_only=True)


@pytest.mark.gpu
def test_tf32_is_opt_in():
    a, b = normal((512, 512), (512, 512))
    want = reference.matmul(a, b)
    exact = check(nk.matmul(a, b), want)
    # TF32 keeps float16's 10 bits of fraction, so it gets float16's tolerance.
    rounded = check(nk.matmul(a, b, precision="tf32"), want, 6e-4)
    assert rounded > 10 * exact or nk.device_info().compute_capability < (8, 0)


@pytest.mark.gpu
def test_more_batches_than_a_grid_axis_holds():
    a, b = normal((70_000, 8, 8), (70_000, 8, 8))
    check(nk.matmul(a, b), reference.matmul(a, b))


@pytest.mark.huge
@each_backend
def test_a_result_past_two_billion_elements(backend):
    a, b = (np.round(each) for each in normal((2**16 + 8, 8), (8, 2**15 + 8), dtype="float16"))
    got = nk.matmul(nk.to_device(a), b, backend=backend)
    np.testing.assert_array_equal(got[-9:], a[-9:] @ b)
    del got
    nk.empty_cache()
