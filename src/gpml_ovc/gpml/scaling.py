"""Moving between a user's units and the unit scale that networks need."""

import torch
from torch import Tensor, nn

from ..ovc.linalg import spread_of
from .tasks import TaskBatch, Tasks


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
