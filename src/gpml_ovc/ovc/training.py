"""GPyTorch's equations for a training step, with fewer passes over the `n x M` matrices."""

from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator
from torch import Tensor

from .forward_prior import is_one_kernel_call
from .kernels import as_function, is_smooth_stationary
from .linalg import dot, gram, unwhiten_dual, whiten


def kernel_blocks(covariance: LinearOperator, size: int) -> tuple[Tensor, Tensor, LinearOperator]:
    """K_uu, K_xu and a lazy K_xx, from what `forward` gave for `size` inducing points and x."""
    if not is_one_kernel_call(covariance):
        among, across = covariance[..., :size, :size], covariance[..., :size, size:]
        return among.to_dense(), across.to_dense().mT, covariance[..., size:, size:]
    module, features = covariance.kernel, covariance.x1
    u, x = features[..., :size, :], features[..., size:, :]
    one = features.new_ones((), dtype=torch.float64)
    kernel = as_function(module, features.dtype, one, select=False)
    if is_smooth_stationary(kernel):
        u = u.double()
        among, across = kernel(u, u), kernel(x.double(), u).to(x.dtype)
    else:
        among, across = (LazyEvaluatedKernelTensor(a, u, kernel=module).to_dense() for a in (u, x))
    return among, across, LazyEvaluatedKernelTensor(x, x, kernel=module)


class Marginals(torch.autograd.Function):
    """φᵀ m and φᵀ D φ for each row, from K_xu, L, m and the symmetric D = S - I."""

    @staticmethod
    def forward(
        ctx: Any, cross: Tensor, lower: Tensor, mean: Tensor, change: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = whiten(cross, lower)
        ctx.save_for_backward(cross, lower, mean, change, features)
        return dot(features, mean), (features @ change).mul_(features).sum(-1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        cross, lower, mean, change, features = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted: redo what it depends on
            features = whiten(cross, lower)
        by_shift, by_variance = (gradient.unsqueeze(-1) for gradient in gradients)
        weighted = features * by_variance
        by_mean, by_change = by_shift.mT @ features, gram(weighted, features)
        # ∂/∂K_xu = (2 ∂/∂v Φ D + ∂/∂μ mᵀ) L⁻¹, and ∂/∂L = -(Φᵀ ∂/∂K_xu)ᵀ
        slopes, weights = (unwhiten_dual(t, lower) for t in (2 * change, mean.unsqueeze(-2)))
        by_cross = (weighted @ slopes).addcmul_(by_shift, weights)
        by_lower = -(by_change @ slopes).addcmul_(by_mean.mT, weights).triu_().mT
        return by_cross, by_lower, by_mean.squeeze(-2), by_change
