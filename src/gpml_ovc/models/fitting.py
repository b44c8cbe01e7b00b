"""Learning hyperparameters and inducing points from the rows that a model holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from botorch.exceptions.errors import ModelFittingError
from botorch.models.transforms.input import AffineInputTransform
from gpytorch.kernels import MaternKernel, RBFKernel
from torch import Tensor

from ..ovc.kernels import is_smooth_stationary
from ..ovc.pivoting import even_sample
from ..ovc.rows import Rows
from ..ovc.stream import Policy, elect
from ..ovc.summary import Summary
from ..ovc.linalg import spread_of
from .defaults import input_ranges
from .module_prior import ModulePrior, Modules
from .objectives import collapsed_bound, log_evidence, log_hyperprior
from .optimiser import Coordinate, evaluate, hyperparameter_coordinates, minimise

MAX_ROWS = 8192
"""Hyperparameters are learnt from an even sample of at most this many rows, or 16 per point."""


@dataclass
class Problem:
    """Hyperparameters to learn, in place.

    Attributes:
        modules: Holds them.
        rows: The data.
        nugget: White noise that is part of f.
        inducing_points: None for the exact GP.
        report: Called with the loss per row after each step.
    """

    modules: Modules
    rows: Rows
    nugget: float
    inducing_points: Tensor | None
    report: Callable[[float], None]

    def prior(self) -> ModulePrior:
        return ModulePrior(self.modules, self.rows.x, self.nugget)

    def loss(self) -> Tensor:
        if self.inducing_points is None:
            value = log_evidence(self.prior(), self.rows)
        else:
            value = collapsed_bound(self.prior(), self.inducing_points, self.rows)
        return -(value + log_hyperprior(self.modules)) / len(self.rows)

    def sample(self, count: int) -> "Problem":
        return replace(self, rows=self.rows[even_sample(len(self.rows), count, self.rows.x.device)])

    def descend(self, max_steps: int, tolerance: float, *more: Coordinate) -> None:
        mean_unit = spread_of(self.rows.y) / self.prior().scale
        coordinates = [*hyperparameter_coordinates(self.modules, mean_unit), *more]
        minimise(self.loss, coordinates, max_steps, tolerance, self.report)


def fit_exact(problem: Problem, max_steps: int) -> None:
    """Maximise the exact marginal likelihood."""
    _choose_start(problem)
    problem.descend(max_steps, 1e-4)


def fit_sparse(problem: Problem, policy: Policy, relocate: bool, max_steps: int) -> Tensor:
    """Maximise the collapsed bound. Returns the inducing points, new ones if `relocate`."""
    assert problem.inducing_points is not None
    size = len(problem.inducing_points)
    problem = problem.sample(max(MAX_ROWS, 16 * size))
    rough = problem.sample(max(1024, 4 * size))
    _choose_start(rough)
    rough.descend(min(max_steps, 15), 1e-3)
    if not relocate:
        problem.descend(max_steps, 1e-3)
        assert problem.inducing_points is not None
        return problem.inducing_points

    prior = problem.prior()
    pivots = elect(Summary.of_nothing(prior, problem.rows.x[:0]), problem.rows, policy)
    assert pivots is not None
    points = problem.inducing_points = pivots[0]
    transform = prior.input_transform
    is_affine = transform is None or isinstance(transform, AffineInputTransform)
    if not (is_affine and is_smooth_stationary(prior.kernel)):
        problem.descend(max_steps, 1e-3)
        return points
    # Each point sees about 1/M of the rows, so its steps must be √M times longer.
    x = problem.rows.x
    unit = 0.3 * math.sqrt(size) * spread_of(x)
    locations = Coordinate.linear(points.requires_grad_(), unit, x.amin(0), x.amax(0))
    problem.descend(max_steps, 2e-3, locations)
    return points.detach()


def _choose_start(problem: Problem) -> None:
    """Keep the current length-scales, or replace them by a better multiple of the data's range.

    The likelihood is flat when they are far too short, and calls everything noise when they are
    far too long. Gradients lead out of neither.
    """
    features = problem.prior().embed(problem.rows.x).features
    kernels = [
        kernel
        for kernel in problem.modules.covar_module.modules()
        if isinstance(kernel, RBFKernel | MaternKernel) and kernel.raw_lengthscale.requires_grad
    ]
    starts = [[kernel.raw_lengthscale.clone() for kernel in kernels]]
    for factor in (0.5, 0.1, 0.02, 0.004):
        starts.append([_raw_lengthscale(kernel, features, factor) for kernel in kernels])

    def loss_at(start: list[Tensor]) -> float:
        for kernel, raw in zip(kernels, start, strict=True):
            kernel.raw_lengthscale.copy_(raw)
        value = evaluate(problem.loss)
        return math.inf if value is None else value.item()

    if math.isinf(loss_at(min(starts, key=loss_at))):
        raise ModelFittingError(
            "Expected a finite marginal likelihood at the starting hyperparameters, but could not "
            "compute one. Check that the kernel is valid on these inputs, and that each "
            "hyperparameter lies where its prior has support."
        )


def _raw_lengthscale(kernel: RBFKernel | MaternKernel, features: Tensor, factor: float) -> Tensor:
    current, ranges = kernel.raw_lengthscale.clone(), input_ranges(features, kernel)
    if current.numel() not in (1, len(ranges)):  # it reads features made by another kernel
        return current
    scale = ranges.norm() if current.numel() == 1 else ranges * math.sqrt(len(ranges))
    constraint = kernel.raw_lengthscale_constraint
    allowed = (constraint.lower_bound < factor * scale) & (factor * scale < constraint.upper_bound)
    return torch.where(allowed, constraint.inverse_transform(factor * scale), current)
