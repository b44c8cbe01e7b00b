"""Learning hyperparameters and inducing points from the rows that a model holds."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from botorch.exceptions.errors import ModelFittingError
from botorch.models.transforms.input import AffineInputTransform
from gpytorch.kernels import MaternKernel, RBFKernel
from torch import Tensor

from ..ovc.kernels import is_smooth_stationary
from ..ovc.linalg import spread_of
from ..ovc.pivoting import even_sample
from ..ovc.rows import Rows
from ..ovc.stream import Policy, elect
from ..ovc.summary import Summary
from .defaults import AdaptiveMatern, input_ranges
from .module_prior import ModulePrior, Modules
from .objectives import collapsed_bound, log_evidence, log_hyperprior, variational_bound
from .optimiser import Coordinate, evaluate, hyperparameter_coordinates, minimise
from .settings import Settings

MAX_ROWS = 4096
"""Hyperparameters are learnt from an even sample of at most this many rows, or 16 per point."""
MAX_EXACT_ROWS = 1280
BLOCK_ROWS = 256


@dataclass
class Problem:
    """Hyperparameters to learn, in place.

    Attributes:
        modules: Holds them.
        rows: The data. Their sites, if any, follow the search.
        settings: The model's.
        inducing_points: Those of the bound.
        report: Called with the loss per row after each step.
        blocks: If given, the objective is the sum of the exact GP's over these sets of rows.
    """

    modules: Modules
    rows: Rows
    settings: Settings
    inducing_points: Tensor
    report: Callable[[float], None]
    blocks: list[Rows] | None = None

    def prior(self) -> ModulePrior:
        return ModulePrior(self.modules, self.inducing_points, self.settings)

    def loss(self) -> Tensor:
        prior, count = self.prior(), len(self.rows)
        if prior.observer is not None:
            points = None if self.blocks else self.inducing_points
            value, self.rows = variational_bound(prior, prior.observer, points, self.rows)
        elif self.blocks:
            value = torch.stack([log_evidence(prior, rows) for rows in self.blocks]).sum()
            count = sum(map(len, self.blocks))
        else:
            value = collapsed_bound(prior, self.inducing_points, self.rows)
        return -(value + log_hyperprior(self.modules)) / count

    def sample(self, count: int) -> "Problem":
        return replace(self, rows=self.rows[even_sample(len(self.rows), count, self.rows.x.device)])

    def inputs(self) -> Tensor:
        return self.rows.unpaired(self.inducing_points.shape[-1]).x

    def descend(self, max_steps: int, tolerance: float, *more: Coordinate) -> None:
        prior = self.prior()
        deviation = prior.kernel.diagonal(prior.embed(self.inputs()[:64]).features).mean().sqrt()
        coordinates = [*hyperparameter_coordinates(self.modules, deviation / prior.scale), *more]
        # One wild trial of a line search can cost a search for sites hundreds of steps.
        reach = math.inf if prior.observer is None else 10.0
        minimise(self.loss, coordinates, max_steps, tolerance, self.report, reach)

    def pivots(self, policy: Policy) -> Tensor:
        """Inducing points chosen afresh under the present hyperparameters."""
        chosen = elect(
            Summary.of_nothing(self.prior(), self.inducing_points[:0]), self.rows, policy
        )
        assert chosen is not None
        return chosen[0]


def fit_exact(problem: Problem, max_steps: int) -> None:
    """Maximise the exact marginal likelihood, or under another likelihood the dense ELBO."""
    problem.blocks = problem.blocks or [problem.rows]
    _choose_start(problem)
    problem.descend(max_steps, 1e-4)
    _choose_smoothness(problem, max_steps)


def fit_sequence(problem: Problem, max_steps: int) -> None:
    """Maximise the exact marginal likelihoods of the newest runs of rows, and of a sample of all.

    On a path, the next row is predicted from the newest ones, which the model holds exactly. The
    bound cannot see that, and would call all that the inducing points miss noise.
    """
    rows = problem.rows[-4 * BLOCK_ROWS :]
    problem.blocks = [
        rows[max(end - BLOCK_ROWS, 0) : end] for end in range(len(rows), 0, -BLOCK_ROWS)
    ]
    if len(problem.rows) > 2 * BLOCK_ROWS:
        problem.blocks.append(problem.sample(BLOCK_ROWS).rows)
    fit_exact(problem, max_steps)


def fit_sparse(problem: Problem, relocate: bool, max_steps: int) -> Tensor:
    """Maximise the bound. Returns the inducing points, new ones if `relocate`."""
    policy = problem.settings.policy
    is_automatic = relocate and policy.tolerance is not None
    is_few = len(problem.rows) <= min(1.25 * policy.budget, MAX_EXACT_ROWS)
    if is_automatic and is_few and problem.rows.labels is None:
        # The points can come close to the exact GP, whose likelihood costs less than their bound.
        fit_exact(problem, max_steps)
        return problem.pivots(policy)
    rough = problem.sample(max(1024, 2 * len(problem.inducing_points)))
    if is_automatic:  # too few points would hide any fine structure
        rough.inducing_points = rough.pivots(replace(policy, tolerance=None))
    _choose_start(rough)
    rough.descend(min(max_steps, 15), 1e-3)
    _choose_smoothness(rough, min(max_steps, 15))
    points = problem.pivots(policy) if relocate else problem.inducing_points
    problem = replace(problem, inducing_points=points).sample(max(MAX_ROWS, 16 * len(points)))

    prior = problem.prior()
    transform = prior.input_transform
    is_affine = transform is None or isinstance(transform, AffineInputTransform)
    if not (relocate and is_affine and is_smooth_stationary(prior.kernel)):
        problem.descend(max_steps, 1e-3)
        return points
    # Each point sees about 1/M of the rows, so its steps must be √M times longer.
    x = problem.inputs()
    unit = 0.3 * math.sqrt(len(points)) * spread_of(x)
    locations = Coordinate.linear(points.requires_grad_(), unit, x.amin(0), x.amax(0))
    problem.descend(max_steps, 2e-3, locations)
    return points.detach()


def _choose_smoothness(problem: Problem, max_steps: int) -> None:
    """Move the default kernel along Matérn 5/2, 3/2 and 1/2 for as long as that pays."""
    kernel = next((m for m in problem.modules.modules() if isinstance(m, AdaptiveMatern)), None)
    if kernel is None or len(problem.rows) < 32 or not kernel.raw_lengthscale.requires_grad:
        return

    def cost() -> float:  # in nats, and 3 more for each step rougher
        value = evaluate(problem.loss)
        return math.inf if value is None else value.item() * len(problem.rows) - 3 * kernel.nu

    first, least, best = kernel.nu, cost(), deepcopy(problem.modules.state_dict())
    for step in (-1, 1):
        while 0.5 <= kernel.nu + step <= 2.5:
            kernel.nu += step
            problem.descend(max_steps, 3e-3)
            if (value := cost()) >= least:
                break
            least, best = value, deepcopy(problem.modules.state_dict())
        problem.modules.load_state_dict(best)
        if kernel.nu != first:
            return


def _choose_start(problem: Problem) -> None:
    """Keep the current length-scales, or replace them by a better multiple of the data's range.

    The likelihood is flat when they are far too short, and calls everything noise when they are
    far too long. Gradients lead out of neither.
    """
    features = problem.prior().embed(problem.inputs()).features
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
