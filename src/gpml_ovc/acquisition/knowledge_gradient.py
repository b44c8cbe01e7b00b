"""The knowledge gradient in closed form."""

import torch
from botorch.acquisition.knowledge_gradient import qKnowledgeGradient
from botorch.acquisition.objective import (
    MCAcquisitionObjective,
    PosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.exceptions.errors import UnsupportedError
from botorch.models.model import Model
from botorch.sampling import MCSampler
from botorch.sampling.normal import NormalMCSampler
from botorch.utils.transforms import match_batch_shape, t_batch_mode_transform
from torch import Tensor

from ..models.state import State
from ..ovc.linalg import unwhiten_dual
from ..ovc.rows import ArrayLike
from . import pools
from .tools import Mirror, standard_normal_draws


class qOnlineKnowledgeGradient(qKnowledgeGradient):
    """A drop-in for BoTorch's one-shot `qKnowledgeGradient`, with the same arguments and values.

    After observing y = mean(X) + chol(Σ(X, X) + σ² I) z, the posterior mean at x is

        mean(x) + Σ(x, X) chol(Σ(X, X) + σ² I)⁻ᵀ z,

    so one cross-covariance replaces all the fantasy models. An objective needs their variances
    too, and gets them from the model's own closed-form `fantasize`.

    A single-output `SingleTaskGP` or `SingleTaskVariationalGP` is mirrored by an
    `OnlineVariationalGP`, which follows it if it is refitted. Any other model takes BoTorch's path.
    """

    def __init__(
        self,
        model: Model,
        num_fantasies: int | None = 64,
        sampler: MCSampler | None = None,
        objective: MCAcquisitionObjective | None = None,
        posterior_transform: PosteriorTransform | None = None,
        inner_sampler: MCSampler | None = None,
        X_pending: Tensor | None = None,
        current_value: Tensor | None = None,
    ) -> None:
        mirror = Mirror(model)
        super().__init__(
            mirror.current(),
            num_fantasies,
            sampler,
            objective,
            posterior_transform,
            inner_sampler,
            X_pending,
            current_value,
        )
        self._mirror = mirror

    def forward(self, X: Tensor) -> Tensor:
        """The values of `b x (q + num_fantasies) x d` candidates and inner maximisers."""
        self._mirror.refresh(self)
        state = self._closed_form_state()
        return super().forward(X) if state is None else self._closed_form(X, state)

    def evaluate(self, X: Tensor, bounds: Tensor, **kwargs: object) -> Tensor:
        """The values of `b x q x d` candidates, with the inner maxima found by optimisation."""
        self._mirror.refresh(self)
        return super().evaluate(X, bounds=bounds, **kwargs)

    def evaluate_pool(self, pool: ArrayLike) -> Tensor:
        """The exact expected gain from trying each of `n x d` candidates alone.

        The final choice is among the pool and the model's `train_inputs`. Pending points count as
        observed at their predicted means.
        """
        state, x, weight = self._pool_problem(pool)
        return pools.expected_gains(state, x, self.model.train_inputs[0], weight)

    def select_from_pool(self, pool: ArrayLike, q: int = 1) -> tuple[Tensor, Tensor]:
        """Greedily pick q distinct rows of `pool`. Returns their indices and expected gains.

        Each pick is the best by `evaluate_pool`, with the earlier picks pending.
        """
        state, x, weight = self._pool_problem(pool)
        return pools.select(state, x, self.model.train_inputs[0], weight, q)

    def _pool_problem(self, pool: ArrayLike) -> tuple[State, Tensor, float]:
        self._mirror.refresh(self)
        state = self._closed_form_state()
        if state is None:
            raise UnsupportedError(
                "Expected one unwarped output, no objective and at most a scalarising posterior "
                "transform: a pool is scored exactly only then. Use optimize_acqf instead."
            )
        if self.X_pending is not None:
            state = pools.believe(state, self.model._as_inputs(self.X_pending))
        transform = self.posterior_transform
        weight = 1.0 if transform is None else transform.weights.item()
        return state, self.model._as_inputs(pool), weight

    def _closed_form_state(self) -> State | None:
        """The model's state, if the value is an affine function of each fantasy's mean."""
        state = self._mirror.state(self.model)
        is_affine = self.objective is None and (
            self.posterior_transform is None
            or type(self.posterior_transform) is ScalarizedPosteriorTransform
        )
        if state is None or not is_affine or not isinstance(self.sampler, NormalMCSampler):
            return None
        return None if state.prior.warps or state.batch_shape else state

    @t_batch_mode_transform()
    def _closed_form(self, X: Tensor, state: State) -> Tensor:
        count, process, prior = self.num_fantasies, state.process, state.prior
        if count > X.shape[-2]:
            raise ValueError(
                f"Expected X to hold q candidates and then {count} inner maximisers, but got "
                f"{X.shape[-2]} points. Use optimize_acqf, or `evaluate` for candidates alone."
            )
        x, maximisers = self.model._as_inputs(X).split([X.shape[-2] - count, count], dim=-2)
        if self.X_pending is not None:
            x = torch.cat([x, match_batch_shape(self.X_pending.to(x), x)], dim=-2)
        points = prior.embed_query(maximisers)
        if points.features.shape[-2] != count:  # a one-to-many input transform
            return super().forward(X)

        candidates = process.at(prior.embed(x))
        lower, _ = candidates.noisy_root(prior.noise(state.unseen(x)))
        mean, covariance = candidates.relate(points)
        weights = unwhiten_dual(standard_normal_draws(self.sampler, x), lower)
        values = (mean + (covariance * weights).sum(-1)).mean(-1).to(X.dtype)
        if self.posterior_transform is not None:
            values = self.posterior_transform.offset + self.posterior_transform.weights[0] * values
        return values if self.current_value is None else values - self.current_value
