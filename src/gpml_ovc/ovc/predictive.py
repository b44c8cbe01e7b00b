"""A `Prediction` as a GPyTorch distribution."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    BlockDiagLinearOperator,
    CatLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    MatmulLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from .linalg import add_diagonal, cholesky, dot, inner
from .process import Prediction

Normal = TypeVar("Normal", bound=MultivariateNormal)

LARGEST_DENSE = 256
"""Covariances over more points than this stay lazy, so that their diagonal is cheap."""


def _deferred(kind: type[Normal], loc: Tensor, **fields: Any) -> Normal:
    """A distribution whose `_covar` is left to a property."""
    normal = object.__new__(kind)
    normal.__dict__.update(
        loc=loc,
        _islazy=True,
        _validate_args=False,
        _batch_shape=loc.shape[:-1],
        _event_shape=loc.shape[-1:],
        _MultivariateNormal__unbroadcasted_scale_tril=None,
        **fields,
    )
    return normal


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
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        return _deferred(cls, mean, _prediction=prediction, _noise=noise, _modes=modes)

    @contextmanager
    def _as_when_made(self) -> Iterator[None]:
        """What is computed late is cached, so it must not depend on the mode of the first call."""
        is_inference, has_gradients = self._modes
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            yield

    @property
    def base_sample_shape(self) -> torch.Size:
        return super().base_sample_shape if self._prediction is None else self.event_shape

    @cached_property
    def variance(self) -> Tensor:
        if self._prediction is None:
            return super().variance
        with self._as_when_made():
            variance = self._prediction.variance()
            if self._noise is not None:
                variance = variance + self._noise
            return variance.to(self.loc.dtype).expand(self.loc.shape)

    def rsample(
        self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None
    ) -> Tensor:
        size = self.loc.shape[-1]
        if self._prediction is None or size > LARGEST_DENSE:
            return super().rsample(torch.Size(sample_shape), base_samples)
        if base_samples is None:
            base_samples = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()
        # Fantasies share one factor, and a batch of candidates usually shares its draws.
        shape = (*base_samples.shape[: base_samples.dim() - self.loc.dim()], *self.loc.shape)
        z = base_samples[tuple(slice(None if step else 1) for step in base_samples.stride()[:-1])]
        lower, z = cholesky(self._dense).to(self.loc.dtype), z.to(self.loc)
        if z.dim() >= lower.dim() - 1 > 1 and z.shape[1 - lower.dim() : -1].numel() == 1:
            spread = inner(z, lower.flatten(0, -2))  # one product, already in the result's layout
            spread = spread.view(*z.shape[: 1 - lower.dim()], *lower.shape[:-1])
        else:
            spread = dot(lower, z)
        return (self.loc + spread).expand(shape).contiguous()

    @cached_property
    def _dense(self) -> Tensor:
        assert self._prediction is not None
        with self._as_when_made():
            dense = self._prediction.covariance()
            return dense if self._noise is None else add_diagonal(dense, self._noise)

    @cached_property
    def _covar(self) -> LinearOperator:
        assert self._prediction is not None
        size = self.loc.shape[-1]
        with self._as_when_made():
            if size <= LARGEST_DENSE:
                covariance = _DenseCovariance(
                    self._dense.to(self.loc.dtype).expand(*self.loc.shape, size)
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


class IndependentNormals(_FloorlessMultitaskNormal):
    """Independent outputs, whose block-diagonal covariance is built only when asked for."""

    _parts: Sequence[MultivariateNormal] = ()  # empty in copies that GPyTorch builds

    @classmethod
    def of(cls, parts: Sequence[MultivariateNormal]) -> "IndependentNormals":
        means = torch.stack(torch.broadcast_tensors(*(part.loc for part in parts)), dim=-2)
        layout = {"_output_shape": means.mT.shape, "_interleaved": False}
        return _deferred(cls, means.flatten(-2), _parts=parts, **layout)

    @property
    def variance(self) -> Tensor:
        if not self._parts:
            return super().variance
        return torch.stack(torch.broadcast_tensors(*(part.variance for part in self._parts)), -1)

    def rsample(
        self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None
    ) -> Tensor:
        if base_samples is None or {part.batch_shape for part in self._parts} != {self.batch_shape}:
            return super().rsample(torch.Size(sample_shape), base_samples)
        # GPyTorch reads the last two dimensions as if they were m x n.
        draws = base_samples.reshape(*base_samples.shape[:-2], len(self._parts), -1).unbind(-2)
        pairs = zip(self._parts, draws, strict=True)
        return torch.stack([part.rsample(sample_shape, z) for part, z in pairs], dim=-1)

    @cached_property
    def _covar(self) -> LinearOperator:
        blocks = [p.lazy_covariance_matrix.expand(*self.batch_shape, -1, -1) for p in self._parts]
        if blocks[0].shape[-1] <= LARGEST_DENSE:
            stacked = _DenseCovariance(torch.stack([block.to_dense() for block in blocks], dim=-3))
        else:
            stacked = CatLinearOperator(
                *(block.unsqueeze(-3) for block in blocks), dim=-3, output_device=self.loc.device
            )
        return BlockDiagLinearOperator(stacked)


def without_floor(normal: MultivariateNormal) -> MultivariateNormal:
    """The same distribution, without GPyTorch's absolute floor on variances."""
    if type(normal) is MultitaskMultivariateNormal:
        covariance = normal.lazy_covariance_matrix
        return _FloorlessMultitaskNormal(normal.mean, covariance, interleaved=normal._interleaved)
    return _FloorlessNormal(normal.mean, normal.lazy_covariance_matrix)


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
