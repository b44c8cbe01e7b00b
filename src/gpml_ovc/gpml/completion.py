"""Filling in a task's outputs at common inputs, from its own points and what all tasks share."""

import itertools
import math

import torch
from torch import Tensor, nn

from ..ovc import algebra
from ..ovc.linalg import add_diagonal, cholesky, dot, eye_like, squared_norms, whiten
from ..ovc.pivoting import Pivoting, even_sample
from ..ovc.stationary import Stationary
from .scaling import Scaling
from .tasks import TaskBatch, Tasks

PRIOR_TASKS = 2
"""The learnt covariance is shrunk toward the plain kernel's, with the weight of this many tasks."""


class Completion(nn.Module):
    """A frozen sparse GP, f(x) = φ(x)ᵀ v, whose prior v ~ N(mean, root rootᵀ) is learnt.

    Each target has its own prior and noise. Together, the tasks reveal shapes that none shows
    alone.
    """

    pivots: Tensor
    stretch: Tensor
    mean: Tensor
    root: Tensor
    noise: Tensor

    def __init__(self, scaling: Scaling, pivots: Tensor, stretch: float, noise: float) -> None:
        super().__init__()
        self.scaling, count, size = scaling, len(scaling.y_mean), len(pivots)
        self.register_buffer("pivots", pivots)
        self.register_buffer("stretch", pivots.new_full((1,), stretch))
        self.register_buffer("mean", pivots.new_zeros(count, size))
        self.register_buffer("root", eye_like(pivots.mT).repeat(count, 1, 1))
        self.register_buffer("noise", pivots.new_full((count,), noise))

    @classmethod
    def fit(cls, tasks: Tasks, num_pivots: int, num_steps: int = 40) -> "Completion":
        """Choose the kernel by marginal likelihood, then learn the prior by EM."""
        scaling = Scaling.of(tasks)
        batch = scaling(tasks.padded(), torch.float64)
        inputs = scaling.inputs(tasks.x, torch.float64).unique(dim=0)
        inputs = inputs[even_sample(len(inputs), 1024, inputs.device)]
        unit = math.sqrt(5 / tasks.num_inputs)
        covariance = Stationary(2.5, inputs.new_full((1,), unit), inputs.new_ones(()))(
            inputs, inputs
        )
        pivots = inputs[Pivoting(add_diagonal(covariance, 1e-10)).order[:num_pivots]]

        few = batch.select(even_sample(len(tasks), 64, inputs.device))
        grid = itertools.product((0.25, 0.5, 1, 2, 4, 8), (1e-3, 0.03, 0.3))
        models = [cls(scaling, pivots, unit * stretch, noise) for stretch, noise in grid]
        model = max(models, key=lambda m: m._infer(few, *m._features(few.x))[1].item())
        features = model._features(batch.x)
        for _ in range(num_steps):
            model._improve(batch, *features)
        return model

    def forward(self, batch: TaskBatch) -> Tensor:
        """The `T x m x pivots` posterior means, in the user's units."""
        batch = self.scaling(batch, torch.float64)
        means = self._infer(batch, *self._features(batch.x))[0].mean
        values = means @ self._features(self.pivots.double())[0].mT
        return self.scaling.targets(values.mT).mT

    def _features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """φ(x), and the variance that the pivots leave unexplained."""
        pivots = self.pivots.double()
        kernel = Stationary(2.5, self.stretch.double(), pivots.new_ones(()))
        features = whiten(kernel(x, pivots), cholesky(add_diagonal(kernel(pivots, pivots), 1e-10)))
        return features, (1 - squared_norms(features)).clamp_min(0)

    def _infer(
        self, batch: TaskBatch, features: Tensor, unexplained: Tensor
    ) -> tuple[algebra.Moments, Tensor]:
        """q(v) for each task and target, and twice the log marginal likelihood up to a constant."""
        y, mask = batch.y.mT, batch.mask.mT
        noise = self.noise.double().unsqueeze(-1) + unexplained.unsqueeze(1)
        weighted = features.unsqueeze(1) * (mask / noise).unsqueeze(-1)
        sums = algebra.Sums(dot(weighted.mT, y), weighted.mT @ features.unsqueeze(1))
        moments = algebra.absorb_sums(algebra.Moments(self.mean.double(), self.root.double()), sums)
        # Under the prior N(0, I), before EM has changed it
        misfit = (mask * (y.square() / noise + noise.log())).sum() - (sums.c * moments.mean).sum()
        return moments, 2 * moments.root.diagonal(0, -2, -1).abs().log().sum() - misfit

    def _improve(self, batch: TaskBatch, features: Tensor, unexplained: Tensor) -> None:
        """One step of expectation maximisation."""
        means, roots = self._infer(batch, features, unexplained)[0]
        total = len(means) + PRIOR_TASKS
        self.mean = means.sum(0) / total
        spread = torch.cat([roots, (means - self.mean).unsqueeze(-1)], dim=-1)
        scatter = torch.einsum("tmik,tmjk->mij", spread, spread)
        self.root = cholesky(add_diagonal(scatter, PRIOR_TASKS) / total)
        errors = (batch.y.mT - means @ features.mT).square()
        errors = errors + squared_norms(features.unsqueeze(1) @ roots) - unexplained.unsqueeze(1)
        mask = batch.mask.mT
        self.noise = ((errors * mask).sum((0, 2)) / mask.sum((0, 2))).clamp_min(1e-6)
