"""Absorbing a stream at bounded cost: a summary, and the newest rows held exactly beside it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .linalg import squared_norms, whiten
from .pivoting import MARGIN, even_sample, select_pivots, usage_weights
from .prior import floored_for_summary
from .process import Process
from .rows import Rows, as_column, reject
from .summary import Summary

NUM_RECENT = 32

PivotWeights = Callable[[Tensor, Tensor], Tensor]
"""Maps `n x d` candidates and `n` estimates of f there to `n` non-negative weights."""


@dataclass(frozen=True)
class Policy:
    """How inducing points are chosen.

    Attributes:
        budget: The most inducing points.
        move: Whether they may be replaced once the budget is full.
        margin: The factor by which a newcomer's residual variance must beat an incumbent's.
        num_recent: While they may move, at least this many of the newest rows stay exact. Rows are
            folded into the summary once there are twice as many, so the O(M³) cost of a change is
            paid at most once in `num_recent` rows.
        weights: Steers the choice, for example toward good values.
        by_usage: Whether residual variances are weighted by the rows that depend on them. Without
            that, a margin of 1 and no recent rows, the rule is the published one.
    """

    budget: int
    move: bool = True
    margin: float = MARGIN
    num_recent: int = NUM_RECENT
    weights: PivotWeights | None = None
    by_usage: bool = True

    def __post_init__(self) -> None:
        if self.budget < 1 or not 1 <= self.margin < 1e12 or self.num_recent < 0:
            raise ValueError(
                "Expected at least 1 inducing point, a finite pivot_margin of at least 1 and a "
                f"non-negative num_recent, but got {self.budget}, {self.margin} and "
                f"{self.num_recent}. To keep the points fixed, pass move_inducing_points=False."
            )


@dataclass(frozen=True)
class Stream:
    """An immutable streaming posterior.

    Attributes:
        summary: The rows folded in so far.
        recent: Later rows, conditioned on exactly.
        blank: Whether the summary is still the prior. Until then the model is the exact GP.
        process: The posterior given both.
    """

    summary: Summary
    recent: Rows
    blank: bool
    process: Process

    @classmethod
    def of(cls, summary: Summary, recent: Rows, blank: bool) -> "Stream":
        return cls(summary, recent, blank, Process.of(summary).condition(recent))

    def split(self, rows: Rows, policy: Policy) -> tuple[Rows, Rows]:
        """The recent rows and these new ones, as those due for the summary and those that stay."""
        held = self.recent + rows
        vacancies = policy.budget - len(self.summary.basis)
        num_recent = policy.num_recent if policy.move else 0
        fits_exactly = self.blank and len(held) <= policy.budget and (policy.move or vacancies > 0)
        if fits_exactly or len(held) < 2 * num_recent:
            return held[:0], held
        count = max(len(held) - num_recent, vacancies)
        return held[:count], held[count:]

    def holding(self, rows: Rows, recent: Rows) -> "Stream":
        """The stream after new rows of which `split` found none due, leaving `recent`."""
        return Stream(self.summary, recent, self.blank, self.process.append(rows))

    def update(self, rows: Rows, policy: Policy) -> "Stream":
        due, recent = self.split(rows, policy)
        if not len(due):
            return self.holding(rows, recent)
        return Stream.of(fold(self.summary, due, policy), recent, blank=False)


def fold(summary: Summary, rows: Rows, policy: Policy) -> Summary:
    """Let rows compete for the inducing points, project c and C, and absorb the rows."""
    change = elect(summary, rows, policy)
    return (summary if change is None else summary.moved(*change)).absorb(rows)


def elect(summary: Summary, rows: Rows, policy: Policy) -> tuple[Tensor, Tensor] | None:
    """The arguments of `Summary.moved` for the next inducing points, or None if they stay."""
    basis, prior = summary.basis, summary.basis.prior
    size = len(basis)
    if not policy.move and size >= policy.budget:
        return None
    # A sample bounds the cost, and resists the outliers that greedy pivots would chase.
    total, most = len(rows), max(2 * policy.budget, 1024)
    rows = rows[even_sample(total, most, rows.x.device)] if total > most else rows
    points = prior.embed_data(rows.x)
    features = torch.cat([basis.points.features, points.features]) if size else points.features
    covariance = prior.inducing_covariance(features)

    weights = covariance.new_ones(len(covariance))
    if policy.by_usage and size:
        block = covariance[size:, size:]
        whitened = whiten(covariance[size:, :size], basis.lower)
        unexplained = (block.diagonal() - squared_norms(whitened)).clamp_min(0)
        noise = floored_for_summary(prior.noise(rows), block.diagonal(), unexplained)
        precision = total / len(rows) / noise
        root = summary.moments.root
        weights = usage_weights(basis.lower, root, whitened, block, precision, policy.margin)
    if policy.weights is not None:
        candidates = torch.cat([basis.inputs, rows.x])
        steering = policy.weights(candidates, torch.cat([summary.values(), rows.y]))
        steering = as_column(steering, "the pivot weights", candidates)
        wrong = ~(steering.isfinite() & (steering >= 0) & steering.any())
        expected = "finite, non-negative and not all zero"
        reject(wrong, "the pivot weights", expected, steering, "Try a softplus of the values.")
        weights = weights * steering
    keep = select_pivots(covariance, policy.budget, size, policy.margin, weights)
    is_new = keep >= size
    newcomers = rows.x[keep[is_new] - size]
    if not len(newcomers):
        return None
    return newcomers, torch.where(is_new, size + is_new.cumsum(0) - 1, keep)
