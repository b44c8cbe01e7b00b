"""Moving between a user's units and the unit scale that networks need."""

import torch
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike
from ..ovc.linalg import spread_of
from .tasks import TaskBatch, Tasks, as_points


class Scaling(nn.Module):
    """Means and deviations of the inputs and targets, in float64 whatever the module's dtype."""

    x_mean: Tensor
    x_scale: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, num_inputs: int, num_targets: int) -> None:
        super().__init__()
        for side, size in (("x", num_inputs), ("y", num_targets)):
            self.register_buffer(f"{side}_mean", torch.zeros(size, dtype=torch.float64))
            self.register_buffer(f"{side}_scale", torch.ones(size, dtype=torch.float64))

    @classmethod
    def of(cls, tasks: Tasks, inputs: bool = True, targets: bool = True) -> "Scaling":
        scaling = cls(tasks.num_inputs, tasks.num_targets).to(tasks.x.device)
        if inputs:
            is_flag = ((tasks.x == 0) | (tasks.x == 1)).all(0)  # rare categories would blow up
            scaling.x_mean, scaling.x_scale = (
                tasks.x.mean(0),
                spread_of(tasks.x).where(~is_flag, 0.5),
            )
        if targets:
            columns = [y[~y.isnan()] for y in tasks.y.unbind(-1)]
            if not all(map(len, columns)):
                raise ValueError("Expected some values of each target, but one is always missing.")
            scaling.y_mean = torch.stack([y.mean() for y in columns])
            scaling.y_scale = torch.stack([spread_of(y) for y in columns])
        return scaling

    def as_support(self, x: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor]:
        """A support in the user's units, checked, as `... x k x d` and `... x k x m` tensors."""
        return as_points(x, y, " of the support", (self.x_mean, self.y_mean))

    def inputs(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return ((x - self.x_mean) / self.x_scale).to(dtype)

    def forward(self, batch: TaskBatch, dtype: torch.dtype) -> TaskBatch:
        if (batch.x.shape[-1], batch.y.shape[-1]) != (len(self.x_mean), len(self.y_mean)):
            raise ValueError(
                f"Expected tasks with {len(self.x_mean)} inputs and {len(self.y_mean)} targets, as "
                f"in training, but got {batch.x.shape[-1]} and {batch.y.shape[-1]}."
            )
        x, y, mask = (tensor.to(self.x_mean.device) for tensor in batch)
        y = ((y - self.y_mean) / self.y_scale * mask).to(dtype)
        return TaskBatch(self.inputs(x, dtype), y, mask)

    def targets(self, y: Tensor) -> Tensor:
        """Unit-scale outputs in the user's units."""
        return (self.y_mean + self.y_scale * y).to(y.dtype)

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def _task_units(tasks: Tasks) -> tuple[Tensor, Tensor]:
    """The `T x m` means and deviations of each task's targets, or NaN where it has none."""
    parts = tasks.y.split(tasks.sizes.tolist())
    levels = torch.stack([y.nanmean(0) for y in parts])
    squares = [(y - level).square().nanmean(0) for y, level in zip(parts, levels, strict=True)]
    return levels, torch.stack(squares).sqrt()


def differ_in_units(tasks: Tasks) -> bool:
    """Whether the tasks' levels or deviations typically differ by far more than a task varies."""
    levels, deviations = _task_units(tasks)
    typical = deviations.nanmedian(0).values
    level_gaps = (levels - levels.nanmedian(0).values).abs() / typical
    scale_gaps = (deviations / typical).log().abs()
    return bool((torch.maximum(level_gaps, scale_gaps).nanmean(0) > 2).any())


def each_standardised(tasks: Tasks, scaling: Scaling) -> Tasks:
    """The tasks, each moved to the level and scale of them all."""
    levels, deviations = (t.repeat_interleave(tasks.sizes, dim=0) for t in _task_units(tasks))
    y = (tasks.y - levels) / deviations.where(deviations > 1e-14 * levels.abs(), 1.0)
    return Tasks(tasks.x, scaling.targets(y), tasks.sizes, tasks.dtype, tasks.names)
