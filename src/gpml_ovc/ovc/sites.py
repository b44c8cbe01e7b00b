"""Turning non-Gaussian rows into Gaussian *sites*, which the rest of the algebra can absorb.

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
from torch.distributions import Normal

from .linalg import (
    JITTER,
    add_diagonal,
    cholesky,
    dot,
    gram,
    inner,
    squared_norms,
    unwhiten_dual,
    whiten,
)
from .observer import Observer, spread_nodes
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


class Iterate(NamedTuple):
    """Sites exp(h δ - λ δ²/2) on δ = f - belief.mean, and the posterior q(z) that they give."""

    h: Tensor
    precision: Tensor
    next_h: Tensor
    next_precision: Tensor
    objective: Tensor
    distance: Tensor  # from these sites to the next
    variance: Tensor
    excess: Tensor  # of the next precision over the true curvature
    z: Tensor  # the mean of q(z)
    lower: Tensor  # the Cholesky factor of its precision
    divergence: Tensor  # KL[q(z) ‖ N(0, I)]


class Search:
    """The sites of some rows. Rows whose labels are NaN are Gaussian, and stay as they are."""

    def __init__(self, observer: Observer, belief: Belief, rows: Rows) -> None:
        assert rows.labels is not None
        self.observer, self.belief, self.rows, self.labels = observer, belief, rows, rows.labels
        self.variance = (squared_norms(belief.root.detach()) + belief.unexplained).detach() + 1e-100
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
        (mean, root, unexplained), weight = self.belief, self.rows.weight
        total_h, total = (h, precision) if weight is None else (h * weight, precision * weight)
        # q(z) has precision P = I + Aᵀ Λ A and mean P⁻¹ Aᵀ h
        lower = cholesky(add_diagonal(gram(root * total.unsqueeze(-1), root), 1.0))
        z = unwhiten_dual(whiten(dot(root.mT, total_h).unsqueeze(-2), lower), lower).squeeze(-2)
        shift, variance = self.marginals(z, lower)
        divergence, at_variance = (
            z.square().sum(-1) / 2,
            variance + unexplained + 1e-12 * self.variance,
        )
        if self.observer.method == "laplace":
            at_variance = 1e-6 * at_variance.detach()  # a finite difference
        else:
            log_determinant = lower.diagonal(0, -2, -1).log().sum(-1)
            divergence = divergence + log_determinant - (total * variance).sum(-1) / 2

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
        next_precision = torch.maximum(-2 * by_variance, 1e-8 / self.variance)
        next_h = torch.addcmul(slope, next_precision, shift)
        pull, stiffening = slope - h + precision * shift, (next_precision - precision) * variance
        distance = pull.square() * variance + stiffening.square()
        excess = (next_precision + 2 * by_variance) * (self.observer.method == "natural")
        if weight is not None:
            expected, excess, distance = (
                expected * weight,
                excess * weight,
                distance * weight.square(),
            )
        objective = expected.detach().sum(-1) - divergence
        return Iterate(
            h,
            precision,
            next_h,
            next_precision,
            objective,
            distance.amax(-1),
            variance,
            excess,
            z,
            lower,
            divergence,
        )

    def start(self) -> tuple[Tensor, Tensor]:
        """The rows' present sites, or none. Heavy-tailed rows start as believed, unless far out."""
        rows, error = self.rows, self.rows.y - self.belief.mean
        precision, is_new = rows.noise.reciprocal(), rows.noise.isnan()
        width = (
            self.observer.location_scale(error, self.labels[..., 1:])
            if not self.observer.is_probit
            else None
        )
        cold = 1e-8 / self.variance
        if width is not None:
            believed = error.square() < 16 * (self.variance + width.square())
            cold = cold.where(~believed, width.square().reciprocal())
        precision = precision.where(~is_new, cold)
        h = precision * error
        return h, precision.expand_as(h)

    def _no_sites(self) -> tuple[Tensor, Tensor]:
        """For when the present sites are far off."""
        h = torch.zeros_like(self.belief.mean + self.labels[..., 0])
        return h, (1e-8 / self.variance).expand_as(h)

    def _scoring_step(self) -> tuple[Tensor, Tensor]:
        """For a belief so wide that its tails make a row impossible: one step from its mean."""
        with torch.inference_mode(False), torch.enable_grad():
            f = (self.belief.mean + 0 * self.labels[..., 0]).detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.observer.log_prob(f, self.labels).sum(), f)
        noise = self.observer.fantasy_noise(f.detach(), 0 * slope, self.labels[..., 1:])
        return slope, noise.reciprocal()

    def run(self, tolerance: float = TOLERANCE) -> Iterate:
        """Natural-gradient steps, shortened whenever one does not help."""
        with torch.no_grad():
            best = self.visit(*self.start())
            for fallback in (self._no_sites, self._scoring_step):
                if not (is_sound := (best.objective + best.distance).isfinite()).all():
                    best = _choose(is_sound, best, self.visit(*fallback()))
            rate = torch.ones_like(best.objective)
            for _ in range(MAX_STEPS):
                if ((best.distance < tolerance) | (rate < 1e-14)).all():
                    break
                trial = self._try(best, rate.unsqueeze(-1))
                rounding = 1e-13 * best.objective.abs() + 1e-9
                # Where a precision is held at its floor, the variance is not ours to improve.
                gain = trial.objective - best.objective
                gain = gain - (best.excess * (trial.variance - best.variance)).sum(-1) / 2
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
        shift, variance = self.marginals(at.z, at.lower)
        variance = variance + self.belief.unexplained + 1e-12 * self.variance
        return self.expected(self.belief.mean + shift, variance).sum(-1) - at.divergence


def _choose(first: Tensor, a: Iterate, b: Iterate) -> Iterate:
    if not first.any():
        return b
    pairs = zip(a, b, strict=True)
    return Iterate(
        *(x.where(first.view(*first.shape, *[1] * (x.dim() - first.dim())), y) for x, y in pairs)
    )


def _needs_sites(observer: Observer | None, rows: Rows) -> bool:
    return (
        observer is not None and rows.labels is not None and not rows.labels[..., 0].isnan().all()
    )


def against(observer: Observer | None, prediction: Prediction, rows: Rows) -> Rows:
    """The rows as Gaussian sites, found jointly given a prediction at them.

    Gaussian rows pass through.
    """
    if observer is None or not _needs_sites(observer, rows):
        return rows
    return Search(observer, Belief.of_prediction(prediction), rows).sites()


def condition(observer: Observer | None, process: Process, rows: Rows) -> tuple[Rows, Process]:
    """The rows as sites, and the process given them."""
    if not len(rows):
        return rows, process
    prediction = process.at_rows(rows)
    rows = against(observer, prediction, rows)
    return rows, process.condition(rows, prediction)


def against_summary(
    observer: Observer | None, summary: Summary, rows: Rows, located: Located | None = None
) -> Rows:
    """`against`, for any number of rows that a summary is to absorb."""
    if observer is None or not _needs_sites(observer, rows):
        return rows
    belief = Belief.of_summary(summary, located or summary.basis.locate(rows.x))
    return Search(observer, belief, rows).sites()


def _separately(observer: Observer, process: Process, rows: Rows) -> Search:
    """A batch of searches, one for each row as if it were the only one."""
    assert rows.labels is not None
    prediction = process.at_rows(rows)
    mean, variance, y = torch.broadcast_tensors(prediction.mean(), prediction.variance(), rows.y)
    labels = rows.labels.expand(*mean.shape, -1).unsqueeze(-2)
    alone = Rows(rows.x, y[..., None], y.new_full((1,), math.nan), labels)
    return Search(observer, Belief(mean[..., None], variance.sqrt()[..., None, None]), alone)


def guess(observer: Observer | None, process: Process, rows: Rows) -> Rows:
    """Rough sites, for judging how precise the rows are."""
    if observer is None or not _needs_sites(observer, rows):
        return rows
    found = _separately(observer, process, rows).sites()
    return replace(rows, y=found.y[..., 0], noise=found.noise[..., 0])


def log_predictive(observer: Observer, process: Process, rows: Rows) -> Tensor:
    """log ∫ p(y | f) q(f) df for each row, or NaN where its target is missing.

    Nodes spread over q miss a likelihood that is much narrower, as for a large count. So half of
    the nodes go where the row's own site puts f.
    """
    missing = rows.y.isnan()
    if missing.all():
        return rows.y
    assert rows.labels is not None
    labels = rows.labels.where(~missing.unsqueeze(-1), rows.labels[~missing][0])
    search = _separately(
        replace(observer, method="natural"), process, replace(rows, y=labels[..., 0], labels=labels)
    )
    found, (mean, root, _) = search.run(), search.belief
    shift, narrow = search.marginals(found.z, found.lower)
    q, tilted = Normal(mean, root[..., 0]), Normal(mean + shift, narrow.sqrt())
    f, weights = map(
        torch.cat, zip(*(spread_nodes(n.mean, n.variance, 48) for n in (q, tilted)), strict=True)
    )
    share = q.log_prob(f) - torch.logaddexp(q.log_prob(f), tilted.log_prob(f))
    score = (weights.log() + share + observer.log_prob(f, search.labels)).logsumexp(0)
    return score[..., 0].masked_fill(missing, math.nan)
