"""The knowledge gradient in closed form."""

from collections.abc import Callable, Sequence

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
from botorch.utils.transforms import match_batch_shape, t_batch_mode_transform
from torch import Tensor

from ..models.state import State
from ..ovc.linalg import squared_norms, whiten
from ..ovc.observer import two_point
from ..ovc.rows import ArrayLike
from . import pools
from .constraints import constrained_objective
from .tools import Mirror, as_inputs_of, draws_by_output, is_normal, plain_states


class qOnlineKnowledgeGradient(qKnowledgeGradient):
    """A drop-in for BoTorch's one-shot `qKnowledgeGradient`, with the same arguments and values.

    After observing y = mean(X) + chol(Σ(X, X) + σ² I) z, the posterior mean at x is

        mean(x) + Σ(x, X) chol(Σ(X, X) + σ² I)⁻ᵀ z,

    so one cross-covariance per output replaces all the fantasy models.

    A `SingleTaskGP`, a `SingleTaskVariationalGP` or a `ModelListGP` of such models is mirrored by
    ours, which follow it if it is refitted. Any other model takes BoTorch's path.

    Args:
        constraints: Functions of `... x m` outcomes that are at most zero where a point is feasible.
            The objective is then the first output, unless one is given.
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
        constraints: Sequence[Callable[[Tensor], Tensor]] | None = None,
    ) -> None:
        mirror = Mirror(model)
        model = mirror.current()
        if constraints:
            if posterior_transform is not None:
                raise UnsupportedError(
                    "Expected an objective with constraints, but got a posterior_transform, which "
                    "would hide the outputs that they read. Use a LinearMCObjective."
                )
            objective = constrained_objective(model, objective, constraints)
        super().__init__(
            model,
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
        states = self._closed_form_states()
        return super().forward(X) if states is None else self._closed_form(X, states)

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
        states = self._closed_form_states()
        if (
            states is None
            or len(states) > 1
            or self.objective is not None
            or states[0].prior.is_pairwise
        ):
            raise UnsupportedError(
                "Expected one unwarped output, no objective and at most a scalarising posterior "
                "transform: a pool is scored exactly only then. Use optimize_acqf instead."
            )
        (state,) = states
        if self.X_pending is not None:
            state = pools.believe(state, self.model._as_inputs(self.X_pending))
        transform = self.posterior_transform
        weight = 1.0 if transform is None else transform.weights.item()
        return state, self.model._as_inputs(pool), weight

    def _closed_form_states(self) -> list[State] | None:
        transform = self.posterior_transform
        is_plain = transform is None or (
            type(transform) is ScalarizedPosteriorTransform and self.objective is None
        )
        samplers = [self.sampler] + [self.inner_sampler] * (self.objective is not None)
        return plain_states(self.model) if is_plain and all(map(is_normal, samplers)) else None

    @t_batch_mode_transform()
    def _closed_form(self, X: Tensor, states: list[State]) -> Tensor:
        count = self.num_fantasies
        if count > X.shape[-2]:
            raise ValueError(
                f"Expected X to hold q candidates and then {count} inner maximisers, but got "
                f"{X.shape[-2]} points. Use optimize_acqf, or `evaluate` for candidates alone."
            )
        x, maximisers = as_inputs_of(self.model, X).split([X.shape[-2] - count, count], dim=-2)
        if self.X_pending is not None:
            x = torch.cat([x, match_batch_shape(self.X_pending.to(x), x)], dim=-2)
        points = [state.prior.embed_query(maximisers) for state in states]
        if any(each.features.shape[-2] != count for each in points):  # a one-to-many transform
            return super().forward(X)

        futures = [state.anticipate(x) for state in states]
        draws = draws_by_output(self.sampler, [rows.x for _, rows in futures])
        means, variances = [], []
        for state, inner, (candidates, rows), z in zip(states, points, futures, draws, strict=True):
            lower, _ = candidates.noisy_root(state.prior.noise(rows))
            mean, covariance = candidates.relate(inner)
            if state.prior.has_labels:
                z = z.view(count, *[1] * (x.dim() - 2), -1)
                z = two_point(z, candidates.mean(), candidates.variance()).movedim(0, -2)
            slopes = whiten(covariance, lower)
            means.append(mean + (slopes * z).sum(-1))
            if self.objective is not None:
                variance = state.process.at(inner).variance()
                variances.append(torch.maximum(variance - squared_norms(slopes), 1e-12 * variance))

        if self.objective is not None:
            values = self._expected_objective(means, variances, X[..., -count:, :])
        elif (transform := self.posterior_transform) is not None:
            values = transform.offset + torch.stack(means, -1).mean(-2) @ transform.weights.to(x)
        else:
            values = means[0].mean(-1)
        return (values if self.current_value is None else values - self.current_value).to(X.dtype)

    def _expected_objective(
        self, means: list[Tensor], variances: list[Tensor], maximisers: Tensor
    ) -> Tensor:
        """The mean over inner samples and fantasies, with the shapes that BoTorch gives an objective."""
        mean, variance, x = (
            t.movedim(-2, 0).unsqueeze(-2)
            for t in (torch.stack(means, -1), torch.stack(variances, -1), maximisers)
        )
        draws = torch.stack(draws_by_output(self.inner_sampler, [x] * len(means)), dim=-1)
        samples = torch.addcmul(
            mean, variance.sqrt(), draws.view(len(draws), *[1] * (x.dim() - 1), -1).to(mean)
        )
        return self.objective(samples.to(x.dtype), X=x).mean((0, 1)).squeeze(-1)
