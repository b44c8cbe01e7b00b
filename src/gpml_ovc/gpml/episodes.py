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

        longest = int(sizes.max())
        positions = torch.arange(longest, device=device)
        keys = torch.rand(len(chosen), longest, device=device) + (positions >= sizes[:, None])
        if self.earliest:
            keys = keys - 1.0 * (positions < shots)
        order = keys.topk(min(most + self.queries, longest), largest=False).indices
        slots = positions[: min(most, longest - 1)]
        support = tasks.gather(chosen, order[:, : len(slots)], slots < shots)
        slots = shots + positions[: min(self.queries, longest - 1)]
        picked = order.gather(1, slots.clamp_max(order.shape[1] - 1))
        return Episodes(support, tasks.gather(chosen, picked, slots < sizes[:, None]), typical)

    def batches(
        self, source: Tasks | EndlessTasks, size: int, share_with_fewer: float
    ) -> Iterator[Episodes]:
        """Endless batches of episodes. They are cut many at a time, which is much cheaper."""
        while True:
            tasks = source if isinstance(source, Tasks) else trainable(source.take(32 * size))
            count = size * max(1, min(32, 2**22 // (size * int(tasks.sizes.max()))))
            rounds = [
                torch.randperm(len(tasks), device=tasks.sizes.device)
                for _ in range(count // len(tasks) + 1)
            ]
            episodes = self.split(tasks, torch.cat(rounds)[:count], share_with_fewer)
            for start in range(0, count, size):
                yield episodes.select(slice(start, start + size))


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
