"""What nbkern asks of cuBLASLt, and what it keeps away from it."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import noise

import nbkern as nk
from nbkern.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64
from nbkern.linalg.cublas import api, call, plan
from nbkern.linalg.problem import A, B, C, Problem, transposed
from nbkern.memory.layout import dense_layout, layout
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.compiler import load_library

CONSTANTS = {
    "CUBLAS_STATUS_NOT_SUPPORTED": api.NOT_SUPPORTED,
    "CUBLAS_STATUS_ALLOC_FAILED": api._ALLOC_FAILED,
    "CUDA_R_16F": call._TYPES[FLOAT16],
    "CUDA_R_16BF": call._TYPES[BFLOAT16],
    "CUDA_R_32F": call._TYPES[FLOAT32],
    "CUDA_R_64F": call._TYPES[FLOAT64],
    "CUDA_R_8F_E4M3": call._TYPES[E4M3],
    "CUDA_R_8F_E5M2": call._TYPES[E5M2],
    "CUBLAS_COMPUTE_32F": call._COMPUTE_32F,
    "CUBLAS_COMPUTE_64F": call._COMPUTE_64F,
    "CUBLAS_COMPUTE_32F_FAST_TF32": call._COMPUTE_TF32,
    "CUBLASLT_MATMUL_DESC_TRANSA": call._TRANSPOSE_A,
    "CUBLASLT_MATMUL_DESC_TRANSB": call._TRANSPOSE_B,
    "CUBLASLT_MATMUL_DESC_EPILOGUE": call._EPILOGUE,
    "CUBLASLT_MATMUL_DESC_BIAS_POINTER": call._BIAS_POINTER,
    "CUBLASLT_MATMUL_DESC_A_SCALE_POINTER": call._SCALE_POINTER,
    "CUBLASLT_EPILOGUE_DEFAULT": call._PLAIN,
    "CUBLASLT_EPILOGUE_RELU": call._RELU,
    "CUBLASLT_EPILOGUE_BIAS": call._BIAS,
    "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": call._BATCH_COUNT,
    "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": call._BATCH_STRIDE,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": call._MAX_WORKSPACE,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": call._REDUCTIONS,
    **{f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES": call._ALIGNMENT_OF_A + i for i, name in enumerate("ABCD")},
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": call._REDUCE_IN_COMPUTE_TYPE,
    "CUBLASLT_ALGO_CONFIG_ID": call._ALGORITHM_ID,
    "CUBLASLT_ALGO_CONFIG_SPLITK_NUM": call._PARTS_OF_K,
}


def test_the_constants_are_those_of_the_headers():
    folder = Path(load_library("cublasLt")).parents[1] / "include"
    headers = [folder / name for name in ("library_types.h", "cublas_api.h", "cublasLt.h")]
    if not all(each.exists() for each in headers):
        pytest.skip("the headers are not beside the library")
    text = re.sub(r"/\*.*?\*/", "", "".join(each.read_text() for each in headers), flags=re.DOTALL)
    declared = {name: int(value) for name, value in re.findall(r"(\w+)\s*=\s*(\d+)\s*[,}]", text)}
    assert {name: declared[name] for name in CONSTANTS} == CONSTANTS


def chosen_from(monkeypatch, offers, k, widest_pitch=4096):
    """Each offer is an algorithm's number and its parts of K."""

    def heuristic(handle, count, offered, found):
        found.value = min(count, len(offers))
        for result, (number, parts) in zip(offered, offers, strict=False):
            result.algorithm[call._ALGORITHM_ID], result.algorithm[call._PARTS_OF_K] = number, parts
        return 0

    def get(algorithm, attribute, value, size, written):
        value._obj.value = algorithm[attribute]
        return 0

    stand_in = SimpleNamespace(cublasLtMatmulAlgoGetHeuristic=heuristic, cublasLtMatmulAlgoConfigGetAttribute=get)
    monkeypatch.setattr(api, "library", lambda: stand_in)
    chosen = call._choose(ctypes.c_void_p(), (), k, widest_pitch)
    return chosen and (chosen.algorithm[call._ALGORITHM_ID], chosen.algorithm[call._PARTS_OF_K])


@pytest.mark.parametrize(
    ("offers", "k", "widest_pitch", "want"),
    [
        ([(66, 12), (66, 1)], 12 * 64 * 20, 4096, (66, 12)),
        ([(66, 12), (66, 1)], 12 * 64 * 20 + 16, 4096, (66, 12)),
        ([(66, 12), (66, 10), (66, 11)], 12 * 64 * 20 + 8, 4096, (66, 11)),
        ([(21, 12), (66, 1)], 12 * 64 * 20 + 8, 4096, (21, 12)),
        ([(66, 0)], 4096, 2**31 - 16, (66, 0)),
        ([(66, 1), (21, 1)], 4096, 2**31, (21, 1)),
        ([(66, 1)], 4096, 2**31, None),
        ([], 4096, 4096, None),
    ],
)
def test_algorithms_with_known_faults_are_passed_over(monkeypatch, offers, k, widest_pitch, want):
    assert chosen_from(monkeypatch, offers, k, widest_pitch) == want


def test_rows_that_are_too_far_apart_are_copied():
    near, far = (layout((1, 8, 8), (0, between, 2), FLOAT16, 0) for between in (2**31 - 16, 2**31))
    for place, arrays in (A, (far, near, near)), (B, (near, transposed(far), near)), (C, (near, near, far)):
        assert list(plan._stand_ins(Problem(*arrays, None, None, None, FLOAT16))) == [place]


def test_long_rows_are_not_copied_and_a_leading_dimension_has_31_bits():
    a, c = layout((1, 2, 2**30), (0, 2**32, 2), FLOAT16, 0), dense_layout((1, 2, 2), FLOAT16)
    problem = Problem(a, transposed(a), c, None, None, None, FLOAT16)
    assert not plan._stand_ins(problem)
    assert call.plan(problem) is None


@pytest.mark.gpu
@pytest.mark.parametrize("side", [8, 64])
def test_the_end_of_a_long_k_counts(side):
    """Only the last eight terms are not zero. cuBLAS splits such a K, in most cases unevenly."""
    longest = 64 * 1500 + 8
    x = nk.zeros((side, longest), "float16")
    x[:, -8:] = 1
    for k in range(longest, 2048, -64 * 3):
        got = nk.to_host(nk.linear(x[:, -k:], x[:, -k:], out_dtype="float32", backend="cublas"))
        assert (got == 8).all(), k


@pytest.mark.huge
@pytest.mark.parametrize("between", [2**30, 2**31 + 8])
def test_rows_that_are_gigabytes_apart(between):
    a, b = noise((2, 64), "float16"), noise((64, 64), "float16", 1)
    room = nk.empty(between + 128, "float16")
    x, out = (room.restrided((2, 64), (2 * between, 2), offset) for offset in (0, 128))
    nk.to_device(a, out=x)
    nk.matmul(x, nk.to_device(b), out=out, backend="cublas")
    check(np.asarray(nk.copy(out)), reference.matmul(a, b))
