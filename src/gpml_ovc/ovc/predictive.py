"""A `Prediction` as a GPyTorch distribution."""

from functools import cached_property

import torch
from gpytorch.distributions import MultivariateNormal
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
        size, dtype = self.loc.shape[-1], self.loc.dtype
        shape = (*self.loc.shape, size)
        with torch.set_grad_enabled(self._grad_enabled):
            if size <= LARGEST_DENSE:
                covariance = self._prediction.covariance()
                if self._noise is not None:
                    covariance = add_diagonal(covariance, self._noise)
                return _DenseCovariance(covariance.to(dtype).expand(shape))
            prior, features = self._prediction.process.prior, self._prediction.points.features
            diagonal = features.new_zeros(size) + prior.nugget
            diagonal = diagonal if self._noise is None else diagonal + self._noise
            terms = [prior.lazy_covariance(features, dtype), DiagLinearOperator(diagonal.to(dtype))]
            for sign, factor in self._prediction.signed_factors():
                factor = factor.to(dtype)
                terms.append(MatmulLinearOperator(factor, sign * factor.mT))
            return _LazyCovariance(*(term.expand(shape) for term in terms))


class _RelativeJitter(LinearOperator):
    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = cholesky(self.to_dense())
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)


class _DenseCovariance(_RelativeJitter, DenseLinearOperator):
    pass


class _LazyCovariance(_RelativeJitter, SumLinearOperator):
    pass
