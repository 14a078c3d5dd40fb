"""Seeded random products on a GPU. Each share keeps its types and options, which bounds what it compiles."""

import numpy as np
import pytest
from support import Placed, noise

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

SHAPES_IN_A_SHARE = 20
SHARES = [
    ("bfloat16", "bfloat16", "plain fortran plain", {}),
    ("bfloat16", "bfloat16", "plain plain plain", {"bias": True, "activation": "gelu"}),
    ("bfloat16", "bfloat16", "fortran plain offset", {"residual": True}),
    ("bfloat16", "bfloat16", "offset offset window", {"out_dtype": "float32"}),
    ("float16", "float16", "fortran fortran plain", {"beta": 0.5}),
    ("float16", "float16", "plain fortran fortran", {"bias": True, "alpha": 0.25}),
    ("float16", "float16", "window reversed plain", {"activation": "relu"}),
    ("float16", "bfloat16", "plain fortran plain", {}),
    ("float32", "float32", "plain plain plain", {}),
    ("float32", "float32", "fortran offset fortran", {"bias": True, "residual": True, "activation": "silu"}),
    ("float32", "float32", "offset fortran offset", {"beta": -1}),
    ("float32", "bfloat16", "plain fortran plain", {"bias": True}),
    ("float32", "float16", "plain plain plain", {}),
    ("float64", "float64", "plain fortran offset", {"bias": True}),
    ("float64", "float32", "fortran plain plain", {}),
]


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(len(SHARES)))
def test_random_shapes(share):
    (a_type, b_type, layouts, options), random = SHARES[share], np.random.default_rng(share)
    for turn in range(SHAPES_IN_A_SHARE):
        sides = np.exp(random.uniform(np.log([1, 20, 200][turn % 3]), np.log(1800), 3)).astype(int)
        m, n, k = map(int, sides + -sides % 8 * (turn % 2))
        batch = (3,) if turn % 5 == 0 and m * n * k < 1e8 else ()
        a, b = noise((*batch, m, k), a_type, turn, 0.1), noise((*batch, k, n), b_type, turn + 1, 0.1)
        keywords = {"bias": noise(n, a_type), "residual": noise((*batch, m, n), a_type)}
        keywords = {name: keywords.get(name, value) for name, value in options.items()}
        old = noise(
            (*batch, m, n), options.get("out_dtype", a_type if a_type[-2:] != "16" or a_type == b_type else "float32")
        )
        want = reference.matmul(a, b, out=old, **keywords)
        for backend in "nbkern", "auto":
            left, right, out = map(Placed, (a, b, old), layouts.split())
            nk.matmul(left.array, right.array, backend=backend, out=out.array, **keywords)
            try:
                check(out.array, want)
                out.assert_untouched(outside_only=True)
            except AssertionError as error:
                raise AssertionError(f"{backend}, {batch} x {m} x {n} x {k}: {error}") from None
