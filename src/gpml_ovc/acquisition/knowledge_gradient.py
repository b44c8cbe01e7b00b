"""The knowledge gradient in closed form."""

from collections.abc import Callable, Sequence

import torch
from botorch.acquisition.cost_aware import CostAwareUtility
from botorch.acquisition.knowledge_gradient import qMultiFidelityKnowledgeGradient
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
from ..ovc.arrays import ArrayLike
from ..ovc.linalg import squared_norms, whiten
from ..ovc.observer import two_point
from ..ovc.process import Prediction
from ..ovc.rows import Rows
from . import pools
from .categories import CatDims, Categories
from .climbing import climb
from .constraints import constrained_objective
from .tools import (
    Mirror,
    as_inputs_of,
    as_pending,
    categorical_columns,
    draws_by_output,
    in_batches,
    is_normal,
    plain_states,
)


def _unchanged(X: Tensor) -> Tensor:
    return X


class qOnlineKnowledgeGradient(qMultiFidelityKnowledgeGradient):
    """A drop-in for BoTorch's one-shot `qKnowledgeGradient`, with the same arguments and values.

    After observing y = mean(X) + chol(Σ(X, X) + σ² I) z, the posterior mean at x is

        mean(x) + Σ(x, X) chol(Σ(X, X) + σ² I)⁻ᵀ z,

    so one cross-covariance per output replaces all the fantasy models. It also takes the place of
    `qMultiFidelityKnowledgeGradient`.

    A `SingleTaskGP`, a `SingleTaskVariationalGP` or a `ModelListGP` of such models is mirrored by
    ours, which follow it if it is refitted. Any other model takes BoTorch's path.

    Args:
        model: Ours, under any likelihood, or any BoTorch model that can fantasise.
        num_fantasies: How many outcomes of the candidates to imagine.
        sampler: Draws them. By default scrambled Sobol.
        objective: Maps outcomes to values. By default the one output is the value.
        posterior_transform: Such as `ScalarizedPosteriorTransform`; a weight of -1 minimises.
        inner_sampler: Draws the outcomes on which an objective is averaged.
        X_pending: Points that will be observed but have no result yet.
        current_value: Subtracted from the result, to make it a gain.
        constraints: Functions of `... x m` outcomes that are at most zero where a point is
            feasible. The objective is then the first output, unless one is given.
        cat_dims: Categorical columns, over all of whose values the inner maximum is taken: a list,
            for the values that the model has seen, or a mapping from column to values. By default
            those that an `OnlineVariationalGP` was built with.
        cost_aware_utility: As for `qMultiFidelityKnowledgeGradient`.
        project: Maps inner maximisers to the target fidelity.
        expand: Adds the trace observations that come with each candidate.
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
        cat_dims: CatDims | None = None,
        cost_aware_utility: CostAwareUtility | None = None,
        project: Callable[[Tensor], Tensor] = _unchanged,
        expand: Callable[[Tensor], Tensor] = _unchanged,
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
            as_pending(model, X_pending),
            current_value,
            cost_aware_utility,
            project,
            expand,
        )
        self._mirror, self._states = mirror, list[State]()
        self._cat_dims = categorical_columns(model) if cat_dims is None else cat_dims
        self._categories: Categories | None = None
        if self._cat_dims and not self._has_closed_form():
            raise UnsupportedError(
                "Expected a model and objective that the closed form covers, since only it "
                "searches over categories. Drop any warping outcome transform, or pass "
                "cat_dims=()."
            )

    def _current_values(self, x: Tensor) -> Tensor:
        """A quick ranking of `n x d` points, by the objective of the posterior mean."""
        x = self.project(x.unsqueeze(-2))
        mean = self.model.posterior(x, posterior_transform=self.posterior_transform).mean
        return (mean[..., 0] if self.objective is None else self.objective(mean, X=x))[:, 0]

    def forward(self, X: Tensor) -> Tensor:
        """The values of `b x (q + num_fantasies) x d` candidates and inner maximisers."""
        if not self._has_closed_form():
            return super().forward(X)
        if X.dim() != 3 or (torch.is_tensor(self.current_value) and self.current_value.numel() > 1):
            return self._closed_form(X)
        choices = 1 if self._categories is None else 2 * len(self._categories.favourites)
        return in_batches(self._closed_form, X, self._entries(choices * X.shape[-2], choices))

    def evaluate(self, X: Tensor, bounds: Tensor, **kwargs: object) -> Tensor:
        """The values of `b x q x d` candidates, with the inner maxima found by optimisation."""
        if not self._has_closed_form() or self._categories is None:
            return super().evaluate(X, bounds=bounds, **kwargs)
        x = X.detach().reshape(-1, *X.shape[-2:])
        with torch.no_grad():
            starts = self._first_choices(x, self._categories.favourites.to(x))
        values = climb(lambda inner: self(torch.cat([x, inner], dim=-2)), starts, bounds, 100)[1]
        return values.view(X.shape[:-2] or (1,))

    def _shared_values(self, x: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Each of `b x q x d` batches with some other points, and their `b x S x C` values."""
        choices = torch.cat([x, others.expand(len(x), -1, -1)], dim=-2)
        return choices, self._choice_values(x, choices.unsqueeze(-3))

    def _first_choices(self, x: Tensor, others: Tensor) -> Tensor:
        """`b x S x d` inner maximisers: each fantasy's best of the candidates and other points."""
        choices, values = self._shared_values(x, others)
        return choices.take_along_dim(values.argmax(-1, keepdim=True), dim=-2)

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
        is_single = self._has_closed_form() and len(self._states) == 1
        is_plain = self.objective is None and self.cost_aware_utility is None
        is_plain &= self.project is self.expand is _unchanged
        if not (is_single and is_plain) or self._states[0].prior.is_pairwise:
            raise UnsupportedError(
                "Expected one unwarped output, one fidelity, no objective and at most a "
                "scalarising posterior transform: a pool is scored exactly only then. Use "
                "optimize_acqf instead."
            )
        (state,) = self._states
        if self.X_pending is not None:
            state = pools.believe(state, self.model._as_inputs(self.X_pending))
        transform = self.posterior_transform
        weight = 1.0 if transform is None else transform.weights.item()
        return state, self.model._as_inputs(pool), weight

    def _has_closed_form(self) -> bool:
        """Whether the closed form applies. If it does, `_states` is brought up to date."""
        self._mirror.refresh(self)
        transform = self.posterior_transform
        is_plain = transform is None or (
            type(transform) is ScalarizedPosteriorTransform and self.objective is None
        )
        samplers = [self.sampler] + [self.inner_sampler] * (self.objective is not None)
        states = plain_states(self.model) if is_plain and all(map(is_normal, samplers)) else None
        before, self._states = self._states, states or []
        if states and self._cat_dims and list(map(id, before)) != list(map(id, states)):
            self._categories = Categories.of(self.model, self._cat_dims, self._current_values)
        return bool(states) and not any(state.prior.multiplies_queries for state in self._states)

    def _entries(self, points: int, choices: int) -> int:
        """The size of the largest tensors for one batch, whose fantasies each have `choices`."""
        anchors = max(len(s.basis) + len(s.stream.recent) for s in self._states)
        samples = 1 if self.objective is None else self.inner_sampler.sample_shape.numel()
        return points * anchors + samples * self.num_fantasies * choices * len(self._states)

    @t_batch_mode_transform()
    def _closed_form(self, X: Tensor) -> Tensor:
        count = self.num_fantasies
        if count > X.shape[-2]:
            raise ValueError(
                f"Expected X to hold q candidates and then {count} inner maximisers, but got "
                f"{X.shape[-2]} points. Use optimize_acqf, or `evaluate` for candidates alone."
            )
        x, maximisers = as_inputs_of(self.model, X).split([X.shape[-2] - count, count], dim=-2)
        if self._categories is None:
            values = self._choice_values(x, maximisers.unsqueeze(-2), X.dtype).squeeze(-1)
        else:
            values = self._choice_values(x, self._categories.spread(maximisers), X.dtype).amax(-1)
        return self._average(X[..., :-count, :], values)

    def _choice_values(
        self, x: Tensor, choices: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The `... x S x C` values of `... x (S or 1) x C x d` choices, after observing at x."""
        dtype, x, choices, states = dtype or x.dtype, x.double(), choices.double(), self._states
        if self.X_pending is not None:
            x = torch.cat([x, match_batch_shape(self.X_pending.to(x), x)], dim=-2)
        choices, x = self.project(choices), self.expand(x)
        futures = [state.anticipate(x) for state in states]
        draws = draws_by_output(self.sampler, [rows.x for _, rows in futures])
        outputs = zip(states, futures, draws, strict=True)
        means, variances = zip(
            *(self._after(state, *future, choices, z) for state, future, z in outputs), strict=True
        )
        if self.objective is not None:
            return self._expected_objective(means, variances, choices.to(dtype))
        if (transform := self.posterior_transform) is not None:
            return transform.offset + torch.stack(means, -1) @ transform.weights.to(x)
        return means[0]

    def _average(self, X: Tensor, values: Tensor) -> Tensor:
        """The acquisition value of candidates X, from the `... x S` values of their fantasies."""
        if self.current_value is not None:
            current = torch.as_tensor(self.current_value, dtype=values.dtype, device=values.device)
            values = values - current.unsqueeze(-1)
        if self.cost_aware_utility is None:
            return values.mean(-1).to(X.dtype)
        deltas = values.movedim(-1, 0).to(X.dtype)
        return self.cost_aware_utility(X, deltas, self.cost_sampler).mean(0)

    def _after(
        self, state: State, candidates: Prediction, rows: Rows, choices: Tensor, draws: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """One output's `... x S x choices` fantasy means and, for an objective, variances."""
        lower, _ = candidates.noisy_root(state.prior.noise(rows))
        points = state.prior.embed_query(choices.flatten(-3, -2))
        mean, covariance = candidates.relate(points)
        if state.prior.has_labels:
            draws = draws.view(len(draws), *[1] * (rows.x.dim() - 2), -1)
            draws = two_point(draws, candidates.mean(), candidates.variance()).movedim(0, -2)
        shape = choices.shape[-3:-1]
        slopes = whiten(covariance, lower).unflatten(-2, shape)
        mean = mean.unflatten(-1, shape) + (slopes * draws.unsqueeze(-2)).sum(-1)
        if self.objective is None:
            return mean, None
        variance = candidates.process.at(points).variance().unflatten(-1, shape)
        return mean, torch.maximum(variance - squared_norms(slopes), 1e-12 * variance)

    def _expected_objective(
        self, means: Sequence[Tensor], variances: Sequence[Tensor], choices: Tensor
    ) -> Tensor:
        """The mean over inner samples. The objective gets BoTorch's shapes, with choices for q."""
        mean, variance, x = (
            t.movedim(-3, 0)
            for t in (torch.stack(list(means), -1), torch.stack(list(variances), -1), choices)
        )
        x = x.expand(len(mean), *x.shape[1:])
        draws = torch.stack(
            draws_by_output(self.inner_sampler, [x[..., :1, :]] * len(means)), dim=-1
        )
        draws = draws.view(len(draws), *[1] * (x.dim() - 1), -1).to(mean)
        samples = torch.addcmul(mean, variance.sqrt(), draws).to(x.dtype)
        return self.objective(samples, X=x).mean(0).movedim(0, -2)
