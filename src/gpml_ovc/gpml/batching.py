"""Running tasks of different sizes together, with little padding and bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def similar_sizes(sizes: Iterable[Sequence[int]], most_rows: int) -> Iterator[list[int]]:
    """Groups of tasks, by position, whose sizes are each within a factor of two.

    A group has at most `most_rows` rows once it is padded, unless it is a single task.
    """
    classes = defaultdict(list)
    for position, own in enumerate(sizes):
        classes[tuple(size.bit_length() for size in own)].append(position)
    for bits, members in classes.items():
        step = max(most_rows >> max(bits), 1)
        yield from (members[start : start + step] for start in range(0, len(members), step))


def padded_positions(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One row for each array of positions, filled out with -1."""
    lengths = np.array([len(part) for part in parts])
    table = np.full((len(parts), lengths.max()), -1)
    table[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(parts)
    return table


def own_padding(positions: np.ndarray) -> np.ndarray:
    """`padded_positions` with each task's first row for its padding, so that no other's matters."""
    return np.where(positions < 0, positions[:, :1], positions)
