"""8 x 8 DCT compression, the lossy step of JPEG, on each colour plane."""

import numpy as np

from nbkern.reference.accuracy import AccuracyError, check

_FREQUENCY = np.arange(8)
_COSINES = np.cos(np.pi * np.outer(_FREQUENCY, 2 * _FREQUENCY + 1) / 16) / np.where(_FREQUENCY, 2, np.sqrt(8))[:, None]

BASIS = np.kron(_COSINES, _COSINES)
"""Orthonormal: row 8u + v is the flattened block of frequencies (u, v)."""

STEPS = (24.0 + 20 * np.add.outer(_FREQUENCY, _FREQUENCY)).ravel()
"""Each coefficient is rounded to a multiple of its step. Fine detail gets coarse ones."""

_SLACK = 1e-3
"""float32 may round either way within this much of a tie."""


def to_blocks(image: np.ndarray) -> np.ndarray:
    """(H, W, C) to one row of 64 values for each block of each plane. The edges are repeated to fill whole blocks."""
    height, width, channels = image.shape
    padded = np.pad(image, ((0, -height % 8), (0, -width % 8), (0, 0)), "edge")
    return padded.reshape(len(padded) // 8, 8, -1, 8, channels).transpose(4, 0, 2, 1, 3).reshape(-1, 64)


def check_compression(image: np.ndarray, coefficients: np.ndarray, kept: np.ndarray, result: np.ndarray) -> float:
    """Checks each stage against float64, and gives the coefficients' error."""
    exact = (to_blocks(image) - 128.0) @ BASIS.T
    error = check(coefficients, exact)
    if (kept % STEPS).any() or not (np.abs(kept - exact) <= STEPS / 2 + _SLACK).all():
        raise AccuracyError("a coefficient was not rounded to the nearest multiple of its step")
    height, width, channels = image.shape
    planes = (kept.astype(np.float64) @ BASIS + 128).clip(0, 255).reshape(channels, -(-height // 8), -1, 8, 8)
    restored = planes.transpose(1, 3, 2, 4, 0).reshape(planes.shape[1] * 8, -1, channels)[:height, :width]
    if result.shape != image.shape or not (np.abs(result - restored) <= 0.5 + _SLACK).all():
        raise AccuracyError("a pixel is not the nearest to its float64 value")
    return error
