"""RBF and Matérn kernels, written for speed.

At our sizes time goes to allocating memory and to autograd's bookkeeping. So a kernel matrix is one
autograd node, built in place. It uses exp2 and rsqrt, which on a CPU take a third and a half of the
time of exp and sqrt.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .linalg import inner, is_tracked

_LOG2_E = 1 / math.log(2)
_SLOPE = {math.inf: -1.0, 0.5: -1 / 2, 1.5: -1 / 2, 2.5: -1 / 6}


@dataclass(frozen=True)
class Stationary:
    """s² g(r) at r = ‖(a - b) * stretch‖, for g = e^(-r²) or a Matérn polynomial times e^(-r)."""

    nu: float  # Matérn smoothness; infinite for RBF
    stretch: Tensor
    variance: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if is_tracked(a, b, self.stretch, self.variance):
            # Its gradient in the variance divides by it.
            variance = self.variance + 1e-200 if self.variance.requires_grad else self.variance
            return _Smooth.apply(a, b, self.stretch, variance, self.nu)
        result = squared_distance(*_scaled(a, b, self.stretch))
        step = 2**15 * torch.get_num_threads()  # temporaries that stay in each core's cache
        if result.numel() < 4 * step or not (result.is_cpu and result.is_contiguous()):
            return _radial(result, self.variance, self.nu)[0]
        for part in result.view(-1).split(step):
            part.copy_(_radial(part, self.variance, self.nu)[0])
        return result

    def diagonal(self, a: Tensor) -> Tensor:
        return self.variance.expand(a.shape[:-1])


def _scaled(a: Tensor, b: Tensor, stretch: Tensor) -> tuple[Tensor, Tensor]:
    # Centring keeps the digits of large inputs, such as Unix seconds.
    centre = b[(0,) * (b.dim() - 1)].detach() if b.numel() else 0.0
    scaled = (a - centre) * stretch
    return scaled, scaled if a is b else (b - centre) * stretch


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """‖a - b‖² for all pairs of rows, which should be centred."""
    # Differences are exact. The expansion below is faster for many rows in several dimensions.
    if a.shape[-1] == 1:
        return (a - b.mT).square_()
    if max(a.numel() * b.shape[-2], b.numel() * a.shape[-2]) <= 8192:
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).square_().sum(-1)
    # ‖a - b‖² = [a, ‖a‖², 1] · [-2b, 1, ‖b‖²]
    # Rounding the norms down makes equal points come out at zero, which Matérn-½'s cusp needs.
    norm_a, norm_b = ((x * x).sum(-1, keepdim=True) * (1 - 2**-49) for x in (a, b))
    left = torch.cat([a, norm_a, torch.ones_like(norm_a)], dim=-1)
    return inner(left, torch.cat([-2 * b, torch.ones_like(norm_b), norm_b], dim=-1))


def _radial(squared: Tensor, variance: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """The kernel, and its derivative in r² over `_SLOPE[nu]`. Overwrites `squared`."""
    if nu == math.inf:
        value = squared.mul_(-_LOG2_E).exp2_().mul_(variance)
        return value, value
    r = squared.clamp_min_(1e-60).rsqrt().mul_(squared)
    decay = (r * -_LOG2_E).exp2_().mul_(variance)
    if nu == 0.5:  # e⁻ʳ / r, taken as 0 at the cusp
        return decay, r.div_(squared.add_(1e-16)).mul_(decay)
    linear = torch.addcmul(decay, decay, r, out=r)  # s² (1 + r) e⁻ʳ
    if nu == 1.5:
        return linear, decay
    return torch.addcmul(linear, decay, squared, value=1 / 3, out=decay), linear


class _Smooth(torch.autograd.Function):
    """Differentiates through r², which avoids the singular square root at r = 0."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, stretch: Tensor, variance: Tensor, nu: float
    ) -> Tensor:
        scaled = _scaled(a, b, stretch)
        value, slope = _radial(squared_distance(*scaled), variance, nu)
        ctx.save_for_backward(a, b, stretch, variance, value, slope, *scaled)
        ctx.nu = nu
        return value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        raw_a, raw_b, stretch, variance, value, slope, a, b = ctx.saved_tensors
        needs_a, needs_b, needs_stretch, needs_variance, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():  # a second derivative is wanted: redo what it depends on
            a, b = _scaled(raw_a, raw_b, stretch)
            if ctx.nu != math.inf:
                r = squared_distance(a, b).clamp_min(1e-60).sqrt()
                slope = (
                    variance * (-r).exp() * {2.5: 1 + r, 1.5: 1, 0.5: r / (r * r + 1e-16)}[ctx.nu]
                )
        weights, factor = gradients[0] * slope, 2 * _SLOPE[ctx.nu] * stretch

        def pull(own: Tensor, other: Tensor, weights: Tensor) -> Tensor:
            # Σ_j w_ij (own_i - other_j)
            if own.dim() == 2 and other.dim() > 2:
                other, weights = other.flatten(0, -2), weights.mT.flatten(0, -2).mT
            total = weights.sum(-1, keepdim=True) * own - inner(weights, other.mT)
            return total.sum_to_size(own.shape) * factor

        by_a = pull(a, b, weights) if needs_a or needs_stretch else None
        by_b = pull(b, a, weights.mT) if needs_b or needs_stretch else None
        by_stretch = by_variance = None
        if needs_stretch:
            size = stretch.shape
            by_stretch = ((by_a * a).sum_to_size(size) + (by_b * b).sum_to_size(size)) / stretch**2
        if needs_variance:
            by_variance = torch.dot(gradients[0].reshape(-1), value.reshape(-1)) / variance
        return by_a, by_b, by_stretch, by_variance, None
