"""A kernel between tasks."""

import math
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..ovc.stationary import squared_distance
from .completion import Completion
from .tasks import EndlessTasks, Tasks


class TaskKernel(Kernel):
    """Equation 2 of Nguyen, Low and Jaillet (2021), on rows that hold outputs at n common inputs:

        k(a, b) = exp(-Σ_i (a_i - b_i)² / (2 n ℓ_i²)).

    The arguments are those of `RBFKernel`; `ard_num_dims=n` gives a length-scale per input. Wrap it
    in a `ScaleKernel` for the signal variance.

    Applied to the inputs that each pair of tasks happens to share, the formula is not positive
    semi-definite. For tasks seen at different inputs, use `from_tasks` and `encode`.
    """

    has_lengthscale = True

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor:
        """The covariances between rows of outputs."""
        if last_dim_is_batch:
            raise ValueError("TaskKernel compares whole rows, so last_dim_is_batch must be False.")
        lengthscale, factor = self.lengthscale, -0.5 / max(x1.shape[-1], 1)
        # Centring keeps the digits of large outputs.
        centre = x1[..., :1, :].detach()
        a = x1 - centre
        b = a if x2 is x1 else x2 - centre
        if diag:
            return ((a - b).square() * (factor / lengthscale.square())).sum(-1).exp()
        if lengthscale.shape[-1] > 1:
            scaled = a / lengthscale
            return _distances(scaled, scaled if b is a else b / lengthscale).mul(factor).exp_()
        return _Decay.apply(_distances(a, b), lengthscale.pow(-2), factor)

    @classmethod
    def from_tasks(
        cls, tasks: Tasks | EndlessTasks, num_pivots: int = 48, ard: bool = False, **options: Any
    ) -> Self:
        """A kernel with a frozen model of these tasks for `encode`, and a length-scale to suit.

        Args:
            tasks: Typical tasks.
            num_pivots: The most common inputs at which tasks are compared.
            ard: Whether each gets its own length-scale. With several targets they always do.
            options: For the constructor.
        """
        sample = tasks.take(512)
        completion = Completion.fit(sample, num_pivots)
        values = completion(sample.padded())
        # Two typical tasks lie √2 length-scales apart.
        spread = values.var(0, correction=0).mean(-1, keepdim=True).sqrt().expand_as(values[0])
        spread = spread.where(spread > 0, 1.0).flatten()
        width = len(spread) if ard or sample.num_targets > 1 else None
        kernel = cls(ard_num_dims=width, **options).to(spread.device, sample.dtype)
        bounds = kernel.raw_lengthscale_constraint
        kernel.lengthscale = (
            spread[: width or 1]
            .to(sample.dtype)
            .clamp(1.01 * bounds.lower_bound, 0.99 * bounds.upper_bound)
        )
        kernel.completion = completion
        return kernel

    def encode(self, tasks: Tasks) -> Tensor:
        """One row per task: its expected outputs at the pivots, given its own points alone."""
        if not hasattr(self, "completion"):
            raise RuntimeError(
                "Expected a kernel made by TaskKernel.from_tasks(tasks), but this one has no model "
                "of the tasks. Outputs at common inputs need no encoding: pass them directly."
            )
        size = len(self.completion.pivots)
        return tasks.map(self.completion, size, least=size).flatten(1).to(self.raw_lengthscale)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Squared distances, which rounding leaves non-negative."""
    count = a.shape[-2]
    if a is not b or count > 256 or a.shape[-1] == 1 or count * a.numel() <= 8192:
        return squared_distance(a, b).relu_()
    # At these sizes operations cost more than passes over memory, and this form has half as many.
    products = a @ a.mT
    norms = products.diagonal(0, -2, -1).contiguous()
    return (norms.unsqueeze(-1) + norms.unsqueeze(-2)).sub_(products, alpha=2).relu_()


class _Decay(torch.autograd.Function):
    """exp(factor * rate * distances), whose gradient needs half of autograd's temporaries."""

    @staticmethod
    def forward(ctx: Any, distances: Tensor, rate: Tensor, factor: float) -> Tensor:
        value = (distances * (rate * (factor / math.log(2)))).exp2_()
        ctx.save_for_backward(distances, rate, value)
        ctx.factor = factor
        return value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        distances, rate, value = ctx.saved_tensors
        slope, by_distances = gradients[0] * value, None
        if ctx.needs_input_grad[0]:
            by_distances = (slope * (rate * ctx.factor)).sum_to_size(distances.shape)
        slope = slope * distances if torch.is_grad_enabled() else slope.mul_(distances)
        return by_distances, slope.sum_to_size(rate.shape) * ctx.factor, None
