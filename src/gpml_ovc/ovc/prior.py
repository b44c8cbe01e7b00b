"""What the algebra needs to know about a Gaussian-process prior."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from .arrays import is_finite, reject
from .kernels import KernelFunction
from .linalg import JITTER, add_diagonal
from .rows import Rows

NOISE_FLOOR = 1e-10
"""The least noise variance, relative to the prior variance."""


class Points(NamedTuple):
    """Inputs as the kernel sees them, with the prior mean there. Both are float64."""

    features: Tensor  # ... x n x d
    mean: Tensor  # ... x n


class Prior(ABC):
    """A mean, a kernel and a noise level, evaluated in float64."""

    kernel: KernelFunction
    nugget: float | Tensor = 0.0
    """White noise that is part of f: GPyTorch's variational jitter."""

    @abstractmethod
    def embed(self, x: Tensor) -> Points:
        """Apply any transform or feature map, and the mean function."""

    @abstractmethod
    def lazy_covariance(self, features: Tensor) -> LinearOperator:
        """The kernel matrix, unevaluated and without the nugget."""

    def embed_data(self, x: Tensor) -> Points:
        """`embed` for rows that will be kept, where one NaN would spoil the model for good."""
        points = self.embed(x)
        if not is_finite(points.features.sum() + points.mean.sum()):
            wrong = ~(points.features.isfinite().all(-1) & points.mean.isfinite())
            expected = "in the domain of the model's transforms and mean"
            reject(wrong, "the inputs", expected, x.expand(*wrong.shape, -1), "Drop that row.")
        return points

    def variance(self, features: Tensor) -> Tensor:
        return self.kernel.diagonal(features) + self.nugget

    def covariance(self, features: Tensor) -> Tensor:
        return add_diagonal(self.kernel(features, features), self.nugget)

    def inducing_covariance(self, features: Tensor, jitter: float = JITTER) -> Tensor:
        """K_uu, with its jitter."""
        covariance = self.kernel(features, features)
        return add_diagonal(covariance, jitter * covariance.diagonal(0, -2, -1) + self.nugget)

    def noise(self, rows: Rows) -> Tensor:
        """The noise variance of each row, before the floor."""
        return rows.noise if rows.weight is None else rows.noise / rows.weight


def floored(noise: Tensor, variance: Tensor) -> Tensor:
    """Noise that is safe to condition on exactly, given the prior variance at its rows."""
    return torch.maximum(noise, NOISE_FLOOR * variance + 1e-150)


def floored_for_summary(noise: Tensor, variance: Tensor, unexplained: Tensor) -> Tensor:
    """Noise that is safe to absorb, given also the variance k - φᵀφ that Z leaves unexplained.

    Inducing points cannot honour a noiseless row between them. Forcing them to would override all
    other data, so such a row counts as noisy by the amount that they cannot explain.
    """
    floor = floored(torch.zeros_like(noise), variance)
    return torch.where(noise > floor, noise, floor + unexplained)
