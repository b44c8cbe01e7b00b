"""Absorbing a stream at bounded cost: a summary, and the newest rows held exactly beside it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import sites
from .arrays import as_column, reject
from .kernels import is_sure_to_factor
from .linalg import squared_norms, whiten
from .observer import Observer
from .pivoting import MARGIN, Pivoting, even_sample, usage_weights
from .prior import Points, floored, floored_for_summary
from .process import DeferredProcess, Process
from .rows import Rows
from .summary import Located, Summary

NUM_RECENT = 32
EXACT_ROWS = 256
"""With an automatic size, the model is the exact GP up to this many rows."""
LEAST_SIZE = 32
NEGLIGIBLE = 1e-3
"""If the variance left unexplained costs the bound fewer nats than this, no point is replaced."""

Change = tuple[Tensor, Tensor]
"""The arguments of `Summary.moved`: the newcomers, and which points to keep."""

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
            folded into the summary once there are twice as many, or M / 8 if that is more.
        weights: Steers the choice, for example toward good values.
        by_usage: Whether residual variances are weighted by the rows that depend on them. Without
            that, a margin of 1 and no recent rows, the rule is the published one.
        tolerance: If set, the budget is a cap, and points are added only until the variance that
            they leave unexplained costs the bound this share of what the prior's variance would.
    """

    budget: int
    move: bool = True
    margin: float = MARGIN
    num_recent: int = NUM_RECENT
    weights: PivotWeights | None = None
    by_usage: bool = True
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.budget < 1 or not 1 <= self.margin < 1e12 or self.num_recent < 0:
            raise ValueError(
                "Expected at least 1 inducing point, a finite pivot_margin of at least 1 and a "
                f"non-negative num_recent, but got {self.budget}, {self.margin} and "
                f"{self.num_recent}. To keep the points fixed, pass move_inducing_points=False."
            )


class Election(NamedTuple):
    """What is to be done with the recent rows and some new ones."""

    held: Rows  # both
    change: Change | None
    located: Located | None = None  # on the present basis, if that was needed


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

    def num_due(self, num_new: int, policy: Policy) -> int:
        """How many of the recent rows and these new ones it is time to fold into the summary."""
        held, size = len(self.recent) + num_new, len(self.summary.basis)
        is_automatic = policy.tolerance is not None
        vacancies = 0 if is_automatic else policy.budget - size
        room = min(policy.budget, EXACT_ROWS) if is_automatic else policy.budget
        num_recent = policy.num_recent if policy.move else 0
        if held < max(2 * num_recent, size // 8 if num_recent else 0) or (
            self.blank and held <= room and (policy.move or vacancies > 0)
        ):
            return 0
        return min(max(held - num_recent, vacancies), held)

    def holding(self, rows: Rows, observer: Observer | None) -> "Stream":
        """The stream with more recent rows."""
        if self.blank and observer is not None:  # few rows: revisit their sites too
            prior = Process.of(self.summary)
            recent, process = sites.condition(observer, prior, self.recent + rows)
            return Stream(self.summary, recent, self.blank, process)
        if not len(rows):
            return self
        prediction = self.process.at_arrivals(rows)
        rows = sites.against(observer, prediction, rows)
        process = self.process.append(rows, prediction)
        return Stream(self.summary, self.recent + rows, self.blank, process)

    def election(
        self, rows: Rows, count: int, policy: Policy, observer: Observer | None, is_due: bool
    ) -> Election:
        """The recent rows and these, and what `elect` makes of the first `count` of them.

        An election costs O(M³). Between those that are due, one is held only for unfamiliar rows.
        """
        held, basis, located = self.recent + rows, self.summary.basis, None
        if not policy.move and len(basis) >= policy.budget:
            return Election(held, None)
        has_vacancies = policy.tolerance is None and len(basis) < policy.budget
        is_free = self.blank or has_vacancies or policy.weights or not policy.by_usage
        if not (is_due or is_free):
            located = basis.locate_if_few(held)
            if not basis.is_unfamiliar(held[:count], located and located[:count]):
                return Election(held, None, located)
        held = self.recent + sites.guess(observer, self.process, rows)
        return Election(held, elect(self.summary, held[:count], policy), located)

    def folded(
        self, election: Election, count: int, observer: Observer | None
    ) -> tuple["Stream", Rows]:
        """Act on an election: project c and C, and absorb `count` rows, which are returned."""
        summary, (held, change, located) = self.summary, election
        if change is not None:
            summary, located = summary.moved(*change), None
        located = located or summary.basis.locate_if_few(held)
        held = sites.against_summary(observer, summary, held, located)
        if count == len(held):  # these may be a batch
            return Stream.of(summary.absorb(held, located), Rows.empty(held.x), blank=False), held
        due, recent = held[:count], held[count:]
        summary = summary.absorb(due, located and located[:count])
        rest = torch.arange(count, len(held), device=held.x.device)  # a slice would keep them all
        process = DeferredProcess(summary, recent, located and located[rest])
        kernel, anchors = process.prior.kernel, summary.basis.points.features
        if not (located and is_sure_to_factor(kernel, anchors, located.points.features[count:])):
            process.stages  # noqa: B018  (it could fail, and must do so before anything is kept)
        return Stream(summary, recent, False, process), due

    def faded(self, factor: float, is_often: bool) -> "Stream":
        """The stream with the weight of all its rows multiplied by `factor`."""
        summary = self.summary if self.blank else self.summary.faded(factor, is_often)
        recent = self.recent.faded(factor)
        return Stream(summary, recent, self.blank, DeferredProcess(summary, recent))


def is_review_due(
    folded: int, count: int, size: int, half_life: float = math.inf, every: int = 1
) -> bool:
    """Whether `count` more rows, after `folded`, call for a review of `size` inducing points.

    One falls due whenever the rows that matter have grown by about a tenth, and at least once in
    16 M rows. So its O(M³) cost is soon no more than that of absorbing the rows. With `every=4`,
    only each fourth counts.
    """
    period = every * 2 ** int(math.log2(max(min(folded / 8, half_life / 8, 16 * size), 1)))
    return (folded + count) // period > folded // period


def elect(summary: Summary, rows: Rows, policy: Policy) -> Change | None:
    """The next inducing points, or None if they stay."""
    basis, prior = summary.basis, summary.basis.prior
    size, rows = len(basis), rows.unpaired(basis.inputs.shape[-1])
    # A sample bounds the cost, and resists the outliers that greedy pivots would chase.
    total, most = len(rows), max(policy.budget, 256) if size else max(2 * policy.budget, 1024)
    rows = rows[even_sample(total, most, rows.x.device)] if total > most else rows
    points = prior.embed_data(rows.x)
    features = torch.cat([basis.points.features, points.features]) if size else points.features
    covariance = prior.inducing_covariance(features)
    block, noise = covariance[size:, size:], prior.noise(rows)

    weights = covariance.new_ones(len(covariance))
    if policy.by_usage and size:
        whitened = whiten(covariance[size:, :size], basis.lower)
        unexplained = (block.diagonal() - squared_norms(whitened)).clamp_min(0)
        precision = total / len(rows) / floored_for_summary(noise, block.diagonal(), unexplained)
        is_full = size >= policy.budget or policy.tolerance is not None
        if is_full and policy.weights is None and precision @ unexplained < NEGLIGIBLE:
            return None
        root = summary.moments.root
        weights = usage_weights(basis.lower, root, whitened, block, precision, policy.margin)
    if policy.weights is not None:
        weights = weights * _steering(policy.weights, summary, rows, points)
    if not policy.move:  # all incumbents come first
        weights = torch.cat([weights.max().expand(size), weights[size:]])
    pivoting = Pivoting(covariance, size, policy.margin if policy.move else 1e40, weights)
    keep = pivoting.order[: policy.budget]
    if not policy.move:
        keep = torch.cat([torch.arange(size, device=keep.device), keep[keep >= size]])
        keep = keep[: policy.budget]
    if policy.tolerance is not None and size < len(keep):
        needed = pivoting.num_needed(len(keep), floored(noise, block.diagonal()), policy.tolerance)
        keep = keep[: max(needed, size, LEAST_SIZE)]

    is_new = keep >= size
    newcomers = rows.x[keep[is_new] - size]
    if not len(newcomers):
        return None
    return newcomers, torch.where(is_new, size + is_new.cumsum(0) - 1, keep)


def _steering(function: PivotWeights, summary: Summary, rows: Rows, points: Points) -> Tensor:
    # A site's pseudo-target can lie anywhere, so other likelihoods use the summary's estimate.
    values = rows.y if rows.labels is None else Process.of(summary).at(points).mean()
    candidates = torch.cat([summary.basis.inputs, rows.x])
    weights = function(candidates, torch.cat([summary.values(), values]))
    weights = as_column(weights, "the pivot weights", candidates)
    wrong = ~(weights.isfinite() & (weights >= 0) & weights.any())
    expected = "finite, non-negative and not all zero"
    reject(wrong, "the pivot weights", expected, weights, "Try a softplus of the values.")
    return weights
