"""Whole-number arithmetic that Python lacks."""


def ceil_div(count: int, divisor: int) -> int:
    """`count / divisor`, rounded up."""
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`, which is positive."""
    return 1 << (count - 1).bit_length()
