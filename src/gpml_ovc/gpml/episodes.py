"""Splitting tasks into a support to learn from and queries to be scored on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .tasks import EndlessTasks, TaskBatch, Tasks

SHARE_WITH_FEWER = 0.125
"""With the residual GP, this share of tasks trains on fewer shots, to stay calibrated on those."""


class Episodes(NamedTuple):
    support: TaskBatch
    query: TaskBatch
    typical: Tensor  # whether a task has the shots asked for, or as many as it can

    def select(self, tasks: slice) -> "Episodes":
        return Episodes(self.support.select(tasks), self.query.select(tasks), self.typical[tasks])


@dataclass(frozen=True)
class Protocol:
    """How tasks are split.

    Attributes:
        shots: The least and the most support points.
        queries: The most query points.
        earliest: Whether the support is a task's first rows, rather than random ones.
    """

    shots: tuple[int, int]
    queries: int
    earliest: bool

    def split(self, tasks: Tasks, chosen: Tensor, share_with_fewer: float = 0.0) -> Episodes:
        """A random episode for each chosen task, which must have at least two rows."""
        (least, most), sizes, device = self.shots, tasks.sizes[chosen], chosen.device
        shots = torch.randint(least, most + 1, sizes.shape, device=device)
        typical = torch.rand(sizes.shape, device=device) >= share_with_fewer * (least > 0)
        shots = shots.where(typical, torch.randint_like(shots, max(least, 1)))
        shots = torch.minimum(shots, sizes - 1).unsqueeze(-1)

        # With `earliest`, only the queries are drawn, from the rows after the support.
        first = shots * self.earliest
        longest = int(sizes.max())
        count = min(self.queries + most * (not self.earliest), longest)
        order = first + _distinct_positions(sizes.unsqueeze(-1) - first, count)
        slots = torch.arange(min(most, longest - 1), device=device)
        picked = slots if self.earliest else order[:, : len(slots)]
        support = tasks.gather(chosen, picked, slots < shots)
        slots = shots + torch.arange(min(self.queries, longest - 1), device=device)
        picked = order.gather(1, (slots - first).clamp_max(count - 1))
        return Episodes(support, tasks.gather(chosen, picked, slots < sizes[:, None]), typical)

    def batches(
        self, source: Tasks | EndlessTasks, size: int, share_with_fewer: float
    ) -> Iterator[Episodes]:
        """Endless batches of episodes. They are cut many at a time, which is much cheaper."""
        while True:
            tasks = source if isinstance(source, Tasks) else trainable(source.take(32 * size))
            points = min(self.shots[1] + self.queries, int(tasks.sizes.max()))
            count = size * max(1, min(32, 2**22 // (size * points * tasks.num_inputs)))
            rounds = [
                torch.randperm(len(tasks), device=tasks.sizes.device)
                for _ in range(count // len(tasks) + 1)
            ]
            episodes = self.split(tasks, torch.cat(rounds)[:count], share_with_fewer)
            for start in range(0, count, size):
                yield episodes.select(slice(start, start + size))


def _distinct_positions(sizes: Tensor, count: int) -> Tensor:
    """`T x count` random positions. In each row, the first `size` are distinct and below it.

    Floyd's algorithm costs the same however long a task is.
    """
    slots = torch.arange(count, device=sizes.device)
    tops = (sizes - count).clamp_min(0) + slots
    draws, keys = torch.rand(2, *tops.shape, dtype=torch.float64, device=sizes.device)
    picks = (draws * (tops + 1)).long().where(sizes > count, tops)
    for j in range(1, count if (sizes > count).any() else 0):
        is_taken = (picks[:, :j] == picks[:, j, None]).any(1)
        picks[:, j] = tops[:, j].where(is_taken, picks[:, j])
    return picks.gather(1, (keys + (slots >= sizes)).argsort(1))


def trainable(tasks: Tasks) -> Tasks:
    """The tasks that have a row for the support and another for a query."""
    chosen = (tasks.sizes >= 2).nonzero().squeeze(-1)
    if not len(chosen):
        largest = int(tasks.sizes.argmax())
        raise ValueError(
            f"Expected a task with at least 2 observed rows, but the largest, task "
            f"{tasks.names[largest]!r}, has {int(tasks.sizes[largest])}. Check the task column, or "
            "merge small tasks."
        )
    return tasks if len(chosen) == len(tasks) else tasks.subset(chosen)


def hold_out(tasks: Tasks, share: float) -> tuple[Tasks, Tasks]:
    """Training and validation tasks. With too few tasks to spare one, both are all of them.

    Neighbouring tasks are often near copies, so whole runs of them are held out, at five places.
    """
    count = min(round(share * len(tasks)), 1024)
    if not 0 < count < len(tasks):
        return tasks, tasks
    index = torch.arange(count, device=tasks.sizes.device)
    runs = min(count, 5)
    gaps = (index * runs // count + 0.5) / runs * (len(tasks) - count)
    held = torch.zeros_like(tasks.sizes, dtype=torch.bool)
    held[index + gaps.long()] = True
    return tasks.subset((~held).nonzero().squeeze(-1)), tasks.subset(held.nonzero().squeeze(-1))
