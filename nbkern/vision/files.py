"""Photographs from files."""

from os import PathLike, fspath

import numpy as np


def read_image(path: str | PathLike[str]) -> np.ndarray:
    """Any picture that Pillow opens, as upright uint8 `(H, W, 3)`, with transparency over white.

    It needs Pillow. A file that cannot be read is an `OSError`.
    """
    from PIL import Image

    from nbkern.vision.pictures import upright_rgb

    name = fspath(path)
    try:
        with Image.open(name) as image:
            return upright_rgb(image)
    except Exception as error:  # Pillow's decoders raise all kinds
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from None
