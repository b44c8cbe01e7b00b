"""Outcome constraints as an objective."""

from collections.abc import Callable, Sequence

import torch
from botorch.acquisition.objective import ConstrainedMCObjective, MCAcquisitionObjective
from botorch.models.model import Model
from torch import Tensor

from .tools import known_inputs


def first_output(samples: Tensor, X: Tensor | None = None) -> Tensor:
    return samples[..., 0]


class _FeasibleValue(ConstrainedMCObjective):
    """The base class's values, in a fifth of its operations and without waiting for the device."""

    def forward(self, samples: Tensor, X: Tensor | None = None) -> Tensor:
        gain = (self.objective(samples, X=X) + self.infeasible_cost).clamp_min(0)
        for constraint, softness in zip(self.constraints, self.eta, strict=True):
            gain = gain * torch.sigmoid(constraint(samples) / -softness)
        return gain - self.infeasible_cost


def _softness(excesses: Tensor) -> Tensor:
    """Small beside their spread and, if they are skewed, beside those nearest the boundary."""
    spread, near = excesses.std(), excesses.abs().quantile(0.1)
    return (near / 4).clamp(1e-6 * spread, 0.02 * spread)


def constrained_objective(
    model: Model,
    objective: MCAcquisitionObjective | None,
    constraints: Sequence[Callable[[Tensor], Tensor]],
) -> ConstrainedMCObjective:
    """The objective where all constraints are at most zero, and a poor value elsewhere.

    Both that value and the softness of each constraint come from posterior draws at the known
    inputs, so that neither depends on units.
    """
    value = first_output if objective is None else objective
    x = known_inputs(model)
    x = x[(0,) * (x.dim() - 2)] if x.numel() else x.new_zeros(1, x.shape[-1])
    with torch.no_grad():
        posterior = model.posterior(x.unsqueeze(-2))
        offsets = x.new_tensor([-2.0, 0.0, 2.0]).view(3, 1, 1, 1)
        samples = posterior.mean + offsets * posterior.variance.sqrt()
        worst = value(samples, x.unsqueeze(-2)).min()
        softness = torch.stack([_softness(constraint(samples)) for constraint in constraints])
    return _FeasibleValue(
        value, list(constraints), infeasible_cost=-worst, eta=softness.clamp_min(1e-12)
    )
