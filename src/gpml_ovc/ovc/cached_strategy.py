"""The predicting half of `OVCVariationalStrategy`: a float64 posterior that is never stale."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.variational import VariationalStrategy
from linear_operator.operators import (
    AddedDiagLinearOperator,
    LinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from . import algebra
from .distribution import as_normal, read_moments
from .forward_prior import ForwardPrior, evaluating
from .linalg import add_diagonal, cholesky, eye_like, lower_root
from .predictive import PredictiveNormal
from .prior import Points
from .process import Process
from .reuse import reuse
from .rows import Rows
from .snapshot import Snapshot, detached
from .summary import Basis, Summary
from .training import joint_correction, kernel_blocks, marginal_correction


@dataclass(frozen=True)
class Cache:
    """The float64 posterior, valid while the model matches the snapshot."""

    snapshot: Snapshot
    summary: Summary
    process: Process  # the summary given the exact rows
    blank: bool  # q(u) is still the prior
    rows_alone: bool


class CachedStrategy(VariationalStrategy):
    """Trains as the stock strategy does, and predicts from q(u) given any exact rows."""

    _exact_rows: tuple[Rows, ...]
    _cache: Cache | None

    @property
    def variational_distribution(self) -> torch.distributions.Distribution:
        """The whitened q(v), with any exact rows projected onto it."""
        if not self.training:
            self._memoize_cache: dict[Any, Any] = {}
        if self._exact_rows:
            mean, root = self._with_exact_rows().moments
        elif self.correlation_root is not None:
            mean, root = self._read_moments()
        else:
            return super().variational_distribution
        dtype = self.inducing_points.dtype
        return as_normal(mean.to(dtype), (lower_root(root) if self._exact_rows else root).to(dtype))

    def __call__(
        self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any
    ) -> MultivariateNormal:
        if prior:
            return super().__call__(x, prior=True, diag=diag, **kwargs)
        if self._exact_rows and self.training and torch.is_grad_enabled():
            self._fold_exact_rows()  # the ELBO must see all that the model knows in q(u)
        is_stock = not self._exact_rows and (self.training or kwargs or settings.trace_mode.on())
        cache = None if is_stock else self._current()
        if cache is None or not (cache.rows_alone or self._exact_rows):
            return super().__call__(x, diag=diag, **kwargs)
        if kwargs:
            raise TypeError(
                f"Expected no extra arguments after conditioning, but got {sorted(kwargs)}: their "
                "values at the new rows are unknown. Pass them to `forward` as input columns."
            )
        if self.training:
            with evaluating(self.model):
                return self._predict(x, cache)
        return self._predict(x, cache)

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: LinearOperator | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        """The stock equations. A training step takes a faster route."""
        size, q = inducing_points.shape[-2], (inducing_values, variational_inducing_covar)
        if not (self.training and diag) or settings.trace_mode.on():
            return super().forward(x, inducing_points, *q, diag=diag, **kwargs)
        prior = self.model.forward(torch.cat([inducing_points, x], dim=-2), **kwargs)
        among, cross, own = kernel_blocks(prior.lazy_covariance_matrix, size)
        lower = cholesky(add_diagonal(among.double(), self.jitter_val))
        correction = marginal_correction if size < x.shape[-2] else joint_correction
        shift, change = correction(cross, lower, *q)
        covariance = SumLinearOperator(own.add_jitter(self.jitter_val), change)
        return MultivariateNormal(prior.mean[..., size:] + shift, covariance)

    def _predict(self, x: Tensor, cache: Cache) -> MultivariateNormal:
        process = self._process(cache)
        # With gradients on, the process is new at each call, and merging it would never pay.
        at = process.at if torch.is_grad_enabled() else process.query
        return PredictiveNormal.of(at(process.prior.embed(x)), self.inducing_points.dtype)

    def _process(self, cache: Cache) -> Process:
        """The posterior: cached, or with gradients on, rebuilt around the cached factors."""
        process = cache.process
        if torch.is_grad_enabled():
            prior, basis = self._prior(), cache.summary.basis
            tensors = (*basis.points, basis.lower, *cache.summary.moments)
            parameters = [p for p in self.model.parameters() if p.requires_grad]
            features, mean, lower, *moments = reuse(tensors, self._summary_tensors, parameters)
            basis = Basis(prior, basis.inputs, Points(features, mean), lower)
            summary = Summary(basis, algebra.Moments(*moments))
            process = reduce(Process.condition, self._exact_rows, Process.of(summary))
        return process

    def _prior(self) -> ForwardPrior:
        return ForwardPrior(self.model, self.inducing_points, self.jitter_val)

    def _read_moments(self) -> algebra.Moments:
        distribution, unrounded = self._variational_distribution, self.unrounded
        if unrounded is not None and torch.equal(unrounded[..., -1, :], distribution.natural_vec):
            return algebra.Moments(unrounded[..., -2, :].double(), unrounded[..., :-2, :].double())
        mean, root = read_moments(distribution())
        if self.correlation_root is not None:
            root = root @ self.correlation_root.to(root)
        return algebra.Moments(mean, root)

    def _summary(self) -> Summary:
        """The summary that the parameters describe now."""
        basis = Basis.at(self._prior(), self.inducing_points.to(torch.float64, copy=True))
        mean, root = self._read_moments()
        if not self.variational_params_initialized:
            return Summary(basis, algebra.Moments(torch.zeros_like(mean), eye_like(root)))
        return Summary(basis, algebra.Moments(mean.clone(), root.clone()))

    def _summary_tensors(self) -> tuple[Tensor, ...]:
        with evaluating(self.model):
            summary = self._summary()
        return (*summary.basis.points, summary.basis.lower, *summary.moments)

    def _current(self) -> Cache:
        cache = self._cache
        if (
            cache is None
            or not cache.snapshot.matches(self.model)
            or (cache.process.prior.nugget != self.jitter_val)
        ):
            cache = self._cache = self._build_cache()
        return cache

    @detached
    def _build_cache(self) -> Cache:
        with evaluating(self.model):
            if not self.updated_strategy:  # the stock call converts an unwhitened checkpoint
                super().__call__(self.inducing_points)
            summary = self._summary()
            process = reduce(Process.condition, self._exact_rows, Process.of(summary))
            rows_alone = self._prior().treats_rows_alone(self.inducing_points)
        blank = not self.variational_params_initialized
        return Cache(Snapshot(self.model), summary, process, blank, rows_alone)

    @detached
    def _with_exact_rows(self) -> Summary:
        with evaluating(self.model):
            return reduce(Summary.absorb, self._exact_rows, self._current().summary)

    def _cholesky_factor(self, induc_induc_covar: LinearOperator) -> TriangularLinearOperator:
        # Uncached, unlike the stock method. BoTorch's path sampler counts on that cache for jitter.
        if not self.training and not isinstance(induc_induc_covar, AddedDiagLinearOperator):
            induc_induc_covar = induc_induc_covar.add_jitter(self.jitter_val)
        return TriangularLinearOperator(cholesky(induc_induc_covar.to_dense().to(torch.float64)))

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._cache = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._exact_rows = tuple(
            rows.map(lambda t: t.to(self.inducing_points.device)) for rows in self._exact_rows
        )
        self._memoize_cache = {}
        return self

    def __getstate__(self) -> dict[str, Any]:
        exact_rows = tuple(rows.detach() for rows in self._exact_rows)
        return {**self.__dict__, "_cache": None, "_memoize_cache": {}, "_exact_rows": exact_rows}

    @abstractmethod
    def _fold_exact_rows(self) -> None:
        """Move the exact rows into q(u)."""
