"""Powers of two, for plans: a kernel divides by one with a shift, and few variants cover all sizes."""


def power_within(most: float) -> int:
    """The greatest that is at most this, or else 1."""
    return 1 << max(int(most), 1).bit_length() - 1


def power_covering(least: int) -> int:
    """The least that is at least this."""
    return 1 << max(least - 1, 0).bit_length()
