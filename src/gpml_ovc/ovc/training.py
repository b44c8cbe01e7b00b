"""GPyTorch's equations for a training step, with fewer passes over the `n x M` matrices."""

from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import (
    CholLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    MatmulLinearOperator,
)
from torch import Tensor

from .forward_prior import is_one_kernel_call
from .kernels import as_function, is_smooth_stationary
from .linalg import add_diagonal, dot, eye_like, gram, unwhiten_dual, whiten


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


def joint_correction(
    cross: Tensor, lower: Tensor, mean: Tensor, covariance: LinearOperator | None
) -> tuple[Tensor, LinearOperator]:
    """Φ m and Φ (S - I) Φᵀ, which q(v) = N(m, S) adds to the prior, from K_xu and a float64 L."""
    features = whiten(cross.double(), lower).to(cross)
    if isinstance(covariance, CholLinearOperator) and not covariance.upper:
        root = covariance.root.to_dense()  # the operator's own product takes twice as long
        spread = root @ (features @ root).mT
    else:
        spread = 0.0 if covariance is None else covariance @ features.mT
    shift = dot(features, mean)
    return shift, MatmulLinearOperator(features.expand(*shift.shape, -1), spread - features.mT)


def marginal_correction(
    cross: Tensor, lower: Tensor, mean: Tensor, covariance: LinearOperator | None
) -> tuple[Tensor, LinearOperator]:
    """`joint_correction` on the diagonal alone, as GPyTorch has it for more rows than points."""
    lower = lower.to(cross)
    change = -eye_like(lower) if covariance is None else add_diagonal(covariance.to_dense(), -1.0)
    change = change.expand(*mean.shape, mean.shape[-1])
    shift, variance = Marginals.apply(cross, lower, mean, change)
    return shift, DiagLinearOperator(variance)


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
