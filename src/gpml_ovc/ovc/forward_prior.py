"""The prior that a user's `ApproximateGP.forward` defines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    Likelihood,
    MultitaskGaussianLikelihood,
    _GaussianLikelihoodBase,
)
from linear_operator.operators import LinearOperator
from torch import Tensor, nn

from .cloning import submodules
from .kernels import as_function, expand_batches
from .linalg import full_precision
from .prior import Points, Prior
from .rows import Rows


class ForwardPrior(Prior):
    """Any mean, kernel and feature map, exactly as `forward` combines them.

    Usually `forward` ends in one lazy kernel call, whose input is the output of the feature map.
    Then each point is mapped once and its features are kept. Otherwise every covariance comes
    from calling `forward` on both sets of points.
    """

    def __init__(self, model: nn.Module, inducing_points: Tensor, nugget: float) -> None:
        self.model, self.nugget = model, nugget
        self.dtype, self.batch_shape = inducing_points.dtype, inducing_points.shape[:-2]
        covariance = self._forward(inducing_points[..., :2, :]).lazy_covariance_matrix
        self.kernel_module = None
        if is_one_kernel_call(covariance):
            self.kernel_module, self.feature_dtype = covariance.kernel, covariance.x1.dtype
            one = inducing_points.new_ones((), dtype=torch.float64)
            self.kernel = as_function(covariance.kernel, self.feature_dtype, one, select=False)
        else:
            self.kernel = _JointKernel(self._forward)

    def _forward(self, x: Tensor) -> MultivariateNormal:
        if self.batch_shape:
            x = x.expand(*torch.broadcast_shapes(x.shape[:-2], self.batch_shape), -1, -1)
        with settings.lazily_evaluate_kernels(True):
            return self.model.forward(x.to(self.dtype))

    def embed(self, x: Tensor) -> Points:
        output = self._forward(x)
        features = x if self.kernel_module is None else output.lazy_covariance_matrix.x1
        # Copies, as either could be a view of a parameter that is later edited in place.
        return Points(*(t.to(torch.float64, copy=True) for t in (features, output.mean)))

    def lazy_covariance(self, features: Tensor) -> LinearOperator:
        if self.kernel_module is None:
            return self._forward(features).lazy_covariance_matrix
        features = features.to(self.feature_dtype)
        return LazyEvaluatedKernelTensor(features, features, kernel=self.kernel_module)

    def treats_rows_alone(self, x: Tensor) -> bool:
        """Whether a point's prior is the same whichever points come with it, as a GP's must be."""
        half = max(x.shape[-2] // 2, 1)
        whole, part = self._forward(x), self._forward(x[..., :half, :])
        size = min(half, 8)
        first, second = (q.lazy_covariance_matrix[..., :size, :size] for q in (whole, part))
        pairs = ((whole.mean[..., :half], part.mean), (first.to_dense(), second.to_dense()))
        scale = whole.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).max()
        return all(
            bool((a - b).abs().max() <= 1e-2 * (a.abs().max() + unit))
            for (a, b), unit in zip(pairs, (scale.sqrt(), scale), strict=True)
        )


def is_one_kernel_call(covariance: LinearOperator) -> bool:
    return (
        type(covariance) is LazyEvaluatedKernelTensor
        and covariance.x1 is covariance.x2
        and not (covariance.params or covariance.last_dim_is_batch)
    )


@dataclass(frozen=True)
class _JointKernel:
    forward: Callable[[Tensor], MultivariateNormal]

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        with full_precision():
            if a is b:
                return self.forward(a).lazy_covariance_matrix.to_dense().to(torch.float64)
            joint = self.forward(torch.cat(expand_batches(a, b), dim=-2)).lazy_covariance_matrix
            return joint[..., : a.shape[-2], a.shape[-2] :].to_dense().to(torch.float64)

    def diagonal(self, a: Tensor) -> Tensor:
        with full_precision():
            covariance = self.forward(a).lazy_covariance_matrix
            return covariance.diagonal(dim1=-2, dim2=-1).to(torch.float64)


def gaussian_noise(
    likelihood: Likelihood | None, rows: Rows, like: Tensor, is_given: bool
) -> Tensor:
    """The float64 noise variance of each row under a user's likelihood."""
    is_fixed = isinstance(likelihood, FixedNoiseGaussianLikelihood)
    if is_given:
        added = likelihood.second_noise if likelihood is not None and is_fixed else 0.0
        return rows.noise + torch.as_tensor(added).detach().to(rows.noise)
    if likelihood is not None and type(likelihood) is GaussianLikelihood:
        variance = likelihood.noise
    elif isinstance(likelihood, MultitaskGaussianLikelihood) and not likelihood.rank:
        variance = likelihood.noise if likelihood.has_global_noise else 0.0
        by_task = likelihood.task_noises if likelihood.has_task_noise else 0.0
        variance = torch.as_tensor(variance + by_task).unsqueeze(-1)
    elif (
        isinstance(likelihood, _GaussianLikelihoodBase)
        and hasattr(likelihood, "noise_covar")
        and not is_fixed
    ):
        variance = likelihood.noise_covar(rows.x.to(like)).diagonal(dim1=-2, dim2=-1)
    else:
        raise ValueError(
            "Expected a one-dimensional likelihood, or independent Gaussian noise that is known "
            f"for new rows, but got {type(likelihood).__name__}. Set model.likelihood, or pass "
            "likelihood= or noise=."
        )
    return variance.detach().to(torch.float64, copy=True).expand(*variance.shape[:-1], len(rows))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics for a while, without clearing any cache."""
    training = [module for module in submodules(model) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
