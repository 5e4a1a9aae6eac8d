"""Which of a step's examples share a micro-batch. Every member comes to the same, from their lengths."""

import math
from collections.abc import Sequence

LEAST_CAPACITY = 128
# Where examples are rows that are padded to the longest, at most this share of a row is padding.
MOST_PADDING = 0.15


def capacities(tokens: int) -> tuple[int, ...]:
    """The sizes of a micro-batch that are worth weighing. The last takes a whole step of about `tokens`."""
    found = [LEAST_CAPACITY]
    while found[-1] < 1.25 * tokens:
        found.append(2 * found[-1])
    return tuple(found)


def rounded(tokens: int) -> int:
    """Compilers and allocators keep something for each size. There are 16 between two powers of two."""
    granule = max((1 << (tokens - 1).bit_length()) // 32, 8)
    return tokens + -tokens % granule


def end_to_end(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """As few packs as hold them, of about equal size. An example that is longer than a pack is alone."""
    order = sorted(range(len(lengths)), key=lambda example: -lengths[example])
    count = math.ceil(sum(min(length, capacity) for length in lengths) / capacity)
    packs: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for example in order:
        emptiest = sizes.index(min(sizes))
        if packs[emptiest] and sizes[emptiest] + lengths[example] > capacity:
            emptiest, packs, sizes = len(packs), [*packs, []], [*sizes, 0]
        packs[emptiest].append(example)
        sizes[emptiest] += lengths[example]
    return _small_at_both_ends(packs, lengths)


def in_rows(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Examples of about the same length, with the longest first in each group."""
    groups: list[list[int]] = []
    for example in sorted(range(len(lengths)), key=lambda example: -lengths[example]):
        width = lengths[groups[-1][0]] if groups else math.inf
        if lengths[example] < (1 - MOST_PADDING) * width or (len(groups[-1]) + 1) * width > capacity:
            groups.append([])
        groups[-1].append(example)
    return _small_at_both_ends(groups, lengths)


def _small_at_both_ends(groups: list[list[int]], lengths: Sequence[int]) -> list[list[int]]:
    """Stages are idle while the first micro-batch fills a pipeline, and while the last drains it."""
    rising = sorted(filter(None, groups), key=lambda group: sum(lengths[example] for example in group))
    return rising[::2] + rising[1::2][::-1]
