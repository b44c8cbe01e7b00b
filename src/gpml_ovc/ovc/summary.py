"""Inducing points and q(v): the part of a model whose size does not grow with the data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import starmap

import torch
from torch import Tensor

from . import algebra
from .algebra import Moments
from .linalg import JITTER, cholesky, chunk_size, dot, eye_like, inner, squared_norms, whiten
from .pivoting import even_sample
from .prior import Points, Prior, floored_for_summary
from .rows import Rows


@dataclass(frozen=True)
class Basis:
    """Inducing points Z under one prior, with the Cholesky factor L of K_uu."""

    prior: Prior
    inputs: Tensor
    points: Points
    lower: Tensor

    @classmethod
    def at(cls, prior: Prior, inputs: Tensor, jitter: float = JITTER) -> "Basis":
        points = prior.embed(inputs)
        covariance = prior.inducing_covariance(points.features, jitter)
        return cls(prior, inputs, points, cholesky(covariance))

    def __len__(self) -> int:
        return self.inputs.shape[-2]

    def features(self, points: Points) -> Tensor:
        """φ(x) = L⁻¹ k(Z, x), one row per point."""
        return whiten(self.prior.kernel(points.features, self.points.features), self.lower)

    def locate(self, x: Tensor) -> tuple[Points, Tensor, Tensor, Tensor]:
        """The points of some rows, their φ, their prior variance k, and k - φᵀφ."""
        points = self.prior.embed_data(x)
        features, variance = self.features(points), self.prior.variance(points.features)
        return points, features, variance, (variance - squared_norms(features)).clamp_min(0)

    @cached_property
    def spacing(self) -> Tensor:
        """The variance that the other points leave unexplained at a typical one: 1 / (K⁻¹)_ii."""
        return squared_norms(whiten(eye_like(self.lower), self.lower)).reciprocal().median()

    def is_unfamiliar(self, rows: Rows) -> bool:
        """Whether the rows lie further from the inducing points than those do from each other.

        Either on average, or one of them by far.
        """
        rows = rows.unpaired(self.inputs.shape[-1])
        *_, variance, unexplained = self.locate(rows.x[even_sample(len(rows), 256, rows.x.device)])
        gaps = unexplained - 1e-9 * variance - self.prior.nugget
        return bool(gaps.mean().maximum(gaps.max() / 8) > self.spacing)

    def regression(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The rows as φ, y - μ, σ² and k - φᵀφ, a chunk at a time."""
        step = max(chunk_size(rows.x) // len(self), 4 * len(self))
        for start in range(0, len(rows), step):
            chunk = rows if len(rows) <= step else rows[start : start + step]
            points, features, variance, unexplained = self.locate(chunk.x)
            noise = floored_for_summary(self.prior.noise(chunk), variance, unexplained)
            yield features, chunk.y - points.mean, noise, unexplained

    def moved(self, newcomers: Tensor, keep: Tensor) -> tuple["Basis", Tensor]:
        """The basis at `cat([Z, newcomers])[keep]`, and the Q of `algebra.rotate_basis`."""
        if not len(self):
            basis = Basis.at(self.prior, newcomers[keep])
            return basis, algebra.prior_moments(basis.lower).root
        points = self.prior.embed(newcomers)
        below = self.features(points)
        covariance = self.prior.inducing_covariance(points.features)
        corner = cholesky(covariance - inner(below, below), covariance.diagonal())
        lower, rotation = algebra.rotate_basis(
            algebra.extend_cholesky(self.lower, below, corner), keep
        )
        inputs = torch.cat([self.inputs, newcomers])[keep]
        kept = (torch.cat(pair)[keep] for pair in zip(self.points, points, strict=True))
        return Basis(self.prior, inputs, Points(*kept), lower), rotation


@dataclass(frozen=True)
class Summary:
    """A sparse posterior: q(v) on a basis."""

    basis: Basis
    moments: Moments

    @classmethod
    def of_nothing(cls, prior: Prior, inputs: Tensor) -> "Summary":
        """The prior, with inducing points `inputs`, of which there may be none."""
        if not inputs.shape[-2]:
            lower = inputs.new_empty(0, 0)
            basis = Basis(prior, inputs, Points(inputs, inputs.new_empty(0)), lower)
        else:
            basis = Basis.at(prior, inputs)
        return cls(basis, algebra.prior_moments(basis.lower))

    def values(self) -> Tensor:
        """The posterior mean at the inducing points, μ(Z) + L m."""
        return self.basis.points.mean + dot(self.basis.lower, self.moments.mean)

    def absorb(self, rows: Rows) -> "Summary":
        """Add rows, leaving the inducing points where they are."""
        moments, chunks = self.moments, (chunk[:3] for chunk in self.basis.regression(rows))
        if len(rows) >= len(self.basis) > 0:
            sums = reduce(algebra.add_sums, starmap(algebra.data_sums, chunks))
            moments = algebra.absorb_sums(moments, sums)
        elif len(rows):
            moments = algebra.absorb(moments, *next(chunks))
        return replace(self, moments=moments)

    def moved(self, newcomers: Tensor, keep: Tensor) -> "Summary":
        """Project c and C onto the inducing points `cat([Z, newcomers])[keep]`."""
        basis, rotation = self.basis.moved(newcomers, keep)
        return Summary(basis, algebra.project(self.moments, rotation))

    def moved_to(self, inputs: Tensor) -> "Summary":
        """Project c and C onto any other inducing points."""
        return self.moved(inputs, len(self.basis) + torch.arange(len(inputs), device=inputs.device))
