"""Rounds sizes up so that few shapes get compiled, and fits lengths into rows."""

from collections.abc import Sequence

import numpy as np

FEWEST_PATCHES = 64
CHEAP_PATCHES = 1024


def bucket(size: int, smallest: int) -> int:
    """Rounds up to `smallest` times 1, 2, 3, 4, 6, 8, 12, ..., so that few shapes get compiled."""
    units = -(-size // smallest)
    power = 1 << max(units - 1, 0).bit_length()
    return smallest * (power * 3 // 4 if power >= 4 and units <= power * 3 // 4 else power)


def patch_bucket(count: int, unit: int) -> int:
    """Room for a view. Sizes go up fourfold while views are cheap, and twofold from there."""
    size = max(FEWEST_PATCHES // unit, 1) * unit
    while size < count:
        size *= 4 if size < CHEAP_PATCHES else 2
    return size


def first_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The indexes of the lengths in rows of this much room: longest first, each into the first row that takes it."""
    rows: list[list[int]] = []
    spare = np.full(len(lengths), room)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = int(np.argmax(spare >= lengths[index]))
        spare[row] -= lengths[index]
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
    return rows
