"""TuRBO on our model or on an exact GP, alone or under LaMCTS's partition tree."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from sklearn.cluster import KMeans
from sklearn.svm import SVC
from torch.quasirandom import SobolEngine

from gpml_ovc import LookaheadThompsonSampling, TrustRegion

from .loops import Learner, Refitter, unit_cube


def turbo_gp(x, y):
    """An exact GP with TuRBO's bounds on its hyperparameters."""
    matern = MaternKernel(ard_num_dims=x.shape[-1], lengthscale_constraint=Interval(0.005, 2.0))
    kernel = ScaleKernel(matern, outputscale_constraint=Interval(0.05, 20.0))
    likelihood = GaussianLikelihood(noise_constraint=Interval(5e-4, 0.2))
    matern.lengthscale, kernel.outputscale, likelihood.noise = 0.5, 1.0, 0.005
    return SingleTaskGP(x, y, likelihood=likelihood, covar_module=kernel)


SIDES = {
    "ours": (partial(Learner, 50), partial(LookaheadThompsonSampling, depth=0)),
    "ours, look-ahead": (partial(Learner, 50), partial(LookaheadThompsonSampling, depth=4)),
    "exact": (partial(Refitter, turbo_gp, 50), MaxPosteriorSampling),
}


@dataclass
class Search:
    """Maximises `objective` over the unit cube, and keeps all that it has evaluated."""

    objective: object
    x: torch.Tensor
    y: torch.Tensor

    @classmethod
    def of(cls, objective, width, device):
        return cls(objective, *torch.empty(0, width + 1, device=device).split(width, dim=-1))

    def evaluate(self, x):
        y = x.new_tensor([[self.objective(point)] for point in x.numpy(force=True)])
        self.x, self.y = torch.cat([self.x, x]), torch.cat([self.y, y])
        return y

    def spread(self, count):
        return SobolEngine(self.x.shape[-1], scramble=True).draw(count).to(self.x)

    def turbo(self, side, new, q, budget, clock, **options):
        """One trust region from the points `new`, until it collapses or the budget is spent."""
        learner, sampler = SIDES[side][0](), SIDES[side][1]
        width = new.shape[-1]
        region = TrustRegion(unit_cube(width, new.device), **options)
        while True:
            y = self.evaluate(new)
            yield len(self.x), self.y.max()
            if len(self.x) >= budget or region.update(new, y).is_collapsed:
                return
            with clock, torch.no_grad():
                with torch.enable_grad():
                    gp = learner.observe(new, y)
                candidates = region.candidates(gp, min(100 * width, 5000, 50 * budget))
                new = sampler(gp, replacement=False)(candidates, num_samples=q)

    def in_best_leaf(self, count, leaf_size, exploration):
        """Points in the leaf that LaMCTS descends to (Wang, Fonseca and Tian, 2020)."""
        x, y = 2 * self.x.numpy(force=True) - 1, self.y.numpy(force=True)
        points = self.spread(2**14)
        while len(x) > leaf_size:
            is_first = KMeans(2, random_state=0).fit_predict(np.hstack([x, y])) == 0
            boundary = SVC(kernel="poly").fit(x, is_first)
            sides = boundary.predict(x)
            if sides.all() or not sides.any():
                break
            bounds = [
                y[sides == side].mean()
                + 2 * exploration * math.sqrt(2 * math.sqrt(len(x)) / (sides == side).sum())
                for side in (False, True)
            ]
            side = bounds[1] > bounds[0]
            inside = boundary.predict(2 * points.numpy(force=True) - 1) == side
            if inside.sum() < count:
                break
            x, y, points = x[sides == side], y[sides == side], points[inside.nonzero()[0]]
        return points[:count]
