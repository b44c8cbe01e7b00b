"""A `Prediction` as a GPyTorch distribution."""

from functools import cached_property
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    MatmulLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from .linalg import add_diagonal, cholesky
from .process import Prediction

LARGEST_DENSE = 256
"""Covariances over more points than this stay lazy, so that their diagonal is cheap."""


class PredictiveNormal(MultivariateNormal):
    """A normal distribution that computes its variance or covariance only when asked.

    GPyTorch's floor on variances and its Cholesky jitter are absolute, which is wrong for targets
    in small units. Here both are relative.
    """

    _prediction: Prediction | None = None  # None in copies that GPyTorch builds from our moments
    likelihood_unit: Tensor | None = None
    """If set, the units of the noise that a likelihood adds, as in `gp.likelihood(gp(x))`."""

    @classmethod
    def of(
        cls,
        prediction: Prediction,
        dtype: torch.dtype,
        noise: Tensor | None = None,
        batch_shape: tuple[int, ...] = (),
    ) -> "PredictiveNormal":
        """The distribution of f, or with `noise` of y, over at least the given batch shape."""
        mean = prediction.mean().to(dtype)
        if batch_shape or (noise is not None and noise.dim() > 1):
            noise_shape = () if noise is None else noise.shape
            mean = mean.expand(torch.broadcast_shapes(mean.shape, (*batch_shape, 1), noise_shape))
        self = cls.__new__(cls)
        self.__dict__.update(
            loc=mean,
            _islazy=True,
            _validate_args=False,
            _batch_shape=mean.shape[:-1],
            _event_shape=mean.shape[-1:],
            _MultivariateNormal__unbroadcasted_scale_tril=None,
            _prediction=prediction,
            _noise=noise,
            _grad_enabled=torch.is_grad_enabled(),
        )
        return self

    @cached_property
    def variance(self) -> Tensor:
        if self._prediction is None:
            return super().variance
        with torch.set_grad_enabled(self._grad_enabled):
            variance = self._prediction.variance()
            if self._noise is not None:
                variance = variance + self._noise
            return variance.to(self.loc.dtype).expand(self.loc.shape)

    @cached_property
    def _covar(self) -> LinearOperator:
        assert self._prediction is not None
        size = self.loc.shape[-1]
        with torch.set_grad_enabled(self._grad_enabled):
            if size <= LARGEST_DENSE:
                dense = self._prediction.covariance()
                dense = dense if self._noise is None else add_diagonal(dense, self._noise)
                covariance = _DenseCovariance(
                    dense.to(self.loc.dtype).expand(*self.loc.shape, size)
                )
            else:
                covariance = _LazyCovariance(
                    self._lazy_sum(self._prediction), result_dtype=self.loc.dtype
                )
        covariance.likelihood_unit = self.likelihood_unit
        return covariance

    def _lazy_sum(self, prediction: Prediction) -> LinearOperator:
        prior, features = prediction.process.prior, prediction.points.features
        kernel, size = prior.lazy_covariance(features), self.loc.shape[-1]
        diagonal = features.new_zeros(size) + prior.nugget
        diagonal = diagonal if self._noise is None else diagonal + self._noise
        terms = [kernel, DiagLinearOperator(diagonal.to(kernel.dtype))]
        for sign, factor in prediction.signed_factors():
            factor = factor.to(kernel.dtype)
            terms.append(MatmulLinearOperator(factor, sign * factor.mT))
        return SumLinearOperator(*(term.expand(*self.loc.shape, size) for term in terms))


class _FloorlessNormal(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        diagonal = self.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return diagonal.clamp_min(0).expand(*self.batch_shape, -1)


class _FloorlessMultitaskNormal(MultitaskMultivariateNormal, _FloorlessNormal):
    pass


def without_floor(normal: MultivariateNormal) -> MultivariateNormal:
    """The same distribution, without GPyTorch's absolute floor on variances."""
    if type(normal) is MultitaskMultivariateNormal:
        covariance = normal.lazy_covariance_matrix
        return _FloorlessMultitaskNormal(normal.mean, covariance, interleaved=normal._interleaved)
    if type(normal) is MultivariateNormal:
        return _FloorlessNormal(normal.mean, normal.lazy_covariance_matrix)
    return normal


class _Covariance(LinearOperator):
    likelihood_unit: Tensor | None = None

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = cholesky(self.to_dense())
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)

    def __add__(self, other: Any) -> LinearOperator:
        if self.likelihood_unit is not None and isinstance(other, DiagLinearOperator):
            other = DiagLinearOperator(other.diagonal() * self.likelihood_unit)
        return super().__add__(other)


class _DenseCovariance(_Covariance, DenseLinearOperator):
    pass


class _LazyCovariance(_Covariance):
    """Rounds an operator to `result_dtype` only after its terms have cancelled."""

    def __init__(self, precise: LinearOperator, result_dtype: torch.dtype) -> None:
        super().__init__(precise, result_dtype=result_dtype)
        self.precise, self.result_dtype = precise, result_dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.result_dtype

    def _like(self, precise: LinearOperator) -> "_LazyCovariance":
        return _LazyCovariance(precise, self.result_dtype)

    def _size(self) -> torch.Size:
        return self.precise.shape

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.precise._matmul(rhs.to(self.precise.dtype)).to(rhs.dtype)

    def _transpose_nonbatch(self) -> LinearOperator:
        return self._like(self.precise.mT)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return self._like(self.precise._expand_batch(batch_shape))

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._like(self.precise._getitem(*indices))

    def _diagonal(self) -> Tensor:
        return self.precise._diagonal().to(self.result_dtype)

    def to_dense(self) -> Tensor:
        return self.precise.to_dense().to(self.result_dtype)
