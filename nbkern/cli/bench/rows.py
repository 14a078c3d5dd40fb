"""Every benchmark row, in the order of the report."""

from nbkern.cli.bench import (
    call_rows,
    conv_rows,
    elementwise_rows,
    matmul_rows,
    memory_rows,
    model_rows,
    optimizer_rows,
    reduction_rows,
    stream_rows,
    ternary_rows,
    vision_rows,
)

ROWS = [
    *call_rows.ROWS,
    *stream_rows.ROWS,
    *memory_rows.ROWS,
    *elementwise_rows.ROWS,
    *reduction_rows.ROWS,
    *optimizer_rows.ROWS,
    *matmul_rows.ROWS,
    *ternary_rows.ROWS,
    *vision_rows.ROWS,
    *conv_rows.ROWS,
    *model_rows.ROWS,
]
