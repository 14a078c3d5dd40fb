"""Tiles of results, for the kernels that load the patch of x under each."""

from collections.abc import Callable, Iterable

from nbkern.vision.conv.convolution import Convolution


def soonest_tile(
    conv: Convolution, widths: Iterable[int], most_pixels: int, blocks: int, time: Callable[[int, int], float]
) -> tuple[int, int]:
    """The rows and columns with which so many blocks should finish soonest.

    `time` is of a tile's results and its patch's pixels, of which `most_pixels` fit.
    """
    (images, _, height, width), options = conv.result.shape, []
    for columns in widths:
        for rows in range(1, min(height, 1024 // columns) + 1):
            if (patch := conv.span(2, rows) * conv.span(3, columns)) > most_pixels:
                break
            waves = -(-images * -(-height // rows) * -(-width // columns) // blocks)
            options.append((waves * time(rows * columns, patch), -columns, rows))
    _, columns, rows = min(options)
    return rows, -columns
