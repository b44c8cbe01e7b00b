"""Inducing tasks: functions that can be evaluated wherever a real task was observed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike, as_inputs
from ..ovc.pivoting import even_sample
from .network import TaskNetwork, default_network
from .scaling import Scaling
from .tasks import EndlessTasks, TaskBatch, Tasks

NUM_PIVOTS = 100

CHUNK_SIZE = 2**20
"""About how many numbers a chunk of tasks holds at once on a CPU. A GPU needs more to be busy."""


class InducingTasks(nn.Module):
    """Networks that stand for typical tasks, stored as offsets from one shared network.

    Calling it on `n x d` inputs gives `num_inducing_tasks x n x m` outputs, in the user's units.
    `inducing_tasks[i]` is the i-th function alone.
    """

    pivots: Tensor  # unit-scale inputs at which inducing tasks are compared with each other

    def __init__(self, network: TaskNetwork, scaling: Scaling, count: int, spread: float) -> None:
        super().__init__()
        self.network, self.scaling = network, scaling
        mean = network.mean().detach()
        self.offsets = nn.Parameter(spread * mean.new_empty(count, len(mean)).normal_())
        self.register_buffer("pivots", mean.new_zeros(NUM_PIVOTS, len(scaling.x_mean)))

    @classmethod
    def from_tasks(
        cls, tasks: Tasks | EndlessTasks, num_inducing_tasks: int, network: nn.Module | None = None
    ) -> "InducingTasks":
        """Inducing tasks that start as a clustering of these tasks."""
        if num_inducing_tasks < 1:
            raise ValueError(f"Expected at least 1 inducing task, but got {num_inducing_tasks}.")
        sample = tasks.take(256)
        network = (
            default_network(sample.num_inputs, sample.num_targets) if network is None else network
        )
        self = cls(TaskNetwork(network), Scaling.of(sample), num_inducing_tasks, spread=0.05)
        self.to(sample.x.device, sample.dtype).set_pivots(sample)
        self._cluster(self.scaling(sample.padded(), sample.dtype))
        return self

    def set_pivots(self, tasks: Tasks) -> None:
        """Take the pivots from these tasks' inputs, and check the network on them."""
        rows = even_sample(len(tasks.x), NUM_PIVOTS, tasks.x.device)
        rows = rows.repeat(NUM_PIVOTS // len(rows) + 1)[:NUM_PIVOTS]
        self.pivots.copy_(self.scaling.inputs(tasks.x[rows], self.pivots.dtype))
        self.network.check(self.pivots, tasks.num_targets)

    @torch.enable_grad()
    def _cluster(self, batch: TaskBatch, steps: int = 150) -> None:
        """Move the inducing tasks toward unit-scale tasks, so that each task has one close by."""
        optimiser = torch.optim.Adam(self.parameters(), lr=0.01)
        for _ in range(steps):
            some = batch.select(torch.randperm(len(batch.x), device=batch.x.device)[:64])
            distances = self.distances(some)
            # The second term keeps every inducing task in use.
            loss = distances.amin(1).mean() + 0.3 * distances.amin(0).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        optimiser.zero_grad()

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Callable[[ArrayLike], Tensor]:
        return partial(self._one, range(len(self))[index])

    def __iter__(self) -> Iterator[Callable[[ArrayLike], Tensor]]:
        return (self[i] for i in range(len(self)))

    def _one(self, index: int, x: ArrayLike) -> Tensor:
        return self(x)[index].detach()

    def forward(self, x: ArrayLike) -> Tensor:
        """The outputs of all inducing tasks at `n x d` inputs."""
        x = as_inputs(x, "x", self.pivots.shape[-1], self.pivots.device)
        return self.scaling.targets(self.outputs(self.scaling.inputs(x, self.pivots.dtype)))

    def outputs(self, x: Tensor) -> Tensor:
        """Unit-scale outputs, `num_inducing_tasks x ... x m`, at unit-scale `... x d` inputs."""
        network, mean, rows = self.network, self.network.mean(), x.flatten(0, -2)
        step = max(CHUNK_SIZE // len(mean), 1)
        if step >= len(self) or torch.is_grad_enabled() or not x.is_cpu:
            outputs, _ = network(network.split(mean + self.offsets), rows)
        else:  # allocating all their weights at once would take longer than running them
            chunks = self.offsets.split(step)
            outputs = torch.cat([network(network.split(mean + some), rows)[0] for some in chunks])
        return outputs.unflatten(1, x.shape[:-1])

    def distances(self, batch: TaskBatch, scale: Tensor | float = 1.0) -> Tensor:
        """The `T x num_inducing_tasks` mean squared differences over each task's own points."""
        squares = ((self.outputs(batch.x) - batch.y) * batch.mask * scale).square().sum((-2, -1))
        return (squares / batch.mask.sum((-2, -1)).clamp_min(1)).mT

    @torch.no_grad()
    def distances_to(self, tasks: Tasks) -> Tensor:
        """`distances` for tasks in the user's units, and in those units."""
        dtype, scale = self.pivots.dtype, self.scaling.y_scale
        return tasks.map(
            lambda batch: self.distances(self.scaling(batch, dtype), scale), 16 * len(self)
        ).to(dtype)
