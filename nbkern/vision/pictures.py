"""Pillow's images as they are meant to be seen. Only a program that has one imports this."""

import contextlib

import numpy as np
from PIL import Image, ImageOps


def _eight_bit(image: Image.Image, format: str | None) -> Image.Image:
    """A 16-bit, 32-bit or float grey image, scaled. Pillow's own conversion would clip it at 255."""
    grey = np.asarray(image, np.float64)
    sixteen_bit = image.mode.startswith("I;16") or (format, image.mode) == ("PPM", "I")
    white = 65535 if sixteen_bit else grey.max(initial=1, where=np.isfinite(grey))
    grey = np.where(grey == image.info.get("transparency"), white, np.nan_to_num(grey)).clip(0, white)
    return Image.fromarray(np.round(grey * 255 / white).astype(np.uint8))


def upright_rgb(original: Image.Image) -> np.ndarray:
    """As uint8 `(H, W, 3)`. What is transparent becomes white."""
    image = original.copy()
    with contextlib.suppress(Exception):  # damaged EXIF data; the picture is turned before it is rewritten
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image, original.format)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
