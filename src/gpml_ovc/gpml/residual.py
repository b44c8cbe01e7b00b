"""A GP on what the adapted network gets wrong. It makes the predictions calibrated.

For each task and target, in unit scale:

    f(x) ~ GP(trust * network(x),  a h(x)ᵀ h(x′) + b Matérn(x, x′) + c),    y = f(x) + N(0, σ²),

where h are the adapted network's features.
"""

import itertools
import math
from typing import NamedTuple

import torch
from linear_operator.operators import KernelLinearOperator, LinearOperator
from torch import Tensor, nn

from ..ovc.linalg import inner
from ..ovc.prior import Points, Prior
from ..ovc.process import Prediction, Process
from ..ovc.stationary import Stationary

IGNORED = 1e30
"""The noise variance of padding."""

CHANCE_OF_NOVELTY = 0.02
"""The prior probability that a new task is unlike the past ones."""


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

    def split(self, count: int) -> tuple["Outputs", "Outputs"]:
        first, rest = zip(*(t.split([count, t.shape[1] - count], dim=1) for t in self), strict=True)
        return Outputs(*first), Outputs(*rest)


class TaskPrior(Prior):
    """The GP above. A point's features carry its task's hyperparameters; the kernel has none."""

    def __init__(self, width: int) -> None:
        self.kernel = _Kernel(width)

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


class _Kernel(NamedTuple):
    width: int

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        sizes = [self.width, 1, a.shape[-1] - self.width - 1]
        x_a, amplitude_a, linear_a = first = a.split(sizes, dim=-1)
        x_b, amplitude_b, linear_b = first if a is b else b.split(sizes, dim=-1)
        matern = Stationary(2.5, a.new_ones(1), a.new_ones(()))(x_a, x_b)
        return torch.addcmul(inner(linear_a, linear_b), matern, amplitude_a * amplitude_b.mT)

    def diagonal(self, a: Tensor) -> Tensor:
        return a[..., self.width :].square().sum(-1)


def observe(points: Points, y: Tensor, mask: Tensor, noise: Tensor, width: int) -> Process:
    """The posterior given `... x k` targets at points from `TaskPrior.points`."""
    process = Process(TaskPrior(width), ())
    return process.at(points).observe(y, noise.where(mask, IGNORED)) if y.shape[-1] else process


def condition(hyper: Hyperparameters, support: Outputs, y: Tensor, mask: Tensor) -> Process:
    """The posterior of each task and target, given its `T x k x m` support."""
    points, noise = TaskPrior.points(hyper, support), hyper.noise.unsqueeze(-1)
    return observe(points, y.mT, mask.mT, noise, support.x.shape[-1])


def predict(process: Process, hyper: Hyperparameters, query: Outputs) -> Prediction:
    return process.at(TaskPrior.points(hyper, query))


def misfit(process: Process) -> Tensor | float:
    """rᵀ (K + σ² I)⁻¹ r for the support's residuals r."""
    return process.stages[0].whitened.square().sum((-2, -1)) if process.stages else 0.0


class ResidualGP(nn.Module):
    """The hyperparameters that all tasks share."""

    calibration: Tensor  # for each number of shots, the factor that makes held-out intervals cover

    def __init__(self, num_inputs: int, num_targets: int) -> None:
        super().__init__()
        # The features', the Matérn term's and the noise's
        self.log_variances = nn.Parameter(torch.tensor([-2.0, -4.0, -4.0]).repeat(num_targets, 1))
        stretch = math.log(5 / num_inputs) / 2 + 0.5
        self.log_stretch = nn.Parameter(torch.full((num_targets, num_inputs), stretch))
        self.log_confidence = nn.Parameter(torch.full((num_targets,), 3.0))
        self.register_buffer("calibration", torch.ones(65, num_targets))

    def forward(self, shift: Tensor) -> Hyperparameters:
        """The hyperparameters of tasks whose log variances are shifted by `T x m x 3`."""
        variances = (self.log_variances + shift).double().clamp_max(10).exp() + 1e-8
        feature, matern, noise = variances.unbind(-1)
        stretch = self.log_stretch.double().exp().expand(len(shift), -1, -1)
        return Hyperparameters(
            torch.ones_like(noise), feature, matern, 1e-8 + 0 * noise.detach(), noise, stretch
        )

    def task_scale(self, squares: Tensor | float, count: Tensor) -> Tensor:
        """How much rougher than usual a task's support is: a Student-t process's scale."""
        confidence = self.log_confidence.double().exp()
        return (confidence + squares) / (confidence + count)

    def calibration_at(self, count: Tensor) -> Tensor:
        """The factors for `T x m` numbers of support points."""
        return self.calibration.gather(0, count.clamp_max(len(self.calibration) - 1)).double()

    def infer(self, shift: Tensor, support: Outputs, y: Tensor, mask: Tensor) -> Hyperparameters:
        """The hyperparameters for prediction, which allow that a task may be unlike any past one.

        The learnt GP competes with itself plus a larger Matérn term, and with plain GPs that ignore
        the network. Their hyperparameters are averaged by their probability given the support. The
        result is still one GP, so it can go on absorbing data.
        """
        learnt, count = self(shift), mask.sum(1)
        one = torch.ones_like(learnt.noise)
        unit = torch.full_like(learnt.stretch, math.sqrt(5 / support.x.shape[-1]))
        confidence = self.log_confidence.double().exp()
        rivals = [
            (
                learnt._replace(
                    matern_variance=learnt.matern_variance + extra, stretch=unit * stretch
                ),
                confidence,
            )
            for extra, stretch in itertools.product((0.01, 0.1, 1.0), (1, 3, 9))
        ]
        rivals += [
            (Hyperparameters(0 * one, 1e-8 * one, one, one, noise * one, unit * stretch), 2 * one)
            for noise, stretch in itertools.product(
                (1e-4, 3e-3, 0.03, 0.3), (0.25, 0.5, 1, 2, 4, 8, 16)
            )
        ]
        # A long support settles the question well before its end.
        few = slice(None) if y.shape[1] <= 256 else _canonical_sample(support.x, mask, 256)
        evidence = Outputs(*(t[few] for t in support)), y[few], mask[few]
        contenders = [(learnt, confidence), *rivals]
        scores, scales = zip(*(_score(h, c, *evidence) for h, c in contenders), strict=True)
        prior = [1 - CHANCE_OF_NOVELTY] + [CHANCE_OF_NOVELTY / len(rivals)] * len(rivals)
        chances = (torch.stack(scores) + one.new_tensor(prior).log()[:, None, None]).softmax(0)

        candidates = [learnt.scaled(scales[0])]
        candidates += [
            hyper.scaled(scale) for (hyper, _), scale in zip(rivals, scales[1:], strict=True)
        ]
        *fields, stretches = (torch.stack(field) for field in zip(*candidates, strict=True))
        shares = (chances * fields[2]).unsqueeze(-1)  # of the Matérn term
        stretch = (shares * stretches).sum(0) / shares.sum(0)
        average = Hyperparameters._make([*((chances * f).sum(0) for f in fields), stretch])
        return average.scaled(self.calibration_at(count) ** chances[0])


def _canonical_sample(x: Tensor, mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An index of `count` observed points per task that does not depend on their order."""
    keys = (1e4 * x.sum(-1)).sin() + 3 * ~mask.any(-1)
    return torch.arange(len(x), device=x.device).unsqueeze(-1), keys.topk(
        count, largest=False
    ).indices


def _score(
    hyper: Hyperparameters, confidence: Tensor, support: Outputs, y: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """A Student-t process's log evidence and scale, with `confidence` degrees of freedom."""
    process = condition(hyper, support, y, mask)
    if not process.stages:
        return torch.zeros_like(hyper.noise), torch.ones_like(hyper.noise)
    count, squares = mask.sum(1), misfit(process)
    total = confidence + count
    score = torch.lgamma(total / 2) - torch.lgamma(confidence / 2) - count / 2 * confidence.log()
    score = score - (process.stages[0].lower.diagonal(0, -2, -1).log() * mask.mT).sum(-1)
    return score - total / 2 * torch.log1p(squares / confidence), (confidence + squares) / (
        total - 1
    ).clamp_min(1)
