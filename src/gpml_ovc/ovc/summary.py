"""Inducing points and q(v): the part of a model whose size does not grow with the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, reduce

import torch
from torch import Tensor

from . import algebra
from .algebra import Moments, Sums
from .linalg import (
    JITTER,
    cholesky,
    chunk_size,
    dot,
    inner,
    invert_lower,
    lower_root,
    squared_norms,
    whiten,
)
from .pivoting import even_sample
from .prior import Points, Prior, floored_for_summary
from .rows import Rows


@dataclass(frozen=True)
class Located:
    """Some rows as a basis sees them. This is most of the cost of absorbing them."""

    points: Points
    cross: Tensor  # k(x, Z)
    features: Tensor  # φ
    variance: Tensor  # k(x, x)
    unexplained: Tensor  # k(x, x) - φᵀφ

    def __getitem__(self, index: slice | Tensor) -> "Located":
        """Some of the rows, which must be unbatched."""
        points, *tensors = vars(self).values()
        return Located(Points(*(t[index] for t in points)), *(t[index] for t in tensors))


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

    def locate(self, x: Tensor) -> Located:
        points = self.prior.embed_data(x)
        cross = self.prior.kernel(points.features, self.points.features)
        features, variance = whiten(cross, self.lower), self.prior.variance(points.features)
        unexplained = (variance - squared_norms(features)).clamp_min(0)
        return Located(points, cross, features, variance, unexplained)

    @property
    def chunk_rows(self) -> int:
        """How many rows to locate at a time."""
        return max(chunk_size(self.inputs) // len(self), 4 * len(self))

    def locate_if_few(self, rows: Rows) -> Located | None:
        return self.locate(rows.x) if len(rows) <= self.chunk_rows else None

    @cached_property
    def spacing(self) -> Tensor:
        """The variance that the other points leave unexplained at a typical one: 1 / (K⁻¹)_ii."""
        return squared_norms(invert_lower(self.lower).mT).reciprocal().median()

    def is_unfamiliar(self, rows: Rows, located: Located | None = None) -> bool:
        """Whether the rows lie further from the inducing points than those do from each other.

        Either on average, or one of them by far. Gaps that the noise dwarfs do not count.
        """
        points = rows.unpaired(self.inputs.shape[-1])
        sample = even_sample(len(points), 256, rows.x.device) if len(points) > 256 else slice(None)
        if located is None or points is not rows:  # a comparison is judged by its two points
            points, sample = points[sample], slice(None)
            located = self.locate(points.x)
        gaps = located.unexplained - 1e-9 * located.variance - self.prior.nugget
        gaps = gaps.masked_fill(gaps < 1e-3 * self.prior.noise(points), 0.0)[sample]
        return bool(gaps.mean().maximum(gaps.max() / 8) > self.spacing)

    def regression(
        self, rows: Rows, located: Located | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The rows as φ, y - μ, σ² and k - φᵀφ, a chunk at a time unless they are located."""
        step = len(rows) if located else self.chunk_rows
        for start in range(0, len(rows), step):
            chunk = rows if len(rows) <= step else rows[start : start + step]
            at = located or self.locate(chunk.x)
            noise = floored_for_summary(self.prior.noise(chunk), at.variance, at.unexplained)
            yield at.features, chunk.y - at.points.mean, noise, at.unexplained

    def sums(self, rows: Rows, located: Located | None = None) -> Sums:
        """c̃ and C̃ of at least one row."""
        parts = (algebra.data_sums(*chunk[:3]) for chunk in self.regression(rows, located))
        return reduce(algebra.add_sums, parts)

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
        return Basis(self.prior, inputs, Points(*kept), lower.contiguous()), rotation


class Form(Enum):
    """What is known of the root of q(v). Each kind makes some step cheaper."""

    ANY = auto()
    PRIOR = auto()  # the identity, with a mean of zero
    LOWER = auto()  # lower-triangular, and to be kept so: GPyTorch's distributions store that
    PRINCIPAL = auto()  # with orthogonal columns


@dataclass(frozen=True)
class Summary:
    """A sparse posterior: q(v) on a basis."""

    basis: Basis
    moments: Moments
    form: Form = Form.ANY

    @classmethod
    def of_nothing(cls, prior: Prior, inputs: Tensor) -> "Summary":
        """The prior, with inducing points `inputs`, of which there may be none."""
        if not inputs.shape[-2]:
            lower = inputs.new_empty(0, 0)
            basis = Basis(prior, inputs, Points(inputs, inputs.new_empty(0)), lower)
        else:
            basis = Basis.at(prior, inputs)
        return cls.of_prior(basis)

    @classmethod
    def of_prior(cls, basis: Basis) -> "Summary":
        return cls(basis, algebra.prior_moments(basis.lower), Form.PRIOR)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        own, points = self.moments.mean.shape[:-1], self.basis.lower.shape[:-2]
        return torch.broadcast_shapes(own, points) if points else own

    def values(self) -> Tensor:
        """The posterior mean at the inducing points, μ(Z) + L m."""
        return self.basis.points.mean + dot(self.basis.lower, self.moments.mean)

    def absorb(self, rows: Rows, located: Located | None = None) -> "Summary":
        """Add rows, leaving the inducing points where they are."""
        basis, moments, form = self.basis, self.moments, self.form
        if not len(rows):
            return self
        is_lower = form is Form.LOWER and not (self.batch_shape or rows.batch_shape)
        if len(rows) < len(basis) or not len(basis):
            step = algebra.absorb_lower if is_lower else algebra.absorb
            moments = step(moments, *next(basis.regression(rows, located))[:3])
        elif form is Form.PRIOR:
            moments = algebra.implied_moments(basis.sums(rows, located))
        else:
            moments = algebra.absorb_sums(moments, basis.sums(rows, located))
        return Summary(basis, moments, Form.LOWER if is_lower else Form.ANY)

    def triangular(self) -> "Summary":
        """The same posterior, with a lower-triangular root."""
        if self.form is Form.LOWER:
            return self
        mean, root = self.moments
        return Summary(self.basis, Moments(mean, lower_root(root)), Form.LOWER)

    def faded(self, factor: float, is_often: bool) -> "Summary":
        """With c and C times `factor`. `is_often` says that more such steps will follow."""
        moments, is_principal = self.moments, self.form is Form.PRINCIPAL
        if is_often and not is_principal:
            moments, is_principal = algebra.principal(moments), True
        moments = algebra.discount(moments, factor, is_principal)
        return Summary(self.basis, moments, Form.PRINCIPAL if is_principal else Form.ANY)

    def moved(self, newcomers: Tensor, keep: Tensor) -> "Summary":
        """Project c and C onto the inducing points `cat([Z, newcomers])[keep]`."""
        basis, rotation = self.basis.moved(newcomers, keep)
        if self.form is Form.PRIOR:
            return Summary.of_prior(basis)
        return Summary(basis, algebra.project(self.moments, rotation))

    def moved_to(self, inputs: Tensor) -> "Summary":
        """Project c and C onto any other inducing points."""
        return self.moved(inputs, len(self.basis) + torch.arange(len(inputs), device=inputs.device))
