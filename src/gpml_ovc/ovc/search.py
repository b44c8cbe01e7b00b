"""The search for the Gaussian *sites* that stand for non-Gaussian rows.

A site is a pseudo-observation of f with precision λ. At the optimum of the ELBO, each row's site
has the slope g = ∂E/∂μ and the curvature λ = -2 ∂E/∂v of E = E_q[log p(y | f)], where q(f) = N(μ,
v) is the posterior given all the sites. Moving there is a natural-gradient step. Laplace's method
is the same search with v taken as zero in E.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .linalg import (
    JITTER,
    add_diagonal,
    cholesky,
    dot,
    eye_like,
    gram,
    inner,
    squared_norms,
    unwhiten_dual,
    whiten,
)
from .observer import Observer
from .process import Prediction, Process
from .rows import Rows
from .summary import Located, Summary

TOLERANCE = 1e-7
"""A search ends when no site is further than this from its target, in squared deviations."""
MAX_STEPS = 400


class SiteError(RuntimeError):
    """The search for sites did not converge."""


class Belief(NamedTuple):
    """What is known before the rows: f = mean + root z + ε, for z ~ N(0, I) and independent ε."""

    mean: Tensor  # ... x n
    root: Tensor  # ... x n x r
    unexplained: Tensor | float = 0.0  # the variance of ε

    @classmethod
    def of_prediction(cls, prediction: Prediction, jitter: float = JITTER) -> "Belief":
        variance = prediction.process.prior.variance(prediction.points.features)
        return cls(
            prediction.mean(),
            cholesky(add_diagonal(prediction.covariance(), jitter * variance), variance),
        )

    @classmethod
    def of_summary(cls, summary: Summary, located: Located) -> "Belief":
        """Many rows meet f only through the inducing points, as they will in the summary."""
        if located.features.shape[-2] <= 64:
            return cls.of_prediction(Process.of(summary).at_located(located))
        level, features, unexplained = cls.of_prior(located)
        root = features @ summary.moments.root
        if root.shape[-2] < root.shape[-1]:  # a square root makes each step O(n³), not O(M³)
            root = cholesky(add_diagonal(inner(root, root), JITTER * squared_norms(root)))
        return cls(level + dot(features, summary.moments.mean), root, unexplained)

    @classmethod
    def of_prior(cls, located: Located) -> "Belief":
        """With z as the whitened inducing values."""
        return cls(located.points.mean, located.features, located.unexplained)


class Posterior(NamedTuple):
    """q(z), and its marginals at the rows."""

    z: Tensor  # its mean
    lower: Tensor  # the Cholesky factor of its precision
    divergence: Tensor  # KL[q(z) ‖ N(0, I)]
    shift: Tensor  # of the mean of f
    variance: Tensor  # of f, as far as it comes from z


class Iterate(NamedTuple):
    """Sites exp(h δ - λ δ²/2) on δ = f - belief.mean, and the posterior q(z) that they give."""

    h: Tensor
    precision: Tensor
    next_h: Tensor
    next_precision: Tensor
    objective: Tensor
    distance: Tensor  # from these sites to the next
    excess: Tensor  # of the next precision over the true curvature
    q: Posterior


class Search:
    """The sites of some rows. Rows whose labels are NaN are Gaussian, and stay as they are."""

    def __init__(self, observer: Observer, belief: Belief, rows: Rows) -> None:
        assert rows.labels is not None
        self.observer, self.belief, self.rows, self.labels = observer, belief, rows, rows.labels
        self.variance = (squared_norms(belief.root.detach()) + belief.unexplained).detach() + 1e-100
        self.least_precision = 1e-8 / self.variance
        self.other_variance = belief.unexplained + 1e-12 * self.variance  # than that from z
        fixed = rows.labels[..., 0].isnan()
        self.fixed = fixed if fixed.any() else None
        if self.fixed is not None:
            self.labels = rows.labels.where(~fixed.unsqueeze(-1), rows.labels[~fixed][0])
        if torch.is_inference_mode_enabled():  # autograd cannot use tensors made in that mode
            with torch.inference_mode(False):
                self.labels = self.labels.clone()
                self.fixed = None if self.fixed is None else self.fixed.clone()

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        """E_q[log p(y | f)] for each row."""
        value = self.observer.expected_log_prob(mean, variance, self.labels)
        if self.fixed is None:
            return value
        y, noise = (t.where(self.fixed, 1.0) for t in (self.rows.y, self.rows.noise))
        return value.where(~self.fixed, -((y - mean).square() + variance) / (2 * noise))

    def marginals(self, z: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
        """The change in the mean of f, and the variance that comes from z."""
        return dot(self.belief.root, z), squared_norms(whiten(self.belief.root, lower))

    def visit(self, h: Tensor, precision: Tensor) -> Iterate:
        root, weight = self.belief.root, self.rows.weight
        total_h, total = (h, precision) if weight is None else (h * weight, precision * weight)
        # q(z) has precision P = I + Aᵀ Λ A and mean P⁻¹ Aᵀ h
        lower = cholesky(add_diagonal(gram(root * total.unsqueeze(-1), root), 1.0))
        z = unwhiten_dual(whiten(dot(root.mT, total_h).unsqueeze(-2), lower), lower).squeeze(-2)
        shift, variance = self.marginals(z, lower)
        divergence = z.square().sum(-1)
        if self.observer.method == "natural":
            log_determinant = lower.diagonal(0, -2, -1).log().sum(-1)
            divergence = (divergence - (total * variance).sum(-1)).add(log_determinant, alpha=2)
        return self._assess(h, precision, Posterior(z, lower, divergence / 2, shift, variance))

    def visit_belief(self) -> Iterate:
        """`visit` with next to no sites, which needs no factorisation."""
        mean, root, _ = self.belief
        h = torch.zeros_like(mean + self.labels[..., 0] + self.variance)
        z = root.new_zeros(*h.shape[:-1], root.shape[-1])
        q = Posterior(z, eye_like(root).expand(*z.shape, -1), z.sum(-1), h, h + squared_norms(root))
        return self._assess(h, self.least_precision.expand_as(h), q)

    def _assess(self, h: Tensor, precision: Tensor, q: Posterior) -> Iterate:
        """Where these sites lead next."""
        (_, _, divergence, shift, variance), weight = q, self.rows.weight
        mean, at_variance = self.belief.mean, variance + self.other_variance
        if self.observer.method == "laplace":
            at_variance = 1e-6 * at_variance.detach()  # a finite difference
        keep_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            at = [
                t if t.requires_grad else t.clone().requires_grad_()
                for t in torch.broadcast_tensors(mean + shift, at_variance)
            ]
            at = [t.clone() for t in at] if keep_graph else at
            expected = self.expected(*at)
            slope, by_variance = torch.autograd.grad(expected.sum(), at, create_graph=keep_graph)
        # Where the likelihood is not log-concave, as at an outlier: a slope but no precision.
        curvature = -2 * by_variance
        next_precision = torch.maximum(curvature, self.least_precision)
        next_h = torch.addcmul(slope, next_precision, shift)
        pull, stiffening = (
            torch.addcmul(slope - h, precision, shift),
            (next_precision - precision) * variance,
        )
        distance = torch.addcmul(stiffening.square(), pull.square(), variance)
        excess = (next_precision - curvature) * (self.observer.method == "natural")
        if weight is not None:
            expected, excess, distance = (
                expected * weight,
                excess * weight,
                distance * weight.square(),
            )
        objective = expected.detach().sum(-1) - divergence
        return Iterate(
            h, precision, next_h, next_precision, objective, distance.amax(-1), excess, q
        )

    def start(self) -> Iterate:
        """The rows' present sites, or none. Heavy-tailed rows start as believed, unless far out."""
        rows, is_new = self.rows, self.rows.noise.isnan()
        error, cold, width = rows.y - self.belief.mean, self.least_precision, None
        if not self.observer.is_probit:
            width = self.observer.location_scale(error, self.labels[..., 1:])
        if width is not None:
            believed = error.square() < 16 * (self.variance + width.square())
            cold = cold.where(~believed, width.square().reciprocal())
        elif 2 * is_new.sum() > is_new.numel() and self.fixed is None:
            return self.visit_belief()
        precision = torch.where(is_new, cold, rows.noise.reciprocal())
        h = precision * error
        return self.visit(h, precision.expand_as(h))

    def _scoring_step(self) -> Iterate:
        """For a belief so wide that its tails make a row impossible: one step from its mean."""
        with torch.inference_mode(False), torch.enable_grad():
            f = (self.belief.mean + 0 * self.labels[..., 0]).detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.observer.log_prob(f, self.labels).sum(), f)
        noise = self.observer.fantasy_noise(f.detach(), 0 * slope, self.labels[..., 1:])
        return self.visit(slope, noise.reciprocal())

    def run(self, tolerance: float = TOLERANCE) -> Iterate:
        """Natural-gradient steps, shortened whenever one does not help."""
        with torch.no_grad():
            best = self.start()
            for fallback in (self.visit_belief, self._scoring_step):
                if (is_sound := (best.objective + best.distance).isfinite()).all():
                    break
                best = _choose(is_sound, best, fallback())
            rate = torch.ones_like(best.objective)
            for _ in range(MAX_STEPS):
                if ((best.distance < tolerance) | (rate < 1e-14)).all():
                    break
                trial = self._try(best, rate.unsqueeze(-1))
                rounding = 1e-13 * best.objective.abs() + 1e-9
                # Where a precision is held at its floor, the variance is not ours to improve.
                gain = trial.objective - best.objective
                gain = gain - (best.excess * (trial.q.variance - best.q.variance)).sum(-1) / 2
                helps = (gain > rounding) | ((gain > -rounding) & (trial.distance < best.distance))
                helps = helps & trial.distance.isfinite()
                rate = torch.where(helps, (rate * 2).clamp_max(1), rate / 4)
                best = trial if helps.all() else _choose(helps, trial, best)
        if not (best.distance < 1e-2).all():
            raise SiteError(
                f"Expected the Gaussian approximation of {type(self.observer.likelihood).__name__} "
                "to converge, but it did not, even with damping. Nothing was changed. Check that "
                "its log_prob is smooth in f, and that the prior's scale suits the targets."
            )
        return best

    def _try(self, at: Iterate, rate: Tensor) -> Iterate:
        try:
            return self.visit(
                at.h.lerp(at.next_h, rate), at.precision.lerp(at.next_precision, rate)
            )
        except (ValueError, NotPSDError):  # so far out that the likelihood refuses its parameters
            return at._replace(objective=torch.full_like(at.objective, -math.inf))

    def sites(self) -> Rows:
        """The rows with their sites, which are differentiable in the belief."""
        found = self.run()
        h, precision = found.h, found.precision
        if torch.is_grad_enabled() and any(
            t.requires_grad for t in (*self.belief[:2], self.labels)
        ):
            # At a fixed point, damped steps keep the values while their derivatives converge.
            for _ in range(30):
                step = self.visit(h, precision)
                h, precision = h.lerp(step.next_h, 0.6), precision.lerp(step.next_precision, 0.6)
        return self.as_rows(h, precision)

    def as_rows(self, h: Tensor, precision: Tensor) -> Rows:
        return replace(self.rows, y=self.belief.mean + h / precision, noise=precision.reciprocal())

    def bound(self, at: Iterate) -> Tensor:
        """The ELBO at a fixed q(z). At the optimal q, its gradient is that of the optimal ELBO."""
        shift, variance = self.marginals(at.q.z, at.q.lower)
        variance = variance + self.other_variance
        return self.expected(self.belief.mean + shift, variance).sum(-1) - at.q.divergence


def _choose(first: Tensor, a: Iterate, b: Iterate) -> Iterate:
    if not first.any():
        return b

    def pick(x: Tensor, y: Tensor) -> Tensor:
        return x.where(first.view(*first.shape, *[1] * (x.dim() - first.dim())), y)

    return Iterate._make([*map(pick, a[:-1], b[:-1]), Posterior(*map(pick, a.q, b.q))])
