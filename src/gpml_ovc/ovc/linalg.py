"""Dense linear algebra that never copies a shared matrix across the batch of its operand.

Features are stored one row per point, so triangular solves act on rows.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from linear_operator.utils.errors import NotPSDError
from threadpoolctl import ThreadpoolController
from torch import Tensor

JITTER = 1e-12
"""Added to the diagonal of K_uu, relative to the prior variance."""


def chunk_size(like: Tensor) -> int:
    """Matrix entries to work on at a time: what fits a CPU's cache, or keeps a GPU busy."""
    return 2**19 if like.is_cpu else 2**26


def add_diagonal(matrix: Tensor, diagonal: Tensor | float) -> Tensor:
    """Return `matrix + diag(diagonal)`, broadcasting their batches."""
    if isinstance(diagonal, Tensor) and diagonal.dim() > 1:
        return matrix + torch.diag_embed(diagonal.expand(*diagonal.shape[:-1], matrix.shape[-1]))
    if isinstance(diagonal, float) and not diagonal:
        return matrix
    result = matrix.clone()
    result.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return result


def cholesky(matrix: Tensor, scale: Tensor | None = None) -> Tensor:
    """Lower Cholesky factor, with the least jitter that rounding errors call for.

    Jitter is relative to `scale` (by default the matrix's own diagonal), so that results do not
    depend on units, and goes only on the matrices of a batch that need it.
    """
    # The transpose of an upper factor is stored by rows, which makes solves a fifth faster.
    factor, failed = torch.linalg.cholesky_ex(matrix.mT, upper=True)
    if not failed.any():
        return factor.mT
    scale = matrix.diagonal(dim1=-2, dim2=-1) if scale is None else scale
    limits = torch.finfo(matrix.dtype)
    unit = scale.detach().abs().mean(-1, keepdim=True).clamp_min(limits.tiny**0.5)
    jitter, level = torch.zeros_like(unit), 10 * limits.eps
    while level < 0.1:
        jitter = torch.where(failed.unsqueeze(-1) > 0, level * unit, jitter)
        factor, failed = torch.linalg.cholesky_ex(add_diagonal(matrix, jitter).mT, upper=True)
        if not failed.any():
            return factor.mT
        level *= 10
    found = "is not positive definite" if matrix.isfinite().all() else "holds NaN or infinity"
    raise NotPSDError(
        f"Expected a valid covariance matrix, but a {matrix.shape[-1]}-square one {found}. Check "
        "the kernel, its hyperparameters, and any transform applied to these inputs."
    )


def reverse_cholesky(matrix: Tensor) -> Tensor:
    """The lower-triangular R with Rᵀ R = `matrix`. Its inverse is the inverse's Cholesky factor."""
    return cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT


def whiten(rows: Tensor, lower: Tensor) -> Tensor:
    """Map each row r to L⁻¹ r."""
    return _solve_rows(rows, lower, upper=False)


def unwhiten_dual(rows: Tensor, lower: Tensor) -> Tensor:
    """Map each row r to L⁻ᵀ r. After `whiten`, that completes a solve with L Lᵀ."""
    return _solve_rows(rows, lower.mT, upper=True)


def _solve_rows(rows: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    if triangle.dim() == 2 and rows.dim() != 2:
        flat = rows.reshape(rows.shape[:-1].numel(), rows.shape[-1])
        return _solve_rows(flat, triangle, upper).reshape(rows.shape)
    if triangle.shape[-1] == 1:
        return rows / triangle
    # Solving from the left keeps the rows contiguous, which later products need to be fast.
    return torch.linalg.solve_triangular(triangle, rows.mT, upper=upper).mT


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Inner products of rows: `left @ rightᵀ`."""
    if right.dim() == 2 < left.dim():  # matmul often fails to see that one product will do
        return (left.flatten(0, -2) @ right.mT).view(*left.shape[:-1], len(right))
    if left.shape[:-2] == right.shape[:-2]:
        return left @ right.mT
    return torch.einsum("...ik,...jk->...ij", left, right)  # matmul would expand both operands


def gram(left: Tensor, right: Tensor) -> Tensor:
    """`leftᵀ @ right`, if that is symmetric. Large ones skip the blocks above the diagonal."""
    size = left.shape[-1]
    is_large = left.shape[-2] >= 128 and size >= 192 and left.numel() * size >= 2**24
    if not (is_large and left.is_cpu and left.shape == right.shape) or is_tracked(left, right):
        return left.mT @ right
    result = left.new_empty(*left.shape[:-2], size, size)
    for start, stop in blocks(size):
        block = left[..., start:stop].mT @ right[..., :stop]
        result[..., start:stop, :stop] = block
        result[..., :start, start:stop] = block[..., :start].mT
    return result


def add_gram(matrix: Tensor, rows: Tensor, sign: int) -> Tensor:
    """`matrix + sign * rows @ rowsᵀ`, with one new matrix where that is possible."""
    product = gram(rows.mT, rows.mT)
    if product.shape != matrix.shape or is_tracked(matrix, product):
        return torch.add(matrix, product, alpha=sign)
    return product.mul_(sign).add_(matrix)


def triangular_inner(rows: Tensor, lower: Tensor, transposed: bool = False) -> Tensor:
    """`rows @ lowerᵀ`, or else `rows @ lower`. Large ones skip the blocks of zeros."""
    is_large = len(lower) >= 512 or (len(lower) >= 192 and rows.numel() >= 2**17)
    if not (is_large and rows.is_cpu):
        return inner(rows, lower.mT if transposed else lower)
    flat, ranges = rows.flatten(0, -2), blocks(len(lower))
    pairs = [
        (flat[:, start:], lower[start:, start:stop])
        if transposed
        else (flat[:, :stop], lower[start:stop, :stop].mT)
        for start, stop in ranges
    ]
    if is_tracked(rows, lower):
        return torch.cat([left @ right for left, right in pairs], dim=-1).view(rows.shape)
    result = flat.new_empty(flat.shape)
    for (start, stop), pair in zip(ranges, pairs, strict=True):
        torch.mm(*pair, out=result[:, start:stop])
    return result.view(rows.shape)


def invert_lower(lower: Tensor) -> Tensor:
    """The inverse of a lower-triangular matrix. Large ones skip the blocks of zeros."""
    if lower.shape[-1] < 192 or lower.dim() > 2 or not lower.is_cpu or is_tracked(lower):
        return torch.linalg.solve_triangular(lower, eye_like(lower), upper=False)
    inverse = eye_like(lower)
    for start, stop in blocks(len(lower)):
        inverse[start:stop, :stop] = unwhiten_dual(inverse[start:stop, :stop], lower[:stop, :stop])
    return inverse


def blocks(size: int) -> list[tuple[int, int]]:
    """Nearly equal ranges. They serve a CPU; a GPU would rather take one launch."""
    count = min(max(size // 64, 1), 4) if size < 1024 else 8
    return list(pairwise([*(8 * (size * i // (8 * count)) for i in range(count)), size]))


def is_tracked(*tensors: Tensor) -> bool:
    """Whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def dot(rows: Tensor, vector: Tensor) -> Tensor:
    """Inner product of each row with a (batched) vector."""
    if vector.dim() == 1:
        return rows @ vector
    start = 1 - rows.dim()
    if vector.dim() >= -start > 1 and vector.shape[start:-1].numel() == 1 and rows.is_contiguous():
        # The rows' batch shares each vector: one product, already in the result's layout.
        product = vector.flatten(0, -2) @ rows.flatten(0, -2).mT
        return product.view(*vector.shape[:start], *rows.shape[:-1])
    return inner(rows, vector.unsqueeze(-2)).squeeze(-1)


def squared_norms(rows: Tensor) -> Tensor:
    """Each row's inner product with itself, without a temporary of the rows' size."""
    if rows.shape[-1] == 1:
        return rows.squeeze(-1).square()
    if rows.stride(-1) != 1:  # norms are slow along any dimension but the innermost
        return rows.square().sum(-1)
    if is_tracked(rows):
        return _SquaredNorms.apply(rows)
    return torch.linalg.vector_norm(rows, dim=-1).square_()


class _SquaredNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return squared_norms(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * gradients[0]).unsqueeze(-1)


def eye_like(matrix: Tensor) -> Tensor:
    """The identity with as many columns as `matrix`."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def lower_root(root: Tensor) -> Tensor:
    """The Cholesky factor of `root @ rootᵀ`, without squaring the condition number."""
    upper = torch.linalg.qr(root.mT, mode="r").R
    return upper.mT * diagonal_signs(upper).unsqueeze(-2)


def diagonal_signs(matrix: Tensor) -> Tensor:
    """The sign of each diagonal entry, with zero counted as positive."""
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    return torch.ones_like(diagonal).copysign(diagonal)


def spread_of(values: Tensor) -> Tensor:
    """The standard deviation of each column, or its magnitude if it is constant."""
    magnitude = values.abs().amax(0)
    deviation = values.std(0, correction=int(len(values) > 1))
    fallback = torch.where(magnitude > 0, magnitude, 1.0)
    return torch.where(deviation > 1e-14 * magnitude, deviation, fallback)


def full_precision() -> AbstractContextManager[object]:
    """Switch off any autocast: a covariance in half precision is not a valid one."""
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            return torch.autocast(device, enabled=False)
    return nullcontext()


def serial_blas() -> AbstractContextManager[object]:
    """Keep SciPy's BLAS on one thread. Its idle threads spin, and slow torch down tenfold."""
    return _openblas().limit(limits=1)


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
