"""Choosing inducing points by pivoted Cholesky."""

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from .linalg import serial_blas

MARGIN = 3.0
"""A newcomer's residual variance must be this many times an incumbent's. The paper's rule is 1."""


def select_pivots(
    covariance: Tensor,
    count: int,
    num_incumbents: int = 0,
    margin: float = MARGIN,
    weights: Tensor | None = None,
) -> Tensor:
    """Greedily pick the points of largest weighted residual variance.

    Args:
        covariance: The `n x n` kernel matrix of the candidates, incumbents first.
        count: How many to pick. No point is dropped for being redundant while there is room.
        num_incumbents: How many of the first candidates are inducing points already.
        margin: The factor by which incumbents' residual variances are multiplied.
        weights: `n` non-negative factors on the residual variances.

    Returns:
        `min(count, n)` indices, in the order picked.
    """
    priority = torch.ones_like(covariance[0]) if weights is None else weights / weights.max()
    priority[:num_incumbents] *= margin
    # The residual variances of D K D are those of K times D².
    scale = priority.clamp_min(1e-30).sqrt()
    weighted = (covariance * scale * scale.unsqueeze(-1)).to(torch.float64).numpy(force=True)
    with serial_blas():
        pivots = dpstrf(weighted.T, tol=0.0, lower=1, overwrite_a=1)[1]
    return torch.as_tensor(pivots[:count] - 1, dtype=torch.long, device=covariance.device)


def sample_priority(index: Tensor) -> Tensor:
    """A number in [0, 1) for each row number. The rows of the k least are an even sample.

    Multiples of the golden ratio spread evenly at every k, fall in step with no period in the
    data, and leave the global random state alone.
    """
    return (index.to(torch.float64) * 0.6180339887498949).frac()


def even_sample(size: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` increasing indices, spread evenly over `range(size)`."""
    index = torch.arange(size, device=device)
    if size <= count:
        return index
    return sample_priority(index).topk(count, largest=False).indices.sort().values
