"""The c/C algebra of online variational conditioning, as functions on tensors.

With K_uu = L Lᵀ, the whitened inducing values are v = L⁻¹(u - μ(Z)) and the features are
φ(x) = L⁻¹ k(Z, x). Data enter through two sums,

    c̃ = Σ φ (y - μ) / σ²,    C̃ = Σ φ φᵀ / σ²,

which give q(v) = N((I + C̃)⁻¹ c̃, (I + C̃)⁻¹). The paper's values are c = L c̃ and C = L C̃ Lᵀ.

A stream keeps q(v) as a mean and a square root W of its covariance. That form predicts with one
product, absorbs q rows in O(M² q), cannot lose positive definiteness, and also covers the
indefinite C̃ that a q(u) trained by gradient descent can imply.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .linalg import (
    add_diagonal,
    blocks,
    cholesky,
    diagonal_signs,
    dot,
    eye_like,
    gram,
    inner,
    invert_lower,
    reverse_cholesky,
    triangular_inner,
    unwhiten_dual,
    whiten,
)


class Moments(NamedTuple):
    """q(v) = N(mean, root rootᵀ). The root is `M x M` and need not be triangular."""

    mean: Tensor
    root: Tensor


class Sums(NamedTuple):
    """The whitened sums c̃ (`M`) and C̃ (`M x M`)."""

    c: Tensor
    C: Tensor


def prior_moments(like: Tensor) -> Moments:
    """N(0, I), with the size, dtype and device of the square matrix `like`."""
    return Moments(like.new_zeros(like.shape[-1]), eye_like(like))


def data_sums(features: Tensor, residuals: Tensor, noise: Tensor) -> Sums:
    """c̃ and C̃ of rows with features φ (`n x M`), residuals y - μ and noise variances (`n`)."""
    return Sums(*_DataSums.apply(features, residuals, noise.reciprocal()))


class _DataSums(torch.autograd.Function):
    """Uses the symmetry of C̃, which halves the work and memory of a fit's backward pass."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, residuals: Tensor, precision: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(features, residuals, precision)
        weighted = features * precision.unsqueeze(-1)
        return dot(weighted.mT, residuals), gram(weighted, features)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (by_c, by_C), (features, residuals, precision) = gradients, ctx.saved_tensors
        along, across = features @ by_c, features @ (by_C + by_C.mT)
        by_precision = residuals * along + torch.linalg.vecdot(across, features) / 2
        by_features = across.addr_(residuals, by_c).mul_(precision.unsqueeze(-1))
        return by_features, precision * along, by_precision


def add_sums(first: Sums, second: Sums) -> Sums:
    """The sums over two sets of rows."""
    return Sums(first.c + second.c, first.C + second.C)


def implied_sums(moments: Moments) -> Sums:
    """The c̃ and C̃ that turn the prior into q(v)."""
    # S⁻¹ = I + C̃ and S⁻¹ m = c̃
    inverse_root = torch.linalg.inv(moments.root)
    precision = inverse_root.mT @ inverse_root
    return Sums(dot(precision, moments.mean), add_diagonal(precision, -1.0))


def implied_moments(sums: Sums) -> Moments:
    """q(v) given c̃ and C̃, with a lower-triangular root."""
    root = invert_lower(reverse_cholesky(add_diagonal(sums.C, 1.0)))
    return Moments(dot(root, dot(root.mT, sums.c)), root)


def absorb_sums(moments: Moments, sums: Sums) -> Moments:
    """Add c̃ and C̃ to those behind q(v), in O(M³). A lower-triangular root stays so."""
    mean, root = moments
    # W′ = W R⁻¹, where Rᵀ R = I + Wᵀ C̃ W
    root = unwhiten_dual(root, reverse_cholesky(add_diagonal(gram(root, sums.C @ root), 1.0)))
    # m′ = m + S′ (c̃ - C̃ m)
    return Moments(mean + dot(root, dot(root.mT, sums.c - dot(sums.C, mean))), root)


def absorb(moments: Moments, features: Tensor, residuals: Tensor, noise: Tensor) -> Moments:
    """Add q rows to q(v), in O(M² q). The arguments are those of `data_sums`."""
    mean, root = moments
    scale = noise.rsqrt()
    # A = Σ^-½ Φ W, and G Gᵀ = I + A Aᵀ
    A = (features @ root) * scale.unsqueeze(-1)
    G = cholesky(add_diagonal(inner(A, A), 1.0))
    gain = whiten(inner(root, A), G)
    # m′ = m + W Aᵀ (G Gᵀ)⁻¹ Σ^-½ (y - μ - Φ m)
    surprise = whiten(((residuals - dot(features, mean)) * scale).unsqueeze(-2), G)
    # W′ = W - W Aᵀ G⁻ᵀ (G + I)⁻¹ A  (Andrews' square-root update)
    change = unwhiten_dual(gain, add_diagonal(G, 1.0)) @ -A
    return Moments(mean + dot(gain, surprise.squeeze(-2)), change.add_(root))


def absorb_lower(moments: Moments, features: Tensor, residuals: Tensor, noise: Tensor) -> Moments:
    """`absorb`, for an unbatched root that is lower-triangular and must stay so.

    W′ = W T, where T Tᵀ = (I + Aᵀ A)⁻¹. Take the columns in blocks j from last to first, with
    N = I + Σ A_i A_iᵀ and P = Σ W_i A_iᵀ summed over the blocks i after j. Then

        W′_j = (W_j - P N⁻¹ A_j) R⁻¹,  where Rᵀ R = I + A_jᵀ N⁻¹ A_j.
    """
    (mean, root), scale, size = moments, noise.rsqrt(), len(moments.mean)
    A = triangular_inner(features, root, transposed=True).mul_(scale.unsqueeze(-1))
    N, P, result = eye_like(A.mT), A.new_zeros(size, len(A)), root.new_zeros(size, size)
    for start, stop in reversed(blocks(size) if root.is_cpu else [(0, size)]):
        U, W = A[:, start:stop].mT, root[start:, start:stop]
        columns = W
        if stop < size:
            G = cholesky(N)
            U = whiten(U, G)
            columns = W.addmm(P[start:], unwhiten_dual(U, G).mT, alpha=-1)
        R = reverse_cholesky(add_diagonal(inner(U, U), 1.0))
        result[start:, start:stop] = unwhiten_dual(columns, R)
        N.addmm_(A[:, start:stop], A[:, start:stop].mT)
        P[start:].addmm_(W, A[:, start:stop].mT)
    # m′ = m + P N⁻¹ Σ^-½ (y - μ - Φ m)
    surprise, G = (residuals - features @ mean) * scale, cholesky(N)
    return Moments(mean + P @ unwhiten_dual(whiten(surprise, G), G), result)


def discount(moments: Moments, factor: float, is_principal: bool = False) -> Moments:
    """Multiply c̃ and C̃ by γ < 1, which moves q(v) back toward the prior.

    That costs O(M³). A root with orthogonal columns, as from `principal`, costs O(M²) and stays so.
    """
    mean, root = moments
    # S′ = (γ S⁻¹ + (1 - γ) I)⁻¹ = W (γ I + (1 - γ) Wᵀ W)⁻¹ Wᵀ, and m′ = m - (1 - γ) S′ m
    if is_principal:
        root = root * (factor + (1 - factor) * root.square().sum(0)).rsqrt()
    else:
        root = whiten(root, cholesky(add_diagonal((1 - factor) * gram(root, root), factor)))
    return Moments(mean - (1 - factor) * dot(root, dot(root.mT, mean)), root)


def principal(moments: Moments) -> Moments:
    """The same q(v), with the columns of its root along the principal axes."""
    mean, root = moments
    return Moments(mean, root @ torch.linalg.eigh(gram(root, root)).eigenvectors)


def extend_cholesky(lower: Tensor, below: Tensor, corner: Tensor) -> Tensor:
    """The block matrix [[lower, 0], [below, corner]]."""
    top = torch.nn.functional.pad(lower, (0, corner.shape[-1]))
    return torch.cat([top, torch.cat([below, corner], dim=-1)], dim=-2)


def rotate_basis(joint_lower: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Re-whiten a subset of inducing points.

    Args:
        joint_lower: The Cholesky factor of the kernel over the old points, then any new ones.
        keep: Indices of the M′ points that form the next inducing set.

    Returns:
        Their Cholesky factor L′, and Q with orthonormal columns such that v′ = Qᵀ v_joint. The
        rows of Q for the old points are T = L⁻¹ K(Z, Z′) L′⁻ᵀ.
    """
    # u′ - μ = L_joint[keep] v_joint = L′ Qᵀ v_joint
    basis, upper = torch.linalg.qr(joint_lower[keep].mT)
    signs = diagonal_signs(upper)
    return upper.mT * signs, basis * signs


def project_sums(sums: Sums, transfer: Tensor) -> Sums:
    """c̃′ = Tᵀ c̃ and C̃′ = Tᵀ C̃ T: the paper's projection onto new inducing points."""
    return Sums(sums.c @ transfer, transfer.mT @ sums.C @ transfer)


def project(moments: Moments, basis: Tensor) -> Moments:
    """`project_sums` in square-root form, with Q from `rotate_basis`."""
    mean, root = moments
    old, new = len(mean), basis.shape[-1]
    # q(v) says that W⁻¹ m = W⁻¹ v + N(0, I), and the prior that 0 = v_new + N(0, I). Put Q v′ in
    # place of (v, v_new), and reduce these equations to a triangle R v′ = r.
    equations = torch.nn.functional.pad(basis, (0, 1))
    equations[:old, new] = mean
    equations[:old] = torch.linalg.solve(root, equations[:old])
    triangle = torch.linalg.qr(equations, mode="r").R
    root = invert_lower(triangle[:new, :new].mT).mT
    return Moments(root @ triangle[:new, new], root)
