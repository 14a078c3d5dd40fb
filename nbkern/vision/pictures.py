"""Pillow's images as they are meant to be seen. Only a program that has one imports this."""

import contextlib

import numpy as np
from PIL import Image, ImageOps


def has_no_white(image: Image.Image) -> bool:
    """32-bit and float grey images have none, except those that Pillow widens from 16 bits."""
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM")


def _eight_bit(image: Image.Image, stretched: bool) -> Image.Image:
    """A deeper grey image, scaled. Pillow's own conversion would clip it at 255."""
    grey = np.asarray(image, np.float64)
    white = grey.max(initial=1, where=np.isfinite(grey)) if stretched else 65535
    grey = np.where(grey == image.info.get("transparency"), white, np.nan_to_num(grey)).clip(0, white)
    return Image.fromarray(np.round(grey * 255 / white).astype(np.uint8))


def upright_rgb(original: Image.Image) -> np.ndarray:
    """As uint8 `(H, W, 3)`. What is transparent becomes white."""
    image = original.copy()
    with contextlib.suppress(Exception):  # damaged EXIF data; the picture is turned before it is rewritten
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image, has_no_white(original))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
