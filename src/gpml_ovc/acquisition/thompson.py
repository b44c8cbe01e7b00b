"""Thompson sampling over many candidates, with or without look-ahead."""

from dataclasses import dataclass

import torch
from botorch.acquisition.objective import (
    MCAcquisitionObjective,
    PosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.exceptions.errors import UnsupportedError
from botorch.generation import MaxPosteriorSampling
from botorch.models.model import Model
from torch import Tensor

from ..models.state import State
from ..ovc.linalg import (
    add_diagonal,
    cholesky,
    chunk_size,
    dot,
    inner,
    squared_norms,
    unwhiten_dual,
    whiten,
)
from ..ovc.pivoting import even_sample
from ..ovc.rows import Rows
from .tools import Mirror, as_inputs_of, plain_states

RANK = 512


@dataclass(frozen=True)
class Field:
    """f at n candidates as mean + root z + independent noise, in O(n RANK) memory.

    The root comes from the exact covariance with RANK of the candidates (Nyström). So every
    marginal is exact, and so is the joint distribution of up to RANK candidates.
    """

    mean: Tensor
    root: Tensor
    unexplained: Tensor

    @classmethod
    def of(cls, state: State, x: Tensor) -> "Field":
        prior, process = state.prior, state.process.suited_to(x)
        anchors = process.at(prior.embed(x[even_sample(len(x), RANK, x.device)]))
        scale = prior.variance(anchors.points.features)
        lower = cholesky(add_diagonal(anchors.covariance(), 1e-12 * scale), scale)
        if len(x) <= RANK:
            return cls(anchors.mean(), lower, torch.zeros_like(scale))
        parts = []
        for chunk in x.split(chunk_size(x) // RANK):
            at = process.at(prior.embed(chunk))
            root = whiten(at.covariance_with(anchors), lower)
            parts.append((at.mean(), root, (at.variance() - squared_norms(root)).clamp_min(0)))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def draw(self, count: int) -> Tensor:
        """`count x n` joint samples."""
        shared = self.root.new_empty(count, self.root.shape[-1]).normal_()
        own = self.root.new_empty(count, len(self.mean)).normal_() * self.unexplained.sqrt()
        return self.mean + inner(shared, self.root) + own

    def draw_given(self, where: Tensor, values: Tensor, noise: Tensor) -> Tensor:
        """One sample per path, given `paths x h` observations at candidates `where` (Matheron)."""
        draws, noise = self.draw(len(where)), noise[where]
        across = inner(self.root[where], self.root)
        across.scatter_add_(-1, where.unsqueeze(-1), self.unexplained[where].unsqueeze(-1))
        among = across.gather(-1, where.unsqueeze(-2).expand(-1, where.shape[-1], -1))
        errors = values - draws.gather(-1, where) - noise.sqrt() * torch.randn_like(values)
        lower = cholesky(add_diagonal(among, noise))
        weights = unwhiten_dual(whiten(errors.unsqueeze(-2), lower), lower)
        return draws + dot(across.mT, weights.squeeze(-2))


class LookaheadThompsonSampling(MaxPosteriorSampling):
    """Thompson sampling from a model that has first followed some optimistic paths (Maddox et al.).

    Each path observes the maximum of one of its own draws, `depth` times. The model is conditioned
    on all that the paths saw, and the result is plain Thompson sampling from it. With `depth=0`
    this is `MaxPosteriorSampling` without the dense factor over the candidates.

    Models that the closed form does not cover, and batches of candidate sets, take BoTorch's path.

    Args:
        model: Ours, or a stock one that `from_model` accepts.
        objective: Maps draws to the values to maximise.
        posterior_transform: Such as `ScalarizedPosteriorTransform`; a weight of -1 minimises.
        replacement: Whether a candidate may be picked twice.
        depth: The observations on each path.
        num_paths: How many paths to follow.
    """

    def __init__(
        self,
        model: Model,
        objective: MCAcquisitionObjective | None = None,
        posterior_transform: PosteriorTransform | None = None,
        replacement: bool = True,
        depth: int = 4,
        num_paths: int = 10,
    ) -> None:
        mirror = Mirror(model)
        super().__init__(mirror.current(), objective, posterior_transform, replacement)
        self._mirror, self.depth, self.num_paths = mirror, depth, num_paths

    @torch.no_grad()
    def forward(self, X: Tensor, num_samples: int = 1, observation_noise: bool = False) -> Tensor:
        """`num_samples x d` picks among `n x d` candidates."""
        self._mirror.refresh(self)
        X = X if isinstance(X, Tensor) else as_inputs_of(self.model, X)
        states, transform = plain_states(self.model), self.posterior_transform
        is_plain = transform is None or type(transform) is ScalarizedPosteriorTransform
        if states is None or len(states) > 1 or not is_plain or X.dim() > 2:
            if self.depth:
                raise UnsupportedError(
                    "Expected one set of candidates and one unbatched, unwarped output for "
                    "look-ahead. Pass depth=0 for plain Thompson sampling on anything else."
                )
            return super().forward(X, num_samples, observation_noise)
        state, x = states[0], as_inputs_of(self.model, X)
        if self.depth:
            state = state.condition(
                self._imagine(
                    state, x[even_sample(len(x), max(len(x) // self.depth, RANK), x.device)]
                )
            )
        draws = Field.of(state, x).draw(num_samples)
        if observation_noise:
            draws = draws + _noise(state, x).sqrt() * torch.randn_like(draws)
        return self.maximize_samples(X, self._outcomes(draws).to(X), num_samples)

    def _outcomes(self, draws: Tensor) -> Tensor:
        transform = self.posterior_transform
        return (
            draws if transform is None else transform.offset + transform.weights.to(draws) * draws
        ).unsqueeze(-1)

    def _imagine(self, state: State, x: Tensor) -> Rows:
        """What the paths observe, one row per distinct candidate."""
        field, noise = Field.of(state, x), _noise(state, x)
        first = field.draw(1)
        where = (
            self.objective(self._outcomes(first), X=x).topk(min(self.num_paths, len(x))).indices.mT
        )
        values = first[0, where]
        for _ in range(self.depth - 1):
            draws = field.draw_given(where, values, noise)
            best = self.objective(self._outcomes(draws), X=x).argmax(-1, keepdim=True)
            where, values = (
                torch.cat([where, best], -1),
                torch.cat([values, draws.gather(-1, best)], -1),
            )
        distinct, slots = where.flatten().unique(return_inverse=True)
        pooled = values.new_zeros(len(distinct)).scatter_reduce(
            0, slots, values.flatten(), "mean", include_self=False
        )
        return Rows(x[distinct], pooled, noise[distinct])


def _noise(state: State, x: Tensor) -> Tensor:
    noise = state.future_noise(state.process.query(state.prior.embed(x)))
    return state.prior.noise(Rows(x, noise, noise))
