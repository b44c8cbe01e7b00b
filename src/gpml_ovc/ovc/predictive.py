"""A `Prediction` as a GPyTorch distribution."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, LinearOperator
from torch import Tensor

from .covariance import Joint, Stack
from .linalg import dot
from .process import Prediction

Normal = TypeVar("Normal", bound=MultivariateNormal)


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

    _joint: Joint | None = None  # None in copies that GPyTorch builds from our moments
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
        return _deferred(cls, mean, _joint=Joint(mean, prediction, noise))

    @property
    def base_sample_shape(self) -> torch.Size:
        return super().base_sample_shape if self._joint is None else self.event_shape

    @property
    def variance(self) -> Tensor:
        return super().variance if self._joint is None else self._covar._diagonal()

    def rsample(
        self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None
    ) -> Tensor:
        if self._joint is None:
            return super().rsample(torch.Size(sample_shape), base_samples)
        if base_samples is None:
            base_samples = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()
        # Fantasies share one factor, and a batch of candidates usually shares its draws.
        shape = (*base_samples.shape[: base_samples.dim() - self.loc.dim()], *self.loc.shape)
        z = base_samples[tuple(slice(None if step else 1) for step in base_samples.stride()[:-1])]
        spread = dot(self._joint.lower.to(self.loc.dtype), z.to(self.loc))
        return (self.loc + spread).expand(shape).contiguous()

    @cached_property
    def _covar(self) -> LinearOperator:
        assert self._joint is not None
        covariance = self._joint.operator()
        covariance.likelihood_unit = self.likelihood_unit
        return covariance


class _FloorlessNormal(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        diagonal = self.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return diagonal.clamp_min(0).expand(*self.batch_shape, -1)


class _FloorlessMultitaskNormal(MultitaskMultivariateNormal, _FloorlessNormal):
    """Stored one output after another. GPyTorch's arithmetic and density would forget that."""

    def __init__(self, *args: Any, interleaved: bool = False, **options: Any) -> None:
        super().__init__(*args, interleaved=interleaved, **options)

    def log_prob(self, value: Tensor) -> Tensor:
        return MultivariateNormal.log_prob(self, value.mT.flatten(-2))

    def unsqueeze(self, dim: int) -> MultivariateNormal:
        dim = range(len(self.batch_shape) + 1)[dim]
        return type(self)(self.mean.unsqueeze(dim), self.lazy_covariance_matrix.unsqueeze(dim))

    def __getitem__(self, index: Any) -> MultivariateNormal:
        return without_floor(super().__getitem__(index))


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
        if {part.batch_shape for part in self._parts} != {self.batch_shape}:
            return super().rsample(torch.Size(sample_shape), base_samples)
        if base_samples is None:
            return torch.stack([part.rsample(sample_shape) for part in self._parts], dim=-1)
        # GPyTorch reads the last two dimensions as if they were m x n.
        draws = base_samples.reshape(*base_samples.shape[:-2], len(self._parts), -1).unbind(-2)
        pairs = zip(self._parts, draws, strict=True)
        return torch.stack([part.rsample(sample_shape, z) for part, z in pairs], dim=-1)

    @cached_property
    def _covar(self) -> LinearOperator:
        parts = [part.lazy_covariance_matrix for part in self._parts]
        return BlockDiagLinearOperator(Stack(self.mean.mT, parts).operator())


def without_floor(normal: MultivariateNormal) -> MultivariateNormal:
    """The same distribution, without GPyTorch's absolute floor on variances."""
    if not isinstance(normal, MultitaskMultivariateNormal):
        return _FloorlessNormal(normal.mean, normal.lazy_covariance_matrix)
    assert not normal._interleaved
    return _FloorlessMultitaskNormal(normal.mean, normal.lazy_covariance_matrix)
