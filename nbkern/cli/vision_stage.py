"""The demo's second part: a photograph is resized, and regions of it are cut out."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

import nbkern as nk
from nbkern.reference import vision as reference
from nbkern.reference.accuracy import check

Stage = Callable[[str], AbstractContextManager[None]]
"""Times a step under this name."""

_REGIONS = np.array([[0.3, 0.1, 0.6, 0.4], [0.25, 0.25, 0.75, 0.75], [0, 0.5, 0.5, 1], [0.5, 0.4, 1, 0.9]])
"""Their corners, as shares of the width and the height."""


def _boxes(size: tuple[int, int]) -> np.ndarray:
    return np.c_[np.zeros(len(_REGIONS)), _REGIONS * (size[::-1] * 2)].astype(np.float32)


def size_within(image: np.ndarray, side: int) -> tuple[int, int]:
    height, width = (max(1, side * length // max(image.shape[:2])) for length in image.shape[:2])
    return height, width


def look(image: np.ndarray, size: tuple[int, int], stage: Stage) -> tuple[nk.Array, nk.Array]:
    """The resized image and its regions, as planes from 0 to 1."""
    with stage("upload and resize (preprocess)"):
        resized = nk.preprocess(image[None], size, mode="bicubic", out=nk.empty((1, 3, *size)))
    with stage("cut out regions (roi_align)"):
        return resized, nk.roi_align(resized, _boxes(size), max(size) // 2, aligned=True)


def checked_pictures(image: np.ndarray, resized: np.ndarray, regions: np.ndarray) -> list[tuple[str, np.ndarray]]:
    size, side = (resized.shape[2], resized.shape[3]), regions.shape[-1]
    check(resized, reference.preprocess([image], size, mode="bicubic"))
    check(regions, reference.roi_align(resized, _boxes(size), side, aligned=True), reference.ROI_TOLERANCE)
    sheet = np.block([[regions[0], regions[1]], [regions[2], regions[3]]])
    captions = f"resized to {size[1]} x {size[0]}", f"four regions, {side} x {side} each"
    pictures = (np.round(255 * planes).astype(np.uint8).transpose(1, 2, 0) for planes in (resized[0], sheet))
    return list(zip(captions, pictures, strict=True))
