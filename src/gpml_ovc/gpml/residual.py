"""A GP on what the adapted network gets wrong. It makes the predictions calibrated.

For each task and target, in unit scale:

    f(x) ~ GP(trust * network(x),  a h(x)ᵀ h(x′) + b Matérn(x, x′) + c),    y = f(x) + N(0, σ²),

where h are the adapted network's features.
"""

import math
from typing import NamedTuple

import torch
from linear_operator.operators import KernelLinearOperator, LinearOperator
from torch import Tensor, nn
from torch.nn.functional import pad

from ..ovc.kernels import KernelFunction
from ..ovc.linalg import inner, squared_norms
from ..ovc.prior import Points, Prior
from ..ovc.process import Prediction, Process
from ..ovc.stationary import Stationary
from .tasks import TaskBatch

IGNORED = 1e30
"""The noise variance of padding."""


class Hyperparameters(NamedTuple):
    """Each is `T x m`, apart from the `T x m x d` inverse length-scales."""

    trust: Tensor
    feature_variance: Tensor
    matern_variance: Tensor
    level_variance: Tensor
    noise: Tensor
    stretch: Tensor

    def scaled(self, factor: Tensor) -> "Hyperparameters":
        """With all variances multiplied by `factor`."""
        return Hyperparameters._make([self.trust, *(v * factor for v in self[1:5]), self.stretch])


class Outputs(NamedTuple):
    """The adapted networks at `T x n x d` inputs, in float64."""

    x: Tensor
    values: Tensor  # T x n x m
    features: Tensor  # T x n x H

    def first(self, count: int) -> "Outputs":
        return Outputs(*(tensor[:, :count] for tensor in self))


class TaskPrior(Prior):
    """The GP above. A point's features carry its task's hyperparameters; the kernel has none."""

    def __init__(self, kernel: KernelFunction) -> None:
        self.kernel = kernel

    def embed(self, x: Tensor) -> Points:
        raise NotImplementedError("A task's points come from `points`.")

    @staticmethod
    def points(hyper: Hyperparameters, outputs: Outputs) -> Points:
        """`T x m x n` points."""
        x, values, features = outputs
        shape = (*hyper.noise.shape, x.shape[1], 1)
        columns = [
            x.unsqueeze(1) * hyper.stretch.unsqueeze(-2),
            hyper.matern_variance.sqrt()[..., None, None].expand(shape),
            hyper.level_variance.sqrt()[..., None, None].expand(shape),
            features.unsqueeze(1) * hyper.feature_variance.sqrt()[..., None, None],
        ]
        return Points(torch.cat(columns, dim=-1), hyper.trust.unsqueeze(-1) * values.mT)

    def lazy_covariance(self, features: Tensor) -> LinearOperator:
        return KernelLinearOperator(features, features, self.kernel)


def unit_matern(a: Tensor, b: Tensor) -> Tensor:
    """Matérn-5/2 of unit variance, on inputs that are already stretched."""
    return Stationary(2.5, a.new_ones(1), a.new_ones(()))(a, b)


class FeatureKernel(NamedTuple):
    """The kernel on `TaskPrior.points`, whose inputs have `width` columns."""

    width: int

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        sizes = [self.width, 1, a.shape[-1] - self.width - 1]
        x_a, amplitude_a, linear_a = first = a.split(sizes, dim=-1)
        x_b, amplitude_b, linear_b = first if a is b else b.split(sizes, dim=-1)
        matern = unit_matern(x_a, x_b)
        return torch.addcmul(inner(linear_a, linear_b), matern, amplitude_a * amplitude_b.mT)

    def diagonal(self, a: Tensor) -> Tensor:
        return a[..., self.width :].square().sum(-1)


class _Table:
    """The kernel against the support alone, on features [k(x, support), k(x, x)].

    Marginals need no more, and one matrix for all points halves autograd's steps.
    """

    @staticmethod
    def points(hyper: Hyperparameters, outputs: Outputs, shots: int) -> Points:
        x, values, features = outputs
        a, b, c = (variance[..., None, None] for variance in hyper[1:4])
        x = x.unsqueeze(1) * hyper.stretch.unsqueeze(-2)
        own = squared_norms(features).unsqueeze(-1)
        linear = torch.cat([inner(features, features[:, :shots]), own], dim=-1).unsqueeze(1)
        matern = pad(unit_matern(x, x[..., :shots, :]), (0, 1), value=1.0)
        table = torch.addcmul(c, a, linear).addcmul(b, matern)
        return Points(table, hyper.trust.unsqueeze(-1) * values.mT)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a[..., :-1]

    def diagonal(self, a: Tensor) -> Tensor:
        return a[..., -1]


def at_queries(
    kernel: KernelFunction, points: Points, y: Tensor, mask: Tensor, noise: Tensor
) -> Prediction:
    """Given `... x k` targets at the first k points, the posterior at the others."""
    sizes = [y.shape[-1], points.mean.shape[-1] - y.shape[-1]]
    seen, asked = map(Points, points.features.split(sizes, -2), points.mean.split(sizes, -1))
    process = Process(TaskPrior(kernel), ())
    if y.shape[-1]:
        process = process.at(seen).observe(y, noise.where(mask, IGNORED))
    return process.at(asked)


def marginals(
    hyper: Hyperparameters, outputs: Outputs, support: TaskBatch
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The queries' `T x n x m` means and noisy variances, and the support's rᵀ (K + σ² I)⁻¹ r.

    The `outputs` are at the support and then at the queries.
    """
    noise, y = hyper.noise.unsqueeze(-1), support.y.double().mT
    points = _Table.points(hyper, outputs, y.shape[-1])
    prediction = at_queries(_Table(), points, y, support.mask.mT, noise)
    stages = prediction.process.chain
    misfit = stages[0].whitened.square().sum((-2, -1)) if stages else 0.0
    return prediction.mean().mT, (prediction.variance() + noise).mT, misfit


class ResidualGP(nn.Module):
    """The hyperparameters that all tasks share."""

    calibration: Tensor  # for each number of shots, the factor that makes held-out intervals cover
    novelty: Tensor  # the prior probability that a new task is unlike the past ones
    own_units: Tensor  # whether it was trained on tasks that were each standardised

    def __init__(self, num_inputs: int, num_targets: int) -> None:
        super().__init__()
        # The features', the Matérn term's and the noise's
        self.log_variances = nn.Parameter(torch.tensor([-2.0, -4.0, -4.0]).repeat(num_targets, 1))
        stretch = math.log(5 / num_inputs) / 2 + 0.5
        self.log_stretch = nn.Parameter(torch.full((num_targets, num_inputs), stretch))
        self.log_confidence = nn.Parameter(torch.full((num_targets,), 3.0))
        self.register_buffer("calibration", torch.ones(65, num_targets))
        self.register_buffer("novelty", torch.tensor(0.5))
        self.register_buffer("own_units", torch.tensor(False))

    def forward(self, shift: Tensor) -> Hyperparameters:
        """The hyperparameters of tasks whose log variances are shifted by `T x m x 3`."""
        variances = (self.log_variances + shift).double().clamp_max(10).exp() + 1e-8
        feature, matern, noise = variances.unbind(-1)
        stretch = self.log_stretch.double().exp().expand(len(shift), -1, -1)
        return Hyperparameters(
            torch.ones_like(noise), feature, matern, 1e-8 + 0 * noise.detach(), noise, stretch
        )

    @property
    def confidence(self) -> Tensor:
        """The degrees of freedom of the Student-t process."""
        return self.log_confidence.double().exp()

    def task_scale(self, squares: Tensor | float, count: Tensor) -> Tensor:
        """How much rougher than usual a task's support is: a Student-t process's scale."""
        confidence = self.confidence
        return (confidence + squares) / (confidence + count)

    def calibration_at(self, count: Tensor) -> Tensor:
        """The factors for `T x m` numbers of support points."""
        return self.calibration.gather(0, count.clamp_max(len(self.calibration) - 1)).double()
