"""The corrections that make a posterior of the prior. See `process` for how they combine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .linalg import JITTER, add_diagonal, eye_like, inner, squared_norms, unwhiten_dual, whiten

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
        A = whiten(cross, self.lower)
        return A, None if self.root is None else A @ self.root

    def link(self, A: Tensor, B: Tensor | None) -> Tensor:
        """s Ω, from the factors at s."""
        if self.root is not None and B is not None:
            A = A - inner(B, self.root)
        return unwhiten_dual(A, self.lower)

    @cached_property
    def factor(self) -> Tensor | None:
        """An upper triangular F with F Fᵀ = Ω.

        Being triangular, its large entries meet only the points' least important directions. There
        is none if q(v) is anywhere wider than the prior, or so narrow that the jitter would show.
        """
        if self.root is None:
            return whiten(eye_like(self.lower), self.lower)
        # F = L⁻ᵀ U, where U Uᵀ = I - W Wᵀ
        root, jitter = self.root.flip(0), JITTER / 10
        lower, failed = torch.linalg.cholesky_ex(add_diagonal(-root @ root.mT, 1 + jitter))
        if (failed > 0) | (squared_norms(root).min() < 1e4 * jitter):
            return None
        return unwhiten_dual(lower.flip(0, 1).mT, self.lower).mT


@dataclass(frozen=True)
class MergedStage:
    """Several stages in one, so that a prediction takes one kernel matrix and one product."""

    anchors: Tensor
    weights: Tensor
    factor: Tensor  # F, with F Fᵀ = Ω
    links: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, stages: Sequence[Stage]) -> "MergedStage | None":
        """From the unbatched stages of a process. None if one of them has no `factor`."""
        rows = []
        for j, stage in enumerate(stages):
            if stage.factor is None:
                return None
            own = [link.new_zeros(1 + len(link), link.shape[-1]) for link in stage.links]
            own.append(torch.cat([stage.weights.unsqueeze(0), stage.factor.mT]))
            rest = sum(len(later.anchors) for later in stages[j + 1 :])
            joined = torch.cat(unlinked(stages[: j + 1], own), dim=-1)
            rows.append(torch.nn.functional.pad(joined, (0, rest)))
        anchors = torch.cat([stage.anchors for stage in stages])
        factor = torch.cat([block[1:] for block in rows]).mT
        return cls(anchors, torch.stack([block[0] for block in rows]).sum(0), factor)

    def factors(self, cross: Tensor) -> Factors:
        return cross @ self.factor, None

    def link(self, A: Tensor, B: Tensor | None) -> Tensor:
        return inner(A, self.factor)


def unlinked(stages: Sequence[Stage | MergedStage], weights: Sequence[Tensor]) -> list[Tensor]:
    """Turn `... x r x q_j` weights on each cross s_j(x) into weights on each k(x, X_j)."""
    weights = list(weights)
    for j, stage in reversed(list(enumerate(stages))):
        for i, link in enumerate(stage.links):
            weights[i] = weights[i] - weights[j] @ link
    return weights
