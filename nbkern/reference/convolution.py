"""Convolution and the CLIP loss in float64."""

from typing import Any

import numpy as np

from nbkern.reference.operations import bias_add, contrastive_loss, matmul, wide


@np.errstate(all="ignore")
def conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, *,
    activation: Any = None, residual: Any = None, precision: str = "float32",
) -> np.ndarray:  # fmt: skip
    x, weight = wide(x), wide(weight)
    (filters, channels, *taps), strides, gaps = weight.shape, np.resize(stride, 2), np.resize(dilation, 2)
    extents = (np.array(taps) - 1) * gaps + 1
    totals = (extents - 1) * (padding == "same") if isinstance(padding, str) else 2 * np.resize(padding, 2)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(each // 2, each - each // 2) for each in totals])
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(extents), (-2, -1))
    windows = windows[..., :: strides[0], :: strides[1], :: gaps[0], :: gaps[1]]
    (*batch, _, rows, columns, _, _), depth = windows.shape, channels * taps[0] * taps[1]
    unfolded = np.moveaxis(windows, (-4, -3), (-2, -1)).reshape(*batch, groups, depth, rows * columns)
    total = matmul(weight.reshape(groups, filters // groups, depth), unfolded).reshape(*batch, filters, rows, columns)
    total = total if residual is None else total + wide(residual)
    return bias_add(total, np.zeros(filters) if bias is None else bias, -3, activation)


def patch_embed(images: Any, weight: Any, bias: Any = None) -> np.ndarray:
    grid = conv2d(images, weight, bias, np.shape(weight)[2:])
    return grid.reshape(*grid.shape[:-2], grid.shape[-2] * grid.shape[-1]).swapaxes(-1, -2)


@np.errstate(all="ignore")
def clip_loss(a: Any, b: Any, logit_scale: Any, *, return_grad: bool = False, grad_scale: Any = 1) -> Any:
    a, b, scale = wide(a), wide(b), wide(logit_scale)
    products = a @ b.T
    (rows, by_rows), (columns, by_columns) = (
        contrastive_loss(scale.item() * each, reduction="mean", return_grad=True) for each in (products, products.T)
    )
    loss, slope = (rows + columns) / 2, (by_rows + by_columns.T) / 2 * wide(grad_scale).item()
    gradients = scale.item() * slope @ b, scale.item() * slope.T @ a, (slope * products).sum().reshape(scale.shape)
    return (loss, *gradients) if return_grad else loss
