"""Lists the widths that a server may choose from. Each of them needs graphs of its own."""


def candidate_widths(widest: int, in_between: bool) -> tuple[int, ...]:
    """The powers of two below `widest`, then `widest`. `in_between` adds 6, 12, 24 and so on."""
    powers = [2**n for n in range(widest.bit_length())]
    midpoints = [3 * power for power in powers[1:]] if in_between else []
    narrower = sorted(width for width in powers + midpoints if width < widest)
    return *narrower, widest


def splits_evenly(width: int, ranks: int) -> bool:
    """True if one of the two is a multiple of the other.

    SGLang may pad a forward's tokens to a multiple of the ranks. At such a width, the padding is a
    whole number of requests.
    """
    return width % ranks == 0 or ranks % width == 0
