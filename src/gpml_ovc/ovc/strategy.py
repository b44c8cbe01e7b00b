"""A GPyTorch variational strategy that can condition on new data."""

from dataclasses import replace
from functools import reduce
from typing import Self

import torch
from gpytorch.likelihoods import Likelihood, _OneDimensionalLikelihood
from gpytorch.models import ApproximateGP
from gpytorch.variational import (
    DeltaVariationalDistribution,
    MeanFieldVariationalDistribution,
    NaturalVariationalDistribution,
    _VariationalDistribution,
)
from torch import Tensor

from . import algebra, checkpoint, multitask, sites
from .arrays import ArrayLike, as_inputs
from .cached_strategy import Cache, CachedStrategy
from .cloning import clone
from .distribution import OVCVariationalDistribution, write_moments
from .forward_prior import evaluating, gaussian_noise
from .linalg import dot
from .observer import Observer
from .pivoting import MARGIN
from .process import Process
from .rows import Rows, as_rows, observed, require_unbatched
from .snapshot import Snapshot, detached
from .stream import NUM_RECENT, PivotWeights, Policy, Stream, is_review_due
from .summary import Summary


class OVCVariationalStrategy(CachedStrategy):
    """A drop-in for `VariationalStrategy` whose model can absorb data without retraining.

    Training and checkpoints give the same results. Then `model.get_fantasy_model` conditions
    exactly and returns a new model, while `update` works in place at bounded cost.

    Args:
        model: The `ApproximateGP` that owns this strategy.
        inducing_points: `M x d` starting locations.
        variational_distribution: Any stock distribution, or None to train c and C.
        learn_inducing_locations: Whether the locations are parameters.
        jitter_val: As for `VariationalStrategy`.
        move_inducing_points: Whether `update` may replace inducing points. By default it may if
            the locations are learnt.
        pivot_margin: The factor by which a newcomer must beat an inducing point. By default 3.
        num_recent: How many of the newest rows stay exact while the points may move. By default 32.
        pivot_weights: Maps candidates and estimates of f there to weights on their variances.
        pivot_by_usage: Whether a point's variance counts for as many rows as depend on it.
        site_method: How non-Gaussian rows become Gaussian sites: "natural" or "laplace".
    """

    def __init__(
        self,
        model: ApproximateGP,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution | None = None,
        learn_inducing_locations: bool = True,
        jitter_val: float | None = None,
        *,
        move_inducing_points: bool | None = None,
        pivot_margin: float = MARGIN,
        num_recent: int = NUM_RECENT,
        pivot_weights: PivotWeights | None = None,
        pivot_by_usage: bool = True,
        site_method: str = "natural",
    ) -> None:
        size = len(inducing_points) if inducing_points.dim() == 1 else inducing_points.shape[-2]
        if variational_distribution is None:
            own = OVCVariationalDistribution(size, inducing_points.shape[:-2])
            variational_distribution = own.to(inducing_points)
        super().__init__(
            model, inducing_points, variational_distribution, learn_inducing_locations, jitter_val
        )
        move = learn_inducing_locations if move_inducing_points is None else move_inducing_points
        self._policy = Policy(size, move, pivot_margin, num_recent, pivot_weights, pivot_by_usage)
        self.site_method = site_method
        self._exact_rows = ()
        self._num_folded = 0  # paces the elections
        self._cache = None
        # What a mean-field q(v) cannot hold after an update: the root of its correlation matrix.
        self.register_buffer("correlation_root", None)
        # What float32 natural parameters cannot: W and m, above the vector that was written.
        self.register_buffer("unrounded", None)
        self.register_state_dict_post_hook(checkpoint.save)
        self.register_load_state_dict_pre_hook(checkpoint.load)

    @property
    def c(self) -> Tensor:
        """The paper's c = K_uv Σ⁻¹ (y - μ), over all rows absorbed."""
        lower, sums = self._sums()
        return dot(lower, sums.c).to(self.inducing_points.dtype)

    @property
    def C(self) -> Tensor:
        """The paper's C = K_uv Σ⁻¹ K_vu, over all rows absorbed."""
        lower, sums = self._sums()
        return (lower @ sums.C @ lower.mT).to(self.inducing_points.dtype)

    def get_fantasy_model(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        likelihood: Likelihood | None = None,
        noise: ArrayLike | None = None,
        **row_arguments: ArrayLike,
    ) -> ApproximateGP:
        """A copy of the model, in eval mode, conditioned exactly on new observations.

        Args:
            inputs: `... x q x d`. Predictions are differentiable in them, and in the targets.
            targets: `... x q`, where extra leading dimensions are fantasies. NaN is skipped.
            likelihood: Any one-dimensional likelihood. By default `model.likelihood`.
            noise: `... x q` Gaussian noise variances, in place of the likelihood.
            row_arguments: Per-row keywords of the likelihood, such as `trials`.
        """
        cache = self._conditionable()
        with evaluating(self.model):
            rows, observer = self._read(
                inputs, targets, likelihood, noise, row_arguments, flat=True
            )
            if observer is not None:
                prediction = self._process(cache).at_rows(rows)
                rows = replace(sites.against(observer, prediction, rows), labels=None)
        model, strategy = clone({"model": self.model, "strategy": self}).values()
        model.eval()
        strategy._adopt(cache, self._exact_rows, rows)
        return model

    @detached
    def update(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        likelihood: Likelihood | None = None,
        noise: ArrayLike | None = None,
        **row_arguments: ArrayLike,
    ) -> Self:
        """Absorb `n x d` inputs and `n` targets in place, keeping the model's size bounded.

        The keywords are those of `get_fantasy_model`. Parameter objects are kept, so an optimiser
        stays valid. A batch of models takes `... x n` targets, and keeps its inducing points.
        """
        with evaluating(self.model):
            before, policy = self._stream()
            is_batch = bool(before.summary.batch_shape)
            rows, observer = self._read(inputs, targets, likelihood, noise, row_arguments, is_batch)
            self._require_own_batch(rows, "update")
            if len(rows):
                self._absorb(before, rows, before.num_due(len(rows), policy), policy, observer)
        return self

    @detached
    def set_inducing_points(self, inducing_points: ArrayLike) -> Self:
        """Carry the posterior over to other `M′ x d` locations, by projecting c and C."""
        old = self.inducing_points
        inputs = as_inputs(inducing_points, "inducing_points", old.shape[-1], old.device)
        policy = replace(self._policy, budget=len(inputs))
        with evaluating(self.model):
            stream, _ = self._stream()
            stream = Stream.of(stream.summary.moved_to(inputs), stream.recent, stream.blank)
            checkpoint.resize(self, policy.budget)
            self._commit(stream, summary_changed=True)
        return self

    def _conditionable(self) -> Cache:
        cache = self._current()
        if not cache.rows_alone:
            raise ValueError(
                "Expected `forward` to treat each row on its own, but its output for a point "
                "changes with the other points passed. Replace statistics of the current batch "
                "(such as x.min()) by fixed ones, or by gpytorch.utils.grid.ScaleToBounds."
            )
        return cache

    @detached
    def _adopt(self, cache: Cache, inherited: tuple[Rows, ...], rows: Rows) -> None:
        """Become the fantasy of the strategy that we were copied from, reusing its factors."""
        prior = self._prior()
        summary = replace(cache.summary, basis=replace(cache.summary.basis, prior=prior))
        process = Process(prior, cache.process.stages).condition(rows)
        self._exact_rows = (*inherited, rows) if len(rows) else inherited
        self._cache = Cache(
            Snapshot(self.model, cache.snapshot.values), summary, process, cache.blank, True
        )

    def _stream(self) -> tuple[Stream, Policy]:
        if isinstance(self._variational_distribution, DeltaVariationalDistribution):
            raise TypeError(
                "Expected a q(u) with a covariance, but DeltaVariationalDistribution has none, so "
                "data cannot move it. Use another distribution, or get_fantasy_model."
            )
        cache = self._conditionable()
        recent = Rows.empty(self.inducing_points)
        for rows in self._exact_rows:
            self._require_own_batch(rows, "Updating or training a fantasy model")
        if not cache.summary.batch_shape:
            recent = sum((rows.detach() for rows in self._exact_rows), recent)
            process = cache.process
            if len(self._exact_rows) > 1:
                process = Process.of(cache.summary).condition(recent)
            return Stream(cache.summary, recent, cache.blank, process), self._policy
        # The members of a batch would each want other points, and their rows cannot be joined.
        summary = reduce(Summary.absorb, self._exact_rows, cache.summary)
        return Stream.of(summary, recent, blank=False), replace(self._policy, move=False)

    def _require_own_batch(self, rows: Rows, action: str) -> None:
        if rows.batch_shape:
            own = self._current().summary.batch_shape
            if torch.broadcast_shapes(own, rows.batch_shape) != own:
                require_unbatched(rows, action)

    @detached
    def _fold_exact_rows(self) -> None:
        with evaluating(self.model):
            stream, policy = self._stream()
            if count := len(stream.recent):
                self._absorb(stream, stream.recent[:0], count, policy, None)
            else:
                self._commit(stream, summary_changed=True)

    def _absorb(
        self, stream: Stream, rows: Rows, count: int, policy: Policy, observer: Observer | None
    ) -> None:
        """Add rows, and fold the oldest `count` exact ones into q(u)."""
        if count:
            is_due = is_review_due(self._num_folded, count, policy.budget)
            election = stream.election(rows, count, policy, observer, is_due)
            stream, _ = stream.folded(election, count, observer)
        else:
            stream = stream.holding(rows, observer)
        self._commit(replace(stream, recent=replace(stream.recent, labels=None)), count > 0)
        self._num_folded += count

    def _commit(self, stream: Stream, summary_changed: bool) -> None:
        """Write a stream's state into the parameters and buffers."""
        if summary_changed:
            stream = replace(stream, summary=stream.summary.triangular())
            distribution, lower = self._variational_distribution, stream.summary.moments.root
            write_moments(distribution, stream.summary.moments)
            if isinstance(distribution, MeanFieldVariationalDistribution):
                self.correlation_root = lower / lower.norm(dim=-1, keepdim=True)
            elif (
                isinstance(distribution, NaturalVariationalDistribution)
                and distribution.dtype != torch.float64
            ):
                vectors = stream.summary.moments.mean, distribution.natural_vec
                lower = lower.expand(*vectors[1].shape, -1)
                rows = [vector.expand_as(vectors[1]).unsqueeze(-2) for vector in vectors]
                self.unrounded = torch.cat([lower, *rows], dim=-2).to(distribution.dtype)
            self.inducing_points.copy_(stream.summary.basis.inputs)
            self.variational_params_initialized.fill_(not stream.blank)
            self._memoize_cache = {}
        kept = None if summary_changed or self._cache is None else self._cache.snapshot
        snapshot = kept or Snapshot(self.model)
        self._exact_rows = (stream.recent,) if len(stream.recent) else ()
        self._cache = Cache(snapshot, stream.summary, stream.process, stream.blank, True)

    def _sums(self) -> tuple[Tensor, algebra.Sums]:
        summary = self._with_exact_rows()
        return summary.basis.lower, algebra.implied_sums(summary.moments)

    def _read(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        likelihood: Likelihood | None,
        noise: ArrayLike | None,
        row_arguments: dict[str, ArrayLike],
        flat: bool,
    ) -> tuple[Rows, Observer | None]:
        """Checked rows, and how to find their sites if they are not Gaussian."""
        points = self.inducing_points
        x = as_inputs(inputs, "inputs", points.shape[-1], points.device)
        rows = as_rows(x, targets, noise, ("targets", "noise"), flat)
        likelihood = getattr(self.model, "likelihood", None) if likelihood is None else likelihood
        if noise is None and isinstance(likelihood, _OneDimensionalLikelihood):
            observer = Observer(likelihood, self.site_method)
            return observed(observer.label(rows, "targets", row_arguments)), observer
        if row_arguments:
            raise TypeError(f"Expected likelihood= or noise=, but got {sorted(row_arguments)}.")
        return observed(
            replace(rows, noise=gaussian_noise(likelihood, rows, points, noise is not None))
        ), None


multitask.extend_wrappers_of(OVCVariationalStrategy)
