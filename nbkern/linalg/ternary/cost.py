from nbkern.linalg.ternary.few_rows import Shape
from nbkern.linalg.ternary.many_rows import TernaryConfig


def is_few(problem):
    return problem.sides[1] <= 16


def shape(problem, on_mma, gpu):
    return Shape(8 if on_mma else 2, 2, 4)


def config(problem, given, processors):
    return TernaryConfig(128, 64, 128, 3, dtype=problem.dtype), 1
