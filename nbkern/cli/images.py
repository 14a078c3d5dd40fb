"""Reading photographs, and saving them side by side."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from nbkern.cli import UsageError
from nbkern.vision.files import read_image

_PANEL_WIDTHS = (384, 1024)
_MARGIN = 12
_CAPTION = 28


def read_rgb(path: Path) -> np.ndarray:
    try:
        return read_image(path)
    except OSError as error:
        raise UsageError(str(error)) from None


def require_picture_format(path: Path) -> None:
    try:
        Image.new("RGB", (16, 16)).save(io.BytesIO(), Image.registered_extensions()[path.suffix.lower()])
    except (KeyError, OSError, ValueError):
        raise UsageError(f"cannot write {path}: it takes the name of a picture, such as one ending in .png") from None


def save_panels(rows: Sequence[Sequence[tuple[str, np.ndarray]]], path: Path) -> None:
    """Saves a grid of captioned pictures."""
    width = int(np.clip(max(pixels.shape[1] for row in rows for _, pixels in row), *_PANEL_WIDTHS))

    def panel(pixels: np.ndarray) -> Image.Image:
        scale = min(width / pixels.shape[1], 2 * width / pixels.shape[0])
        size = max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))
        return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)

    panels = [[(caption, panel(pixels)) for caption, pixels in row] for row in rows]
    heights = [_CAPTION + max(image.height for _, image in row) + _MARGIN for row in panels]
    sheet = Image.new("RGB", (_MARGIN + max(map(len, rows)) * (width + _MARGIN), sum(heights)), "white")
    for i, row in enumerate(panels):
        for j, (caption, image) in enumerate(row):
            left, top = _MARGIN + j * (width + _MARGIN), sum(heights[:i])
            ImageDraw.Draw(sheet).text((left, top + 6), caption, "black", font_size=15)
            sheet.paste(image, (left, top + _CAPTION))
    sheet.save(path)
