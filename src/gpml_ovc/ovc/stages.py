"""The corrections that make a posterior of the prior. See `process` for how they combine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from .linalg import (
    JITTER,
    add_diagonal,
    gram,
    inner,
    invert_lower,
    squared_norms,
    triangular_inner,
    unwhiten_dual,
    whiten,
)
from .snapshot import detached

_SLACK = JITTER / 10  # covers the rounding error in a streamed W

_LARGE = 512
"""A summary of more points than this takes a faster form once it has been used enough."""

Factors = tuple[Tensor, Tensor | None]
"""(A, B) at some points, such that s Ω sᵀ = A Aᵀ - B Bᵀ. Only the summary has a B."""


@dataclass(frozen=True)
class Stage:
    """A summary, or rows that are conditioned on exactly."""

    anchors: Tensor  # ... x q x d features
    links: tuple[Tensor, ...]  # s_i(anchors) Ω_i for each earlier stage i, ... x q x q_i
    lower: Tensor  # L, or the Cholesky factor of cov(X, X) + Σ
    whitened: Tensor  # ... x 1 x q: Lᵀ w
    weights: Tensor  # ... x q: w
    root: Tensor | None = None  # W, for the summary
    noise: Tensor | None = None  # the diagonal of Σ, for exact rows
    _uses: list[int] = field(default_factory=lambda: [0])

    @classmethod
    def of(
        cls,
        anchors: Tensor,
        links: tuple[Tensor, ...],
        lower: Tensor,
        whitened: Tensor,
        root: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> "Stage":
        weights = unwhiten_dual(whitened, lower).squeeze(-2)
        return cls(anchors, links, lower, whitened, weights, root, noise)

    def factors(self, cross: Tensor) -> Factors:
        if self._repays_map(cross):
            return triangular_inner(cross, self.maps[0].mT), None
        return self.whitened_factors(whiten(cross, self.lower))

    def _repays_map(self, cross: Tensor) -> bool:
        """Whether solves have by now cost as much as `maps` does, which more than halves them.

        The two routes round differently. Small summaries gain little, and keep to one.
        """
        size, is_plain = self.lower.shape[-1], self.weights.dim() == 1
        if self.root is None or size <= _LARGE or not is_plain or self.weights.requires_grad:
            return False
        if self._uses[0] < 2 * size:
            self._uses[0] += max(cross.numel() // size, 32)  # few rows still read all of L and W
            return False
        return self.is_mergeable and self.maps[1] is None

    def whitened_factors(self, A: Tensor) -> Factors:
        return A, None if self.root is None else inner(A, self.root.mT)

    def link(self, A: Tensor, B: Tensor | None) -> Tensor:
        """s Ω, from the factors at s."""
        if self.root is None:
            return unwhiten_dual(A, self.lower)
        if B is None:
            return triangular_inner(A, self.maps[0].mT, transposed=True)
        return unwhiten_dual(A - inner(B, self.root), self.lower)

    @cached_property
    @detached
    def maps(self) -> Factors:
        """The matrices that turn a cross into its factors. One serves if q(v) allows it.

        The first is triangular, so its large entries meet only a cross's faintest directions.
        """
        if self.root is not None:
            # F = L⁻ᵀ U, where U Uᵀ = I - W Wᵀ; that fails if q(v) is anywhere wider than the prior
            root = self.root.flip(0).mT
            lower, failed = torch.linalg.cholesky_ex(add_diagonal(-gram(root, root), 1 + _SLACK))
            if not failed:
                return unwhiten_dual(lower.flip(0, 1).mT, self.lower).mT, None
        return self.whitened_factors(invert_lower(self.lower).mT)

    @cached_property
    def is_mergeable(self) -> bool:
        """Whether it is a summary, and not so certain that merging's rounding errors would show."""
        return self.root is not None and bool(squared_norms(self.root).min() > 1e4 * _SLACK)


@dataclass(frozen=True)
class MergedStage:
    """A summary and later stages in one: a prediction takes one kernel matrix and one product."""

    parts: Sequence[Stage]
    anchors: Tensor
    weights: Tensor
    links: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Stage]) -> "MergedStage":
        weights = unlinked(parts, [part.weights for part in parts])
        return cls(parts, torch.cat([part.anchors for part in parts]), torch.cat(weights))

    @cached_property
    @detached
    def maps(self) -> Factors:
        """As for a `Stage`. They cost O(M³) once per summary, and a mean does not need them."""
        sizes, second = [len(part.anchors) for part in self.parts], self.parts[0].maps[1]
        own = torch.block_diag(*(part.maps[0].mT for part in self.parts)).split(sizes, dim=-1)
        first = torch.cat(unlinked(self.parts, own), dim=-1).mT
        return first, None if second is None else pad(second, (0, 0, 0, sum(sizes[1:])))

    def factors(self, cross: Tensor) -> Factors:
        first, second = self.maps
        return triangular_inner(cross, first.mT), None if second is None else cross @ second

    def link(self, A: Tensor, B: Tensor | None) -> Tensor:
        first, second = self.maps
        link = triangular_inner(A, first.mT, transposed=True)
        return link if B is None or second is None else link - inner(B, second)


def unlinked(stages: Sequence[Stage | MergedStage], weights: Sequence[Tensor]) -> list[Tensor]:
    """Turn `... x r x q_j` weights on each cross s_j(x) into weights on each k(x, X_j)."""
    weights = list(weights)
    for j, stage in reversed(list(enumerate(stages))):
        for i, link in enumerate(stage.links):
            weights[i] = weights[i] - weights[j] @ link
    return weights
