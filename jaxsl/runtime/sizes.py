"""The few sizes that arrays are padded to. The cheaper the work, the fewer they are."""

_LEAST_ROWS = 1024
# Waste within this many numbers takes less time than a call does.
_NEGLIGIBLE = 2**16
# With an intercept, a power of two.
_COLUMNS = (15, 31, 63, 127)


def padded_size(count: int, cost: int, least: int = _LEAST_ROWS) -> int:
    """For `count` items of `cost` numbers each. From 2**24 numbers, it adds at most an eighth."""
    digits = (count - 1).bit_length()
    size = max(least, 1 << (digits + digits % 2))
    while size >= 4 * count and size * cost > 4 * _NEGLIGIBLE:
        size //= 4
    if size * cost <= _NEGLIGIBLE or size >= 4 * count:
        return size
    kept_digits = min(max(0, ((count * cost).bit_length() - 19) // 2), 4)
    step = 1 << max(0, digits - 1 - kept_digits)
    return -(-count // step) * step


def padded_width(n_columns: int, cost: int) -> int:
    """For columns of `cost` numbers each."""
    width = next((width for width in _COLUMNS if width >= n_columns), n_columns)
    return width if width * cost <= 4 * _NEGLIGIBLE else n_columns
