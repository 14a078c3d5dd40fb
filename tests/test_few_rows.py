"""Products with up to 16 rows or columns."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import Placed, noise, normal

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

TYPES = [("bfloat16", "bfloat16"), ("float32", "float16"), ("float32", "float32")]
each_types = pytest.mark.parametrize(("x_type", "weight_type"), TYPES)


def linear(x, weight, *bias, **keywords):
    got = nk.linear(x, weight, *bias, backend="nbkern", **keywords)
    check(got, reference.linear(x, weight, *bias, **keywords))
    return got


@each_types
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [(1, 2), (3,), (9,)] if SIMULATED else [(1, 2), (3, 4, 5, 8), range(9, 17)], ids=str)
def test_rows(x_type, weight_type, order, rows):
    for m in rows:
        for n, k in [(24, 72 if m > 2 else 520)] if SIMULATED else [(24, 72), (9000, 1048), (40, 70_000)]:
            assert linear(noise((m, k), x_type), noise((n, k), weight_type, 1).copy(order)).dtype == x_type


@pytest.mark.parametrize(("m", "k"), [(1, 515), (5, 37)])
@pytest.mark.parametrize("layout", ["offset", "reversed", "fortran"])
def test_any_strides(m, k, layout):
    x, weight, bias = (Placed(each, layout).array for each in normal((m, k), (19, k), 19, dtype="float16"))
    linear(x, weight, bias, activation="silu")


def test_few_columns_batches_and_parts_of_k():
    for shapes in ((40, 24), (24, 3)), ((3, 2, 24), (3, 24, 17)), ((9000,), (9000,)):
        a, b = normal(*shapes)
        check(nk.matmul(a, b, alpha=2, backend="nbkern"), 2 * reference.matmul(a, b))


@pytest.mark.parametrize("m", [1, 6])
@pytest.mark.parametrize("weight_type", ["float32", "bfloat16"])
def test_float32_keeps_every_bit(m, weight_type):
    x = np.ldexp(noise((m, 32)), np.linspace(-150, 125, 32, dtype=int)).astype("f4")
    identity = np.eye(32).astype(noise(1, weight_type).dtype)
    np.testing.assert_array_equal(linear(x, identity), x)
    np.testing.assert_array_equal(linear(identity[:m].astype("f4"), np.tile(x, (17, 1)))[:, :m], x.T[:m])


@each_types
@pytest.mark.parametrize("m", [2, 6])
def test_special_values_keep_their_places(x_type, weight_type, m):
    x, weight = np.round(noise((m, 32), x_type)), noise((20, 32), weight_type, 1)
    x[0, 3], weight[2, 5], weight[4, 6] = np.inf, -np.inf, np.nan
    if x_type == "float32":
        x.view("u4")[1, 7] = 0x7F800001  # a NaN that loses its payload in TF32
    linear(x, weight)


def test_pieces_change_nothing_at_the_ends_of_the_range():
    linear(np.float32([[1e-42, 1]] * 6), np.float32([[np.inf, 1]] * 9))
    linear(np.float32([[1.00097]] * 8), np.float32([[2.0**127 * 1.99]] * 9))
